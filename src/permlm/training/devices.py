"""Where, and in what precision, a model runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from permlm.errors import PermlmError, require
from permlm.formats.model import Model
from permlm.settings import LoadOptions
from permlm.training.allocator import FOR_INFERENCE, keep_freed_memory

_HALVES = {"bf16": torch.bfloat16, "bfloat16": torch.bfloat16, "fp16": torch.float16, "float16": torch.float16}


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def find_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = best_device()
    kind, _, index = str(name).partition(":")
    known = kind in ("cpu", "cuda", "mps") and (index.isdecimal() or not index)
    require(known, f"unknown --device {name!r}: choose auto, cpu, cuda, cuda:N or mps")
    if kind == "cuda":
        number, count = int(index or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        require(number < count, f"--device cuda:{number} is not available: PyTorch finds {count} CUDA device(s)")
        return torch.device("cuda", number)
    require(kind == "cpu" or torch.backends.mps.is_available(), "--device mps is not available here; try --device cpu")
    return torch.device(kind)


def place(model: Model, options: LoadOptions) -> Model:
    model.modules().to(find_device(options.device))
    model.dtype = _HALVES.get(options.precision or "", torch.float32)
    if model.network.device.type == "cpu":
        keep_freed_memory(FOR_INFERENCE)
    return model


@contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        said = any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory"))
        if said or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise PermlmError(f"out of memory. {remedy}") from error
        raise
