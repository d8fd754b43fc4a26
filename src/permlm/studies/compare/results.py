"""What a comparison found, and its table."""

import statistics
from dataclasses import dataclass
from typing import Any, NamedTuple

from permlm.model.objectives import objective_named
from permlm.studies.compare.evaluation import INDEPENDENT, LEFT_ONLY, TITLES
from permlm.studies.compare.variants import Variant

TASK = "task"
SPANS = "spans"  # pretraining's own held-out loss, which can be compared only among runs of one objective


@dataclass(frozen=True)
class Trial:
    """One variant with one seed."""

    variant: Variant
    seed: int
    scores: dict[str, float]
    log: list[dict[str, Any]]  # the rows of its metrics.jsonl

    def as_json(self) -> dict[str, Any]:
        row = {"variant": self.variant.name, "objective": self.variant.objective, "seed": self.seed}
        row |= {name: self.log[-1][name] for name in ("step", "n_tokens", "seconds")}
        return row | dict.fromkeys(TITLES) | self.scores


class Cell(NamedTuple):
    text: str
    remark: str = ""
    mean: float | None = None


@dataclass(frozen=True)
class Comparison:
    trials: list[Trial]
    unigram: dict[str, float]
    settings: dict[str, Any]
    task_metric: str | None = None

    @property
    def columns(self) -> dict[str, str]:
        spans = {SPANS: "Spans in random order"} if SPANS in self.unigram else {}
        return TITLES | spans | ({TASK: f"Fine-tuned {self.task_metric}"} if self.task_metric else {})

    def by_variant(self) -> dict[str, list[Trial]]:
        groups: dict[str, list[Trial]] = {}
        for trial in self.trials:
            groups.setdefault(trial.variant.title, []).append(trial)
        return groups

    def table(self) -> dict[str, list[Cell]]:
        rows = {title: [_cell(trials, name) for name in self.columns] for title, trials in self.by_variant().items()}
        return rows | {
            "unigram": [Cell(f"{self.unigram[name]:.3f}" if name in self.unigram else "") for name in self.columns]
        }


def _spread(trials: list[Trial], name: str) -> str:
    values = [trial.scores[name] for trial in trials]
    return f"{statistics.mean(values):.3f}" + (f" ± {statistics.stdev(values):.3f}" if len(values) > 1 else "")


def _cell(trials: list[Trial], name: str) -> Cell:
    if name not in trials[0].scores:
        return Cell("cannot", f"left side alone: {_spread(trials, name + LEFT_ONLY)}")
    in_one_pass = objective_named(trials[0].variant.objective).autoregressive
    remark = "a pass for each token" if not in_one_pass and name == "left_to_right" else ""
    if name + INDEPENDENT in trials[0].scores:
        remark = f"a pass for each token; in one pass: {_spread(trials, name + INDEPENDENT)}"
    return Cell(_spread(trials, name), remark, statistics.mean(trial.scores[name] for trial in trials))
