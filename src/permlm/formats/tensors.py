"""Files of named tensors. Reading them never runs code."""

import hashlib
import json
import os
import pickle
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from permlm.engine.weights import require_finite
from permlm.errors import FormatError, UnsupportedError
from permlm.lazy import LazyTensor, loaded
from permlm.storage import staged

_CHECKSUM = "permlm_sha256"
_SAFE_UNPICKLER = "2.10"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    return {name: loaded(tensor) for name, tensor in lazy_tensors(path).items()}


def lazy_tensors(path: Path) -> dict[str, Tensor]:
    """Only those of a safetensors file are lazy. A pickle is read whole."""
    FormatError.require(path.is_file(), f"{path} is missing")
    if path.suffix != ".safetensors":
        return _read_pickled(path)
    file, tensors = _File(path), dict[str, Tensor]()
    with file.opened() as content:
        for name in content.offset_keys():
            part, read = content.get_slice(name), partial(file.read, name)
            dtype = _DTYPES.get(part.get_dtype())
            like = torch.empty(part.get_shape(), dtype=dtype, device="meta")
            tensors[name] = LazyTensor(like, read) if dtype else content.get_tensor(name)
        stored = (content.metadata() or {}).get(_CHECKSUM)
        is_sound = stored is None or stored == checksum(tensors)
    FormatError.require(is_sound, f"{path} is corrupt: it fails its checksum")
    return tensors


class _File:
    """It is read, not mapped, and never after it has changed: a model must not change when its file does."""

    def __init__(self, path: Path) -> None:
        self._path, self._place, self._status = path, path.absolute(), path.stat()
        self._kept: Any = None

    @contextmanager
    def opened(self) -> Iterator[Any]:
        try:
            content = self._kept or safetensors.safe_open(self._place, "pt", backend="pread")
            # An open file outlasts its name, as when a run saves anew. On Windows it would keep that run from saving.
            self._kept = None if os.name == "nt" else content
            yield content
        except (safetensors.SafetensorError, OSError) as error:
            self._require_unchanged()
            raise FormatError(f"{self._path} is truncated or corrupt: {error}") from error
        self._require_unchanged()

    def read(self, name: str) -> Tensor:
        with self.opened() as content:
            tensor = content.get_tensor(name)
        return require_finite(tensor, name, self._path)

    def _require_unchanged(self) -> None:
        was, now = self._status, self._place.stat() if os.path.exists(self._place) else None
        if now and os.path.samestat(was, now):
            is_same = (now.st_size, now.st_mtime_ns) == (was.st_size, was.st_mtime_ns)
        else:
            is_same = self._kept is not None
        FormatError.require(
            is_same, f"{self._path} has changed since the model was loaded, and its float32 weights were only there"
        )


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Of the names and numbers alone, so that it does not depend on the file format that they came from."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(_bytes_of(tensors[name]))
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return loaded(tensor).cpu().contiguous().flatten().view(torch.uint8).numpy().data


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


def write_tensors(path: Path, tensors: Mapping[str, Tensor], checked: bool = False) -> None:
    """As safetensors, one tensor at a time: that library would need them all in memory at once.

    A `checked` file holds its own checksum, so that the two are replaced together.
    """
    header: dict[str, Any] = {"__metadata__": {_CHECKSUM: checksum(tensors)} if checked else {"format": "pt"}}
    names, end = sorted(tensors, key=lambda name: (-tensors[name].itemsize, name)), 0  # which keeps each one aligned
    for name in names:
        tensor = tensors[name]
        start, end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with staged(path) as draft, draft.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(_bytes_of(tensors[name]) for name in names)
