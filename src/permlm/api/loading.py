"""Opening a model."""

import os

from permlm.api.arguments import PathLike
from permlm.api.language_model import LanguageModel
from permlm.engine.devices import find_device
from permlm.formats.loading import load_model
from permlm.settings import LoadOptions
from permlm.tasks.common.registry import use_task
from permlm.tasks.common.task import Task


def load(
    model: PathLike,
    *,
    device: str = "auto",
    precision: str = "fp32",
    revision: str | None = None,
    compile: bool = False,
    task: Task | None = None,
) -> LanguageModel:
    """Open a model.

    Args:
        model: "english" or "chinese", a permlm or transformers folder, a Hugging Face name, or the authors'
            TensorFlow folder or zip.
        device: "cpu", "cuda", "cuda:N" or "mps". "auto" takes the best there is.
        precision: "fp32", "bf16", "fp16" or "int8". The last three hold only rounded weights, which saves memory.
        revision: A branch, tag or commit of a Hugging Face model.
        compile: On CUDA, use the Triton attention, and replay decoding steps as graphs.
        task: For a model that was fine-tuned with a task of your own: an object of that class, to predict with.

    Example:
        >>> permlm.load("run", device="cpu").config.n_layers
        2
    """
    options = LoadOptions.of({"device": device, "precision": precision, "revision": revision, "compile": compile})
    found = find_device(options.device)
    loaded = load_model(os.fspath(model), revision).place(found, options.precision)
    if task is not None:
        use_task(loaded, task)
    return LanguageModel(loaded.compile() if options.compile else loaded)
