"""classify: one label for a text, or for a pair of texts."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from permlm.console import excerpt, report
from permlm.data.decoding import TextFile
from permlm.errors import DataError, FormatError
from permlm.model.heads import HeadConfig
from permlm.runtime.model import Model
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common.metrics import class_metrics
from permlm.tasks.common.sequence import SequenceItem
from permlm.tasks.common.tabular import TableExample, TableTask, table_examples
from permlm.tasks.common.task import Prediction
from permlm.training.job import TrainingBatch

MAX_LABELS = 10_000


class Classify(TableTask):
    metric = "accuracy"

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        FormatError.require(self.labels, "this model's head has no labels to classify with")

    @classmethod
    def read(cls, file: TextFile, options: DataOptions, head: HeadConfig | None) -> list[TableExample]:
        _, examples = table_examples(file, options, head, labels="classes")
        spellings = Counter(_whole(example.label) for example in examples)
        # "Positive" and "positive" are one label, under the model's spelling or else the commonest.
        known = head.labels if head else [label for label, _ in spellings.most_common()]
        names = {_key(label): label for label in reversed(known)}
        if head and not head.settings:  # a foreign checkpoint, whose data sets give its labels by number
            names = {str(index): label for index, label in enumerate(known)} | names
        for example in examples:
            if _key(example.label) not in names:
                labels = ", ".join(map(excerpt, known[:12])) + ", …" * (len(known) > 12)
                raise DataError(
                    f"{example.place}: the label {excerpt(example.label)} was not seen in training, only {labels}"
                )
        respelled = [example for example in examples if example.label != names[_key(example.label)]]
        report(
            "Respelled",
            "label",
            [f"{x.place}, {excerpt(x.label)} as {excerpt(names[_key(x.label)])}" for x in respelled],
        )
        return [replace(example, label=names[_key(example.label)]) for example in examples]

    @classmethod
    def new_head(cls, examples: Sequence[TableExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        labels, first = sorted({example.label for example in examples}, key=_natural_order), examples[0]
        DataError.require(
            len(labels) > 1, f"{first.place}: this and every other row have the label {labels[0]!r}, a single class"
        )
        DataError.require(
            len(labels) <= MAX_LABELS and (len(labels) < len(examples) or len(examples) < 20),
            f"{first.place} and on: {len(labels):,} different labels in {len(examples):,} rows are not classes "
            f"(the limit is {MAX_LABELS:,}); check --label, or use --task regress",
        )
        counts = Counter(example.label for example in examples)
        report("Found", "one-row label", [f"{x.place}, {excerpt(x.label)}" for x in examples if counts[x.label] == 1])
        return HeadConfig(
            "classify", "sequence", labels, **cls.head_style(model, options), settings=dict(first.columns)
        )

    def target(self, example: TableExample) -> float:
        return 0 if example.label is None else self.labels.index(example.label)

    def loss(self, batch: TrainingBatch) -> Tensor:
        return F.cross_entropy(self.scores(batch), batch.answers["targets"].long(), reduction="sum")

    def outputs(self, batch: TrainingBatch) -> Sequence[Any]:
        return self.scores(batch).softmax(-1).tolist()

    def decode(self, example: TableExample, items: Sequence[SequenceItem], outputs: Sequence[Any]) -> Prediction:
        probabilities = dict(zip(self.labels, outputs[0], strict=True))
        label = max(probabilities, key=probabilities.__getitem__)
        return {"label": label, "probability": probabilities[label], "probabilities": probabilities}

    def metrics(self, examples: Sequence[TableExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        predicted = [prediction["label"] for prediction in predictions]
        return class_metrics([x.label for x in examples], predicted) | {"n_labels_predicted": len(set(predicted))}


def _whole(label: str) -> str:
    """A spreadsheet writes the class 1 as 1.0 or 1,0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def _key(label: str) -> str:
    label = _whole(unicodedata.normalize("NFKC", label))
    return label.casefold() if len(label) > 1 else label


def _natural_order(label: str) -> tuple[int, str]:
    return (len(label) if label.isdecimal() else 1000), label
