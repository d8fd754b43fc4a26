"""The tasks by name. A new task is one file, and one line here."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from permlm.errors import require
from permlm.formats.model import Model
from permlm.inference.questions import in_blocks
from permlm.model.heads import HeadConfig
from permlm.settings import DataOptions
from permlm.tasks.choice import Choice
from permlm.tasks.classify import Classify
from permlm.tasks.qa import Qa
from permlm.tasks.regress import Regress
from permlm.tasks.tag import Tag
from permlm.tasks.task import Example, Prediction, Task
from permlm.text.decoding import TextFile

TASKS: dict[str, type[Task]] = {"classify": Classify, "regress": Regress, "tag": Tag, "qa": Qa, "choice": Choice}


def task_of(model: Model) -> Task:
    require(model.head is not None, "this model has no task head to predict with; train one with 'permlm finetune'")
    assert model.head is not None
    return TASKS[model.head.config.task](model)


def read_examples(kind: type[Task], path: str, options: DataOptions, head: HeadConfig | None) -> list[Any]:
    examples = kind.read(TextFile(Path(path).expanduser(), options.encoding), options, head)
    require(examples, f"{path} has no examples")
    return examples


def evaluate_task(model: Model, paths: list[str], options: DataOptions) -> dict[str, float]:
    task, head = task_of(model), model.head.config if model.head else None
    examples = [example for path in paths for example in read_examples(type(task), path, options, head)]
    results = {"n_examples": len(examples)} | task.metrics(examples, task.predict(examples))
    task.announce_cuts()
    return results


def predict_file(model: Model, path: str, options: DataOptions) -> Iterator[tuple[Example, Prediction]]:
    task = task_of(model)
    for examples in in_blocks(task.inputs(TextFile(Path(path).expanduser(), options.encoding), options), 512):
        yield from zip(examples, task.predict(examples), strict=True)
    task.announce_cuts()
