"""The commands that make models."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import permlm
from permlm.cli.common import Corpus, Flags, given, print_columns
from permlm.settings import FinetuneOptions, LoadOptions, PrepareOptions, PretrainOptions, TaskName

RunFolder = Annotated[Path, Parameter(help="The run's folder, which becomes a MODEL. The same command resumes it.")]


def demo(
    *,
    out: Annotated[Path, Parameter(help="The run's folder.")] = Path("runs/demo"),
    minutes: Annotated[float, Parameter(help="Train for this long.")] = 3,
    options: Flags[LoadOptions] = None,
) -> None:
    """Pretrain a tiny model on Python's own documentation, and fill some gaps with it.

    Example: permlm demo --minutes 1
    """
    from permlm.studies.demo import run_demo

    for line in run_demo(out, minutes, given(options)):
        print_columns(line)


def prepare(
    corpus: Corpus,
    /,
    *,
    out: Annotated[Path, Parameter(help="The store's folder, which is then a CORPUS.")],
    options: Flags[PrepareOptions] = None,
) -> None:
    """Learn a tokenizer and tokenise a corpus, for any number of runs to share.

    Example: permlm prepare texts/ --out store
    """
    permlm.prepare(corpus, out, **given(options))


def pretrain(corpus: Corpus, /, *, out: RunFolder, options: Flags[PretrainOptions] = None) -> None:
    """Pretrain on your own text, from nothing or from a MODEL.

    With no --steps, --epochs or --minutes, a run ends after 5 minutes or 10 epochs.

    Example: permlm pretrain texts/ --out run --minutes 5
    """
    permlm.pretrain(corpus, out, **given(options))


def finetune(
    model: Annotated[str, Parameter(help="The model to start from. With --size, leave it out.")],
    data: Annotated[str | None, Parameter(help="A file in any layout, or RACE's folder.")] = None,
    /,
    *,
    task: Annotated[TaskName, Parameter(help="What to learn.")],
    out: RunFolder,
    options: Flags[FinetuneOptions] = None,
) -> None:
    """Fine-tune a model to give one label or several, regress, tag, answer questions or choose among options.

    Example: permlm finetune run reviews.csv --task classify --out classifier
    """
    name, data = (None, model) if data is None else (model, data)
    permlm.finetune(name, data, task, out, **given(options))


COMMANDS: list[Callable[..., None]] = [demo, prepare, pretrain, finetune]
