"""Which columns of a table hold the texts and the label: by the flags, else by name, else by content."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from permlm.data.tables import Table, is_number, plain_name
from permlm.errors import DataError, PermlmError, SettingsError
from permlm.text.scripts import is_unspaced

# Within each tuple the names are equally likely; earlier tuples win.
_LABELS = (
    ("label", "labels", "goldlabel", "标签"),
    ("class", "target", "category", "sentiment", "polarity", "intent", "quality", "isduplicate", "y", "类别", "分类"),
    ("score", "rating", "stars", "similarity", "value", "评分", "分数"),
)
_TEXTS = (
    "text",
    "sentence",
    "review",
    "content",
    "comment",
    "message",
    "tweet",
    "body",
    "sequence",
    "文本",
    "评论",
    "内容",
    "句子",
)
_PAIRS = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("text", "textpair"),
)
LIKELY_NAMES = [
    *_TEXTS,
    *(name for names in _LABELS + _PAIRS for name in names),
    "sentence1",
    "text1",
    "texta",
    "question1",
]
_IDENTIFIER = re.compile(r"(?i)(^|[\W_])(id|idx|index|uid|guid|url|date|time|timestamp)$|^unnamed|^编号$|^序号$")


@dataclass(frozen=True)
class Columns:
    texts: list[int]
    label: int | None


def find_column(table: Table, name: str) -> int | None:
    """By its name, or else by its number from 1."""
    for spelled in (str.strip, plain_name):
        matches = [index for index, column in enumerate(table.columns) if spelled(column) == spelled(name)]
        DataError.require(
            len(matches) <= 1, f"{table.source} has {len(matches)} columns named {name!r}; give the number of one"
        )
        if matches:
            return matches[0]
    return int(name) - 1 if name.isdecimal() and 1 <= int(name) <= len(table.columns) else None


def choose_columns(
    table: Table, texts: Sequence[str] | None, label: str | None, *, labels: str | None, n_texts: int | None = None
) -> Columns:
    """`labels` is "classes" or "numbers", or None if no label is needed. `n_texts` is what a trained model takes."""
    text_columns = [_named(table, name, "--text") for name in texts or []]
    SettingsError.require(len(text_columns) <= 2, "give --text once for a single text, or twice for a pair")
    others = [index for index in range(len(table.columns)) if index not in text_columns]
    label_column = _named(table, label, "--label") if label else _guess_label(table, others, labels) if labels else None
    SettingsError.require(label_column not in text_columns, "--text and --label name the same column")
    text_columns = text_columns or _guess_texts(table, [index for index in others if index != label_column], n_texts)
    DataError.require(
        n_texts in (None, len(text_columns)), f"this model takes {n_texts} text column(s); give --text for each"
    )
    return Columns(text_columns, label_column)


def _named(table: Table, name: str, option: str) -> int:
    index = find_column(table, name)
    if index is None:
        raise DataError(f"{option} {name}: {table.source} has no such column, only {_listed(table)}")
    return index


def _listed(table: Table, indices: Sequence[int] = ()) -> str:
    return ", ".join(repr(table.columns[index]) for index in indices or range(len(table.columns)))


def _ambiguous(table: Table, what: str, option: str, candidates: Sequence[int]) -> PermlmError:
    found = f"could be any of {_listed(table, candidates)}" if candidates else f"is not clear among {_listed(table)}"
    return DataError(f"{table.source}: the column of {what} {found}; name it with {option}")


def _guess_label(table: Table, candidates: list[int], labels: str) -> int:
    def fits(index: int) -> bool:
        values = [value for value in table.column(index) if value]
        if labels == "numbers":
            counts_rows = values in ([str(n + first) for n in range(len(values))] for first in (0, 1))
            return 2 * sum(map(is_number, values)) > len(values) and not counts_rows
        return 0 < len(set(values)) <= max(2, len(values) // 2) and sum(map(len, values)) < 40 * len(values)

    for names in _LABELS:
        named = [index for index in candidates if plain_name(table.columns[index]) in names]
        named = [index for index in named if names is _LABELS[0] or fits(index)]
        if len(named) > 1:
            raise _ambiguous(table, "labels", "--label", named)
        if named:
            return named[0]
    fitting = [index for index in candidates if fits(index) and not _IDENTIFIER.search(table.columns[index])]
    fitting = [index for index in fitting if plain_name(table.columns[index]) not in _TEXTS]
    fitting = [index for index in fitting if len(set(table.column(index))) > 1] or fitting
    fitting = [index for index in fitting if not _reads_like_text(table.column(index))] or fitting
    if len(fitting) != 1:
        raise _ambiguous(table, "labels", "--label", fitting)
    return fitting[0]


def _guess_texts(table: Table, candidates: list[int], n_texts: int | None) -> list[int]:
    names = {plain_name(table.columns[index]): index for index in candidates if table.has_header}
    for first, second in _PAIRS if n_texts != 1 else ():
        if first in names and second in names:
            return [names[first], names[second]]
    wordy = [i for i in candidates if _reads_like_text(table.column(i)) and not _IDENTIFIER.search(table.columns[i])]
    numbered = [(name, re.sub(r"a$", "b", name.replace("1", "2"))) for name in names if names[name] in wordy]
    pairs = [[names[first], names[second]] for first, second in numbered if second != first and second in names]
    if len(pairs) == 1 and n_texts != 1:
        return pairs[0]
    named = [index for name, index in names.items() if name in _TEXTS]
    words = [index for index in candidates if not all(map(is_number, table.column(index)))]
    found = named if named and n_texts != 2 else wordy or words
    if len(found) == (n_texts or 1) or (len(found) == 2 and not table.has_header and n_texts is None):
        return found
    raise _ambiguous(table, "text", "--text (twice for a pair)", found)


def _reads_like_text(values: list[str]) -> bool:
    wordy = sum(" " in value or len(value) > 40 or (len(value) > 3 and is_unspaced(value[-2])) for value in values)
    return 2 * wordy > len(values) and len(set(values)) > min(2, len(values) - 1)
