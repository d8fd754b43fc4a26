"""The tasks by name, and running one over a file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from permlm import plugins
from permlm.data.decoding import TextFile
from permlm.errors import DataError, UnsupportedError
from permlm.model.heads import HeadConfig
from permlm.runtime.batching import in_blocks
from permlm.runtime.model import Model
from permlm.settings import DataOptions
from permlm.tasks.common.task import Example, Prediction, Task


def task_named(name: str) -> type[Task]:
    UnsupportedError.require(name in plugins.names_in(plugins.TASKS), f"this permlm has no task {name!r}")
    return plugins.class_in(plugins.TASKS, name)


def task_of(model: Model) -> Task:
    if model.head is None:
        raise UnsupportedError("this model has no task head to predict with; train one with 'permlm finetune'")
    return task_named(model.head.config.task)(model)


def read_examples(kind: type[Task], path: str, options: DataOptions, head: HeadConfig | None) -> list[Any]:
    examples = kind.read(TextFile(Path(path).expanduser(), options.encoding), options, head)
    DataError.require(examples, f"{path} has no examples")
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
