"""Matching the labels of a file with each other, and with those of a model."""

import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from permlm.data.cells import SPREADSHEET_ERROR
from permlm.data.labels import labels_in, whole
from permlm.errors import DataError
from permlm.messages import Tally, arg, either, excerpt, listing, note
from permlm.model.heads import HeadConfig

MAX_LABELS = 10_000


def matched(
    rows: Sequence[list[str]], places: Sequence[str], names: Mapping[str, str], head: HeadConfig | None
) -> list[list[str]]:
    """Each row's labels, with ids replaced by `names`. "Good" and "good" become the model's or the usual spelling."""
    found = Counter(whole(label) for labels in rows for label in labels)
    known = {_key(label): label for label in reversed(head.labels if head else [x for x, _ in found.most_common()])}
    if names and not found.keys().isdisjoint(names):
        if head is None:
            known = {_key(name): name for name in names.values()}
        if all(_key(names.get(label, "")) in known for label in found if label in names):
            known = known | {number: known[_key(name)] for number, name in names.items() if _key(name) in known}
        else:
            note(f"{places[0]} and on: the model does not know the labels' names, so they are matched by number")
    if head and not head.settings:  # a foreign checkpoint, whose data sets give its labels by number
        known = {str(index): label for index, label in enumerate(head.labels)} | known
    spellings = {label: known.get(_key(label)) for label in {label for labels in rows for label in labels}}
    respelled = Tally("Respelled", "label")
    for labels, place in zip(rows, places, strict=True):
        for label in labels:
            if head is None and SPREADSHEET_ERROR.fullmatch(label):
                raise DataError(
                    f"{place}: the label {label} is a spreadsheet's error; mend it, or for classify give "
                    + either(f"--unlabelled '{label}'", arg("unlabelled", label))
                )
            if spellings[label] is None:
                listed = listing(head.labels if head else list(names.values()))
                problem = "was not seen in training" if head else "has no name"
                raise DataError(f"{place}: the label {excerpt(label)} {problem}; the labels are {listed}")
            if spellings[label] != label and whole(label) not in names:
                respelled.add(f"{place}, {excerpt(label)} as {excerpt(spellings[label])}")
    respelled.report()
    return [[spellings[label] or "" for label in labels] for labels in rows]


def in_natural_order(labels: Iterable[str]) -> list[str]:
    return sorted(set(labels), key=lambda label: (len(label) if label.isdecimal() else 1000, label))


def _key(label: str) -> str:
    inner = labels_in(label, "a label")  # a model may have been trained on '["good"]'
    label = whole(unicodedata.normalize("NFKC", inner[0] if len(inner) == 1 else label))
    return label.casefold() if len(label) > 1 else label
