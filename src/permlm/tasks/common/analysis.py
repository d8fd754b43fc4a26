"""Where a fine-tuned model goes wrong: by class, and mistake by mistake."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from permlm.data.sheet import write_sheet
from permlm.merging import input_columns
from permlm.messages import say
from permlm.tasks.common.classes import in_natural_order
from permlm.tasks.common.metrics import f1
from permlm.tasks.common.task import NO_LABEL, Example, Mistake


def by_class(outcomes: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """`confusion[true][predicted]` has the counts that are not 0."""
    counts, true, predicted = Counter(outcomes), Counter[str](), Counter[str]()
    for (label, guess), count in counts.items():
        true[label] += count
        predicted[guess] += count
    labels = in_natural_order(label for label in true | predicted if label != NO_LABEL)
    confusion: dict[str, dict[str, int]] = {label: {} for label in [*labels, *{NO_LABEL} & (true | predicted).keys()]}
    for (label, guess), count in counts.items():
        confusion[label][guess] = count
    classes = {
        label: {
            "precision": counts[label, label] / max(1, predicted[label]),
            "recall": counts[label, label] / max(1, true[label]),
            "f1": f1(counts[label, label], predicted[label], true[label]),
            "n_true": true[label],
        }
        for label in labels
    }
    return {"classes": classes, "confusion": confusion}


def write_mistakes(path: Path, mistakes: Iterable[tuple[Example, Mistake]]) -> None:
    def cells(example: Example, mistake: Mistake) -> dict[str, Any]:
        own = mistake._asdict() | {"place": example.place}
        fields = example.fields or {"text": example.summary}
        return own | input_columns(fields, own)

    ordered = sorted(mistakes, key=lambda pair: -pair[1].confidence)
    n_rows = write_sheet(path, (cells(*pair) for pair in ordered), [*Mistake._fields, "place"])
    say(f"Wrote {n_rows:,} mistake(s) to {path}")
