"""Opening and making models."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from permlm.api.arguments import PathLike, RowsInMemory, paths
from permlm.api.language_model import LanguageModel
from permlm.formats.loading import load_model
from permlm.pretraining import prepare as preparing
from permlm.pretraining import pretrain as pretraining
from permlm.runtime.devices import find_device
from permlm.settings import FinetuneOptions, LoadOptions, PrepareOptions, PretrainOptions, TaskName
from permlm.tasks.common import finetune as finetuning
from permlm.training.plan import read_options


def load(
    model: PathLike,
    *,
    device: str = "auto",
    precision: str = "fp32",
    revision: str | None = None,
    compile: bool = False,
) -> LanguageModel:
    """Open a model.

    Args:
        model: "english" or "chinese", a permlm or transformers folder, a Hugging Face name, or the authors'
            TensorFlow folder or zip.
        device: "cpu", "cuda", "cuda:N" or "mps". "auto" takes the best there is.
        precision: Of the arithmetic: "fp32", "bf16", "fp16" or "int8". The weights stay float32.
        revision: A branch, tag or commit of a Hugging Face model.
        compile: On CUDA, use the Triton attention, and replay decoding steps as graphs.

    Example:
        >>> permlm.load("run", device="cpu").network.config.n_layers
        2
    """
    options = LoadOptions.of({"device": device, "precision": precision, "revision": revision, "compile": compile})
    found = find_device(options.device)
    loaded = load_model(os.fspath(model), revision).place(found, options.precision)
    return LanguageModel(loaded.compile() if options.compile else loaded)


def prepare(corpus: PathLike | Iterable[PathLike], out: PathLike, **options: Any) -> Path:
    """Learn a tokenizer and tokenise a corpus. The folder can then stand for the corpus in any number of runs.

    Args:
        corpus: Files, folders or globs of text, in any layout.
        out: A new or empty folder, which is returned.
        **options: The flags of `permlm prepare --help`, with _ for -. Among them are `tokenizer` and `vocab_size`.

    Example:
        >>> permlm.prepare("texts", "store", vocab_size=100).name
        'store'
    """
    return preparing.prepare(paths(corpus), Path(out), PrepareOptions.of(options)).folder


def pretrain(corpus: PathLike | Iterable[PathLike], out: PathLike, **options: Any) -> LanguageModel:
    """Pretrain a model, or resume the run that is in `out`.

    Args:
        corpus: Files, folders or globs of text, in any layout; or what `prepare` made.
        out: The run's folder, which `load` can then open.
        **options: The flags of `permlm pretrain --help`, with _ for -. Among them are `steps`, `minutes`, `size`,
            `objective`, and `init` to continue a model.

    Example:
        >>> permlm.pretrain("texts", "continued", init="run", steps=2).network.config.width
        128
    """
    return LanguageModel(pretraining.pretrain(paths(corpus), Path(out), read_options(PretrainOptions, options)))


def finetune(
    model: PathLike | None, data: PathLike | RowsInMemory, task: TaskName, out: PathLike, **options: Any
) -> LanguageModel:
    """Fine-tune a model, or resume the run that is in `out`. Gives the best checkpoint.

    Args:
        model: Anything that `load` opens. With None, the option `size` trains a new network.
        data: A file in any layout, RACE's folder, or rows in memory: dicts, a DataFrame or a `datasets.Dataset`.
        task: One that `permlm finetune --help` lists, such as "classify" or "tag".
        out: The run's folder, which `load` can then open.
        **options: That command's flags, with _ for -. Among them are `epochs`, `lr`, `valid`, `text` and `label`.

    Example:
        >>> sorted(permlm.finetune("run", "reviews.csv", "classify", "tuned", steps=2).predict("The cat"))
        ['label', 'probabilities', 'probability']
    """
    name, checked = None if model is None else os.fspath(model), read_options(FinetuneOptions, options)
    return LanguageModel(finetuning.finetune(name, data, task, Path(out), checked))
