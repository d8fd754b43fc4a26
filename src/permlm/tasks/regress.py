"""regress: one number for a text, or for a pair of texts."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from permlm.data.labels import numbers_in
from permlm.data.reader import Source
from permlm.engine.model import Model
from permlm.errors import DataError
from permlm.model.heads import HeadConfig
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common.metrics import pearson, spearman
from permlm.tasks.common.sequence import SequenceItem
from permlm.tasks.common.tabular import ExampleTable, TableExample, TableTask
from permlm.tasks.common.task import Mistake, Prediction
from permlm.training.job import TrainingBatch


class Regress(TableTask):
    metric = "pearson"

    @classmethod
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[TableExample]:
        table = ExampleTable(source, options, head, labelled=True)
        column = table.label_column(numbers=True)
        examples, numbers = list(table.examples([column])), numbers_in(table.records, column)
        return [replace(example, label=number) for example, number in zip(examples, numbers, strict=True)]

    @classmethod
    def new_head(cls, examples: Sequence[TableExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        values, first = np.array([example.label for example in examples]), examples[0]
        DataError.require(
            np.ptp(values), f"{first.place}: this and every other row have the single value {first.label}"
        )
        spread: dict[str, Any] = {"offset": float(values.mean()), "scale": float(values.std())}
        style = cls.head_style(model, options)
        if not style.get("output_bias", True):  # an export would have no place for the offset
            spread = {"scale": float(np.sqrt(np.mean(values**2)))}
        return HeadConfig("regress", "sequence", **style, **spread, settings=dict(first.columns))

    def target(self, example: TableExample) -> float:
        return example.label or 0.0

    def loss(self, batch: TrainingBatch) -> Tensor:
        return ((self.scores(batch)[:, 0] - batch.answers["targets"]) / self.head.config.scale).square().sum()

    def outputs(self, batch: TrainingBatch) -> Sequence[Any]:
        return self.scores(batch)[:, 0].tolist()

    def decode(self, example: TableExample, items: Sequence[SequenceItem], outputs: Sequence[Any]) -> Prediction:
        return {"value": outputs[0]}

    def mistakes(self, example: TableExample, prediction: Prediction) -> list[Mistake]:
        return [Mistake(example.label, prediction["value"], abs(prediction["value"] - example.label))]

    def metrics(self, examples: Sequence[TableExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        truth, guess = np.array([x.label for x in examples]), np.array([x["value"] for x in predictions])
        error = float(np.sqrt(np.mean((truth - guess) ** 2)))
        return {"pearson": pearson(truth, guess), "spearman": spearman(truth, guess), "rmse": error}
