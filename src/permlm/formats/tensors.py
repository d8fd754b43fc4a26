"""Files of named tensors. Reading them never runs code."""

import hashlib
import pickle
import warnings
from collections.abc import Mapping
from pathlib import Path

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from permlm.errors import FormatError, UnsupportedError
from permlm.storage import staged

_CHECKSUM = "permlm_sha256"
_SAFE_UNPICKLER = "2.10"


def read_tensors(path: Path) -> dict[str, Tensor]:
    FormatError.require(path.is_file(), f"{path} is missing")
    if path.suffix != ".safetensors":
        return _read_pickled(path)
    try:
        # Read, not mapped: a model must not change when its file does.
        with safetensors.safe_open(path, "pt", backend="pread") as file:
            tensors, stored = file.get_tensors(), (file.metadata() or {}).get(_CHECKSUM)
    except (safetensors.SafetensorError, OSError) as error:
        raise FormatError(f"{path} is truncated or corrupt: {error}") from error
    FormatError.require(stored is None or stored == checksum(tensors), f"{path} is corrupt: it fails its checksum")
    return tensors


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Of the names and numbers alone, so that it does not depend on the file format that they came from."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _read_pickled(path: Path) -> dict[str, Tensor]:
    UnsupportedError.require(
        torch.__version__ >= _SAFE_UNPICKLER,
        f"{path} is a pickle, which can run code under torch {torch.__version__} (CVE-2026-24747); "
        f"install torch {_SAFE_UNPICKLER} or later, or use a model.safetensors",
    )
    try:
        with warnings.catch_warnings(action="ignore"):
            content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise FormatError(
            f"{path} is corrupt, or holds objects that would run code; permlm reads only tensors"
        ) from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise FormatError(f"{path} is truncated or corrupt: {error}") from error
    FormatError.require(isinstance(content, dict), f"{path} does not hold named tensors")
    return {name: value for name, value in content.items() if isinstance(name, str) and isinstance(value, Tensor)}


def write_tensors(path: Path, tensors: dict[str, Tensor], checked: bool = False) -> None:
    """A `checked` file holds its own checksum, so that the two are replaced together."""
    with staged(path) as draft:
        draft.touch()
        mode = draft.stat().st_mode
        try:
            on_cpu = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
            safetensors.torch.save_file(on_cpu, draft, {_CHECKSUM: checksum(on_cpu)} if checked else {"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from error
        draft.chmod(mode)  # safetensors would leave it readable by its owner alone
