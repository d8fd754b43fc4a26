"""The tasks by name, and running one over a file."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from permlm import plugins
from permlm.data.reader import Source, name_of
from permlm.data.sheet import check_sheet
from permlm.engine.batching import in_blocks
from permlm.engine.model import Model
from permlm.errors import DataError, UnsupportedError
from permlm.model.heads import HeadConfig
from permlm.settings import ColumnOptions, DataOptions, EvaluateOptions
from permlm.tasks.common.analysis import by_class, write_mistakes
from permlm.tasks.common.task import Example, Prediction, Task
from permlm.text.unknown import UnknownTokens, report_unknown


def task_named(name: str) -> type[Task]:
    UnsupportedError.require(name in plugins.names_in(plugins.TASKS), f"this permlm has no task {name!r}")
    return plugins.class_in(plugins.TASKS, name)


def task_of(model: Model) -> Task:
    if model.head is None:
        raise UnsupportedError("this model has no task head to predict with; train one with 'permlm finetune'")
    return task_named(model.head.config.task)(model)


def read_examples(kind: type[Task], source: Source, options: DataOptions, head: HeadConfig | None) -> list[Any]:
    examples = kind.read(source, options, head)
    DataError.require(examples, f"{name_of(source)} has no labelled examples")
    return examples


def evaluate_task(model: Model, sources: Sequence[Source], options: EvaluateOptions) -> dict[str, Any]:
    task, head = task_of(model), model.head.config if model.head else None
    if options.errors:
        check_sheet(Path(options.errors))
    examples = [example for source in sources for example in read_examples(type(task), source, options, head)]
    report_unknown(model.tokenizer, distinct_texts(examples))
    predictions = task.predict(examples)
    results = {"n_examples": len(examples)} | task.metrics(examples, predictions)
    task.announce_cuts()
    pairs = list(zip(examples, predictions, strict=True))
    if options.by_class:
        results |= by_class(outcome for pair in pairs for outcome in task.outcomes(*pair))
    if options.errors:
        write_mistakes(Path(options.errors), ((pair[0], mistake) for pair in pairs for mistake in task.mistakes(*pair)))
    return results


def predict_file(model: Model, source: Source, options: ColumnOptions) -> Iterator[tuple[Example, Prediction]]:
    task, unknown = task_of(model), UnknownTokens(model.tokenizer)
    for examples in in_blocks(task.inputs(source, options), 512):
        unknown.add(distinct_texts(examples))
        yield from zip(examples, task.predict(examples), strict=True)
    task.announce_cuts()
    unknown.report()


def distinct_texts(examples: Sequence[Example]) -> Iterable[str]:
    """A passage counts once, however many questions it has."""
    return dict.fromkeys(text for example in examples for text in example.texts)
