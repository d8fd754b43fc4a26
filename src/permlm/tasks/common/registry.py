"""The tasks by name, and running one over a file."""

from collections.abc import Iterable, Iterator, Sequence
from inspect import getattr_static
from pathlib import Path
from typing import Any

from permlm.data.reader import Source, bursts, live, name_of
from permlm.data.sheet import check_sheet
from permlm.engine.batching import in_blocks
from permlm.engine.model import Model
from permlm.errors import DataError, SettingsError, UnsupportedError
from permlm.model.heads import HeadConfig
from permlm.settings import ColumnOptions, DataOptions, EvaluateOptions, TaskName, check_choice
from permlm.tasks.choice import Choice
from permlm.tasks.classify import Classify
from permlm.tasks.common.analysis import by_class, write_mistakes
from permlm.tasks.common.task import Example, Prediction, Task
from permlm.tasks.multilabel import Multilabel
from permlm.tasks.qa import Qa
from permlm.tasks.regress import Regress
from permlm.tasks.tag import Tag
from permlm.text.unknown import UnknownTokens, report_unknown

TASKS: dict[str, Task] = {
    "choice": Choice(),
    "classify": Classify(),
    "multilabel": Multilabel(),
    "qa": Qa(),
    "regress": Regress(),
    "tag": Tag(),
}
# A subclass that overrides only these predicts as the built-in task does.
_NOT_FOR_PREDICTING = {"read", "new_head", "target", "training_items", "loss", "defaults", "options", "shares_passages"}
_NOT_FOR_PREDICTING |= {"metric", "metrics", "mistakes", "outcomes", "tune", "_abc_impl"}


def task_from(task: str | Task) -> Task:
    """A built-in task by its name, or an object of the user's own class."""
    if isinstance(task, Task):
        return task
    SettingsError.require(isinstance(task, str), f"task must be a name, or an object of a task's class, not {task!r}")
    check_choice("task", task, TaskName)
    return TASKS[task]


def stored_name(task: Task) -> str:
    """That of the built-in task which gives the same predictions, so that the model opens anywhere; or else its own."""
    for name, built_in in TASKS.items():
        kind = type(built_in)
        members = {member for member in dir(kind) if not member.startswith("__")} - _NOT_FOR_PREDICTING
        if isinstance(task, kind) and all(getattr_static(task, x) is getattr_static(kind, x) for x in members):
            return name
    return type(task).__name__


def use_task(model: Model, task: str | Task) -> None:
    """Have a loaded model predict with the user's task."""
    task, name = task_from(task), model.head and model.head.config.task
    fits = name == stored_name(task) or (name in TASKS and isinstance(task, type(TASKS[name])))
    SettingsError.require(fits, f"the task {type(task).__name__} does not fit this model, whose task is {name}")
    model.task = task


def task_of(model: Model) -> Task:
    if model.head is None:
        raise UnsupportedError("this model has no task head to predict with; train one with 'permlm finetune'")
    name = model.head.config.task
    UnsupportedError.require(
        model.task or name in TASKS,
        f"this model predicts with the task {name}, which is not part of permlm: "
        f"open it in Python with permlm.load(MODEL, task={name}(...))",
    )
    return (model.task or TASKS[name]).on(model)


def read_examples(task: Task, source: Source, options: DataOptions, head: HeadConfig | None) -> list[Any]:
    examples = task.read(source, options, head)
    DataError.require(examples, f"{name_of(source)} has no labelled examples")
    return examples


def evaluate_task(model: Model, sources: Sequence[Source], options: EvaluateOptions) -> dict[str, Any]:
    task, head = task_of(model), model.head.config if model.head else None
    if options.errors:
        check_sheet(Path(options.errors))
    examples = [example for source in sources for example in read_examples(task, source, options, head)]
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
    task, unknown, source = task_of(model), UnknownTokens(model.tokenizer), live(source, options)
    for burst in bursts(source, task.inputs(source, options)):
        for examples in in_blocks(burst, 512):
            unknown.add(distinct_texts(examples))
            yield from zip(examples, task.predict(examples), strict=True)
    task.announce_cuts()
    unknown.report()


def distinct_texts(examples: Sequence[Example]) -> Iterable[str]:
    """A passage counts once, however many questions it has."""
    return dict.fromkeys(text for example in examples for text in example.texts)
