"""classify: one label for a text, or for a pair of texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from permlm.data.cells import spelled
from permlm.data.labels import extended_labels, label_names, labels_in, separator_of, whole
from permlm.data.reader import Source
from permlm.engine.model import Model
from permlm.errors import DataError, FormatError
from permlm.messages import arg, excerpt, note, report, say
from permlm.model.heads import HeadConfig
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common.classes import MAX_LABELS, in_natural_order, matched
from permlm.tasks.common.metrics import class_metrics
from permlm.tasks.common.sequence import SequenceItem
from permlm.tasks.common.tabular import ExampleTable, TableExample, TableTask
from permlm.tasks.common.task import Mistake, Prediction
from permlm.training.job import TrainingBatch

_SHOWN_CLASSES = 8


class Classify(TableTask):
    metric = "accuracy"

    def attach(self, model: Model) -> None:
        super().attach(model)
        FormatError.require(self.labels, "this model's head has no labels to classify with")

    @classmethod
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[TableExample]:
        table = ExampleTable(source, options, head, labelled=True)
        column = table.label_column()
        examples, cells = list(table.examples([column])), [record.get(column) for record in table.records]
        separator, names = separator_of(cells, options, sure=True), label_names(table.records, column, options)
        labels = []
        for example, cell in zip(examples, cells, strict=True):
            is_class = options.label_separator == "none" or (head and spelled(cell) in head.labels)
            found = [spelled(cell)] if is_class else labels_in(cell, example.place)
            if found and separator and not is_class and separator in whole(found[0]):
                found = labels_in(cell, example.place, separator)
            if not spelled(cell):
                missing = f"{example.place}: the label is missing ({arg('unlabelled', '')} skips such rows)"
                DataError.require(options.unlabelled == "", missing)
                found = [""]
            DataError.require(
                len(found) == 1,
                f"{example.place}: {excerpt(spelled(cell))} holds {len(found)} labels, where classify takes one; "
                f"use {arg('task', 'multilabel')}, or give {arg('label_separator', 'none')} "
                "to take each cell for a class",
            )
            labels.append(found[0])
        mark = _mark_of_no_label(set(map(whole, labels)), bool(names), options, head)
        rows = [(example, label) for example, label in zip(examples, labels, strict=True) if whole(label) != mark]
        unlabelled = [example.place for example, label in zip(examples, labels, strict=True) if whole(label) == mark]
        why = f" for the label {mark} ({arg('unlabelled', 'none')} keeps it as a class):" if mark else ""
        report(f"Skipped{why}", "unlabelled row", unlabelled)
        classes = matched([[label] for _, label in rows], [example.place for example, _ in rows], names, head)
        return [replace(example, label=label) for (example, _), [label] in zip(rows, classes, strict=True)]

    @classmethod
    def new_head(cls, examples: Sequence[TableExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        labels, first = in_natural_order(example.label for example in examples), examples[0]
        DataError.require(
            len(labels) > 1, f"{first.place}: this and every other row have the label {labels[0]!r}, a single class"
        )
        DataError.require(
            len(labels) <= MAX_LABELS and (len(labels) < len(examples) or len(examples) < 20),
            f"{first.place} and on: {len(labels):,} different labels in {len(examples):,} rows are not classes "
            f"(the limit is {MAX_LABELS:,}); check {arg('label')}, or use {arg('task', 'regress')}",
        )
        counts = Counter(example.label for example in examples)
        report("Found", "one-row label", [f"{x.place}, {excerpt(x.label)}" for x in examples if counts[x.label] == 1])
        shown = [f"{excerpt(label)} ({count:,})" for label, count in counts.most_common(_SHOWN_CLASSES)]
        say(f"{len(labels):,} classes: {', '.join(shown)}{', …' * (len(labels) > len(shown))}")
        if options.label_separator is None and (joined := next(extended_labels(labels), None)):
            note(f"{excerpt(joined)} is taken for one class ({arg('task', 'multilabel')} divides it)")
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

    def outcomes(self, example: TableExample, prediction: Prediction) -> list[tuple[str, str]]:
        return [(example.label, prediction["label"])]

    def mistakes(self, example: TableExample, prediction: Prediction) -> list[Mistake]:
        is_right = prediction["label"] == example.label
        return [] if is_right else [Mistake(example.label, prediction["label"], prediction["probability"])]

    def metrics(self, examples: Sequence[TableExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        predicted = [prediction["label"] for prediction in predictions]
        return class_metrics([x.label for x in examples], predicted) | {"n_labels_predicted": len(set(predicted))}


def _mark_of_no_label(labels: set[str], is_named: bool, options: DataOptions, head: HeadConfig | None) -> str | None:
    """The label that means "unlabelled". Hugging Face's data sets use -1, but in -1/1 and -1/0/1 it is a real class."""
    if options.unlabelled is not None:
        return None if options.unlabelled == "none" else options.unlabelled
    if head and "-1" in head.labels:
        return None
    others = labels - {"-1"}
    is_counted = all(map(str.isdecimal, others)) and "0" in others and (len(others) > 2 or head is not None)
    return "-1" if is_named or is_counted or not others else None
