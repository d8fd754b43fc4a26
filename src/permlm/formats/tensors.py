"""Files of named tensors. Reading them never runs code."""

import hashlib
import json
from collections.abc import Mapping
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor

from permlm.errors import FormatError
from permlm.formats.pickles import pickled_tensors
from permlm.formats.weight_file import WeightFile
from permlm.lazy import loaded
from permlm.storage import staged

_CHECKSUM = "permlm_sha256"
_DTYPES = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "BOOL": torch.bool}
_DTYPES |= {"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def read_tensors(path: Path) -> dict[str, Tensor]:
    return {name: loaded(tensor) for name, tensor in lazy_tensors(path).items()}


def lazy_tensors(path: Path) -> dict[str, Tensor]:
    FormatError.require(path.is_file(), f"{path} is missing")
    if path.suffix != ".safetensors":
        return pickled_tensors(path)
    file = WeightFile(path, partial(safetensors.safe_open, framework="pt", backend="pread"))
    tensors: dict[str, Tensor] = {}
    with file.opened() as content:
        for name in content.offset_keys():
            part, read = content.get_slice(name), methodcaller("get_tensor", name)
            dtype = _DTYPES.get(part.get_dtype())
            like = torch.empty(part.get_shape(), dtype=dtype, device="meta")
            tensors[name] = file.lazy(name, like, read) if dtype else read(content)
        stored = (content.metadata() or {}).get(_CHECKSUM)
    FormatError.require(stored is None or stored == checksum(tensors), f"{path} is corrupt: it fails its checksum")
    return tensors


def checksum(tensors: Mapping[str, Tensor]) -> str:
    """Of the names and numbers alone, so that it does not depend on the file format that they came from."""
    digest = hashlib.sha256()
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(_bytes_of(tensors[name]))
    return digest.hexdigest()


def _bytes_of(tensor: Tensor) -> memoryview:
    return loaded(tensor).cpu().contiguous().flatten().view(torch.uint8).numpy().data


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
