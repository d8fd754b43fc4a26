"""regress: one number for a text, or for a pair of texts."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from permlm.console import excerpt
from permlm.data.decoding import TextFile
from permlm.data.tables import is_number
from permlm.errors import DataError
from permlm.model.heads import HeadConfig
from permlm.runtime.model import Model
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common.metrics import pearson, spearman
from permlm.tasks.common.sequence import SequenceItem
from permlm.tasks.common.tabular import TableExample, TableTask, table_examples
from permlm.tasks.common.task import Prediction
from permlm.training.job import TrainingBatch

_COULD_BE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


class Regress(TableTask):
    metric = "pearson"

    @classmethod
    def read(cls, file: TextFile, options: DataOptions, head: HeadConfig | None) -> list[TableExample]:
        table, examples = table_examples(file, options, head, labels="numbers")
        with_comma = [example for example in examples if "," in example.label]
        if with_comma and table.separator != ";" and all(_COULD_BE_THOUSANDS.fullmatch(x.label) for x in with_comma):
            place, label = with_comma[0].place, with_comma[0].label
            raise DataError(f"{place}: the comma in {label} could mark decimals or thousands; write it without one")
        return [replace(example, label=_number(example)) for example in examples]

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

    def metrics(self, examples: Sequence[TableExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        truth, guess = np.array([x.label for x in examples]), np.array([x["value"] for x in predictions])
        error = float(np.sqrt(np.mean((truth - guess) ** 2)))
        return {"pearson": pearson(truth, guess), "spearman": spearman(truth, guess), "rmse": error}


def _number(example: TableExample) -> float:
    value = float(example.label.replace(",", ".").replace("−", "-")) if is_number(example.label) else math.nan
    DataError.require(
        abs(value) < 1e30, f"{example.place}: the label {excerpt(example.label)} is not a plain, finite number"
    )
    return value
