"""Making models. This takes seconds to import, so `permlm` waits until one of its functions is asked for."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from permlm.api.arguments import PathLike, RowsInMemory, sources
from permlm.api.language_model import LanguageModel
from permlm.errors import SettingsError
from permlm.model.objectives import OBJECTIVES, Objective
from permlm.pretraining import prepare as preparing
from permlm.pretraining import pretrain as pretraining
from permlm.settings import FinetuneOptions, PrepareOptions, PretrainOptions
from permlm.tasks.common import finetune as finetuning
from permlm.tasks.common.registry import task_from
from permlm.tasks.common.task import Task
from permlm.training.config import read_options
from permlm.training.in_memory import InMemory


def prepare(corpus: PathLike | Iterable[PathLike] | RowsInMemory, out: PathLike, **options: Any) -> Path:
    """Learn a tokenizer and tokenise a corpus. The folder can then stand for the corpus in any number of runs.

    Args:
        corpus: Files, folders or globs of text, in any layout; or `Texts`, or rows in memory.
        out: A new or empty folder, which is returned.
        **options: The flags of `permlm prepare --help`, with _ for -. Among them are `tokenizer` and `vocab_size`.

    Example:
        >>> permlm.prepare("texts", "store", vocab_size=100).name
        'store'
    """
    return preparing.prepare(sources(corpus), Path(out), PrepareOptions.of(options)).folder


def pretrain(corpus: PathLike | Iterable[PathLike] | RowsInMemory, out: PathLike, **options: Any) -> LanguageModel:
    """Pretrain a model, or resume the run that is in `out`.

    Args:
        corpus: Files, folders or globs of text, in any layout; what `prepare` made; or `Texts`, or rows in memory.
        out: The run's folder, which `load` can then open.
        **options: The flags of `permlm pretrain --help`, with _ for -. Among them are `steps`, `minutes`, `size`,
            `objective`, and `init` to continue a model. `init` may be a loaded model, which is left unchanged, and
            `valid` may be in memory. `order` may be a function `f(targets, rng)` that returns one row's target
            positions in the order of prediction, and `objective` an object of your own class from `permlm.extend`.

    Example:
        >>> permlm.pretrain("texts", "continued", init="run", steps=2).config.width
        128
    """
    given = _in_memory(options.get("init"), options)
    if callable(options.get("order")):
        given = replace(given, order=options.pop("order"))
    if not isinstance(objective := options.get("objective"), str | None):
        SettingsError.require(
            isinstance(objective, Objective) and getattr(objective, "name", None) in OBJECTIVES,
            f"objective must be a name, or an object of a subclass of Plm, Clm or Mlm, not {objective!r}",
        )
        given, options["objective"] = replace(given, objective=objective), objective.name
    checked = read_options(PretrainOptions, options | ({"init": given.model_name} if given.model else {}))
    return LanguageModel(pretraining.pretrain(sources(corpus), Path(out), checked, given=given))


def finetune(
    model: PathLike | LanguageModel | None,
    data: PathLike | RowsInMemory,
    task: str | Task,
    out: PathLike,
    **options: Any,
) -> LanguageModel:
    """Fine-tune a model, or resume the run that is in `out`. Gives the best checkpoint.

    Args:
        model: Anything that `load` opens, or a loaded model, which is left unchanged. With None, the option `size`
            trains a new network.
        data: A file in any layout, RACE's folder, or rows in memory: dicts, a DataFrame or a `datasets.Dataset`.
        task: One that `permlm finetune --help` lists, such as "classify" or "tag"; or an object of your own class
            from `permlm.extend`.
        out: The run's folder, which `load` can then open.
        **options: That command's flags, with _ for -. Among them are `epochs`, `lr`, `valid`, `text` and `label`.
            `valid` may be in memory too.

    Example:
        >>> sorted(permlm.finetune("run", "reviews.csv", "classify", "tuned", steps=2).predict("The cat"))
        ['label', 'probabilities', 'probability']
    """
    given = _in_memory(model, options)
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else given.model_name
    checked = read_options(FinetuneOptions, options)
    return LanguageModel(finetuning.finetune(name, data, task_from(task), Path(out), checked, given))


def _in_memory(model: object, options: dict[str, Any]) -> InMemory:
    """Held-out rows are taken out of `options`."""
    valid = sources(options["valid"])[:1] if options.get("valid") is not None else []
    rows = valid[0] if valid and not isinstance(valid[0], str) else None
    if rows is not None:
        del options["valid"]
    return InMemory(model._model if isinstance(model, LanguageModel) else None, rows)
