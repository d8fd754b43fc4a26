"""multilabel: any number of labels for a text, or for a pair of texts."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from permlm.data.cells import plain_name, structured
from permlm.data.columns import find_column, label_columns, named_column
from permlm.data.labels import label_names, labels_in, separator_of, whole
from permlm.data.reader import Source
from permlm.data.records import Records
from permlm.engine.model import Model
from permlm.errors import DataError
from permlm.messages import arg, note, report
from permlm.model.heads import HeadConfig
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common.classes import MAX_LABELS, in_natural_order, matched
from permlm.tasks.common.metrics import f1
from permlm.tasks.common.sequence import SequenceItem
from permlm.tasks.common.tabular import ExampleTable, TableExample, TableTask
from permlm.tasks.common.task import NO_LABEL, Mistake, Prediction
from permlm.training.job import TrainingBatch

_LIST_NAMES = ("tags", "topics", "categories", "classes", "genres")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


class Multilabel(TableTask):
    metric = "micro_f1"

    @classmethod
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[TableExample]:
        table = ExampleTable(source, options, head, labelled=True)
        records = table.records
        if columns := _flag_columns(records, options, head):
            examples, rows, names = list(table.examples(columns)), _flagged(records, columns), {}
        else:
            named = [] if options.label or label_columns(records) else _list_columns(records)
            column = named[0] if len(named) == 1 else table.label_column()
            examples, names = list(table.examples([column])), label_names(records, column, options)
            rows = _listed(records, column, options)
            report("Read as having no label:", "null", [x.place for x in records if x.get(column) is None])
        found = matched(rows, [example.place for example in examples], names, head)
        return [replace(x, label=tuple(in_natural_order(labels))) for x, labels in zip(examples, found, strict=True)]

    @classmethod
    def new_head(cls, examples: Sequence[TableExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        labels, first = in_natural_order(label for example in examples for label in example.label), examples[0]
        DataError.require(
            2 <= len(labels) <= MAX_LABELS,
            f"{first.place} and on: there are {len(labels):,} different labels, where multilabel takes 2 to "
            f"{MAX_LABELS:,}; check {arg('label')} and {arg('label_separator')}",
        )
        style = cls.head_style(model, options)
        return HeadConfig("multilabel", "sequence", labels, **style, settings=dict(first.columns))

    def target(self, example: TableExample) -> list[float]:
        own = set(example.label or ())
        return [float(label in own) for label in self.labels]

    def loss(self, batch: TrainingBatch) -> Tensor:
        losses_BL = F.binary_cross_entropy_with_logits(self.scores(batch), batch.answers["targets"], reduction="none")
        return losses_BL.mean(1).sum()

    def outputs(self, batch: TrainingBatch) -> Sequence[Any]:
        return self.scores(batch).sigmoid().tolist()

    def decode(self, example: TableExample, items: Sequence[SequenceItem], outputs: Sequence[Any]) -> Prediction:
        probabilities = dict(zip(self.labels, outputs[0], strict=True))
        return {"labels": [label for label, p in probabilities.items() if p > 0.5], "probabilities": probabilities}

    def outcomes(self, example: TableExample, prediction: Prediction) -> list[tuple[str, str]]:
        sides = example.label, prediction["labels"]
        pairs = ([label if label in side else NO_LABEL for side in sides] for label in dict.fromkeys(chain(*sides)))
        return [(true, predicted) for true, predicted in pairs]

    def mistakes(self, example: TableExample, prediction: Prediction) -> list[Mistake]:
        chances = prediction["probabilities"]
        return [
            Mistake(true, predicted, 1 - chances.get(true, 0) if predicted == NO_LABEL else chances[predicted])
            for true, predicted in self.outcomes(example, prediction)
            if true != predicted
        ]

    def metrics(self, examples: Sequence[TableExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        right, guessed, true = Counter[str](), Counter[str](), Counter[str]()
        for example, prediction in zip(examples, predictions, strict=True):
            right.update(set(example.label).intersection(prediction["labels"]))
            guessed.update(prediction["labels"])
            true.update(example.label)
        each = [f1(right[label], guessed[label], true[label]) for label in true | guessed]
        return {"micro_f1": f1(right.total(), guessed.total(), true.total()), "macro_f1": sum(each) / max(1, len(each))}


def _list_columns(records: Records) -> list[str]:
    return [column for column in records.columns if plain_name(column) in _LIST_NAMES]


def _flag_columns(records: Records, options: DataOptions, head: HeadConfig | None) -> list[str]:
    """The columns of 0s and 1s, if there is one for each label."""
    if options.label:
        is_list = "," in options.label and find_column(records, options.label) is None
        return [named_column(records, name, "label") for name in options.label.split(",")] if is_list else []
    if head and all(label in records.columns and not label.isdecimal() for label in head.labels):
        return head.labels
    if label_columns(records) or _list_columns(records):
        return []
    values = {column: {whole(cell).lower() for cell in records.column(column)} for column in records.columns}
    flags = [column for column, own in values.items() if own <= _FLAGS.keys() and any(own)]
    return flags if len(flags) > 1 else []


def _flagged(records: Records, columns: list[str]) -> list[list[str]]:
    rows = []
    for record in records:
        flags = {column: _FLAGS.get(whole(record.cell(column)).lower()) for column in columns}
        for column in (column for column, flag in flags.items() if flag is None):
            raise DataError(f"{record.place}: the column {column!r} must hold 0 or 1, not {record.cell(column)!r}")
        rows.append([column for column in columns if flags[column]])
    return rows


def _listed(records: Records, column: str, options: DataOptions) -> list[list[str]]:
    cells = [record.get(column) for record in records]
    separator = separator_of(cells, options, sure=False)
    if separator and options.label_separator is None:
        hint = f"{arg('label_separator')} names another, or none"
        note(f"{records.source}: {separator!r} divides the labels of a cell ({hint})")
    rows = [labels_in(cell, record.place, separator) for cell, record in zip(cells, records, strict=True)]
    # transformers takes a list with a 0 or a 1 for every label. A list of the labels' numbers would repeat none.
    flags = [list(map(whole, row)) for row in rows]
    is_multi_hot = all(isinstance(structured(cell), list) for cell in cells) and len(set(map(len, flags))) == 1
    if is_multi_hot and all(set(row) <= {"0", "1"} for row in flags) and any(len(set(x)) < len(x) for x in flags):
        return [[str(number) for number, flag in enumerate(row) if flag == "1"] for row in flags]
    return rows
