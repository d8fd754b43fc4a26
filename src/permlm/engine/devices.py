"""Where a model runs."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from permlm.errors import SettingsError, TrainingError, UnsupportedError
from permlm.messages import arg


def best_device() -> str:
    return "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"


def find_device(name: str | None) -> torch.device:
    if name in (None, "auto"):
        name = best_device()
    kind, _, index = str(name).partition(":")
    known = kind in ("cpu", "cuda", "mps") and (index.isdecimal() or not index)
    SettingsError.require(known, f"unknown {arg('device')} {name!r}: choose auto, cpu, cuda, cuda:N or mps")
    if kind == "cuda":
        number, count = int(index or os.environ.get("LOCAL_RANK", "0")), torch.cuda.device_count()
        asked = arg("device", f"cuda:{number}")
        UnsupportedError.require(number < count, f"{asked} is not available: PyTorch finds {count} CUDA device(s)")
        return torch.device("cuda", number)
    if kind == "mps" and not torch.backends.mps.is_available():
        raise UnsupportedError(f"{arg('device', 'mps')} is not available here; try {arg('device', 'cpu')}")
    return torch.device(kind)


def training_precision(device: torch.device) -> str:
    return "bf16" if device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8 else "fp32"


@contextmanager
def explaining_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        # Only CUDA's allocator has a type for it. Those of the CPU and of MPS raise a bare RuntimeError.
        said = any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory"))
        if said or isinstance(error, torch.OutOfMemoryError | MemoryError):
            raise TrainingError(f"out of memory. {remedy}") from error
        raise
