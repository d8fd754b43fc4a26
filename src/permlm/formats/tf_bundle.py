"""TensorFlow's checkpoint format, read without TensorFlow.

NAME.index is a LevelDB table from tensor names to protobuf entries, which say where in NAME.data-* each tensor's
bytes lie. Every block of the table and every tensor has a CRC-32C.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import IO, Any, NamedTuple

import google_crc32c
import numpy as np
import torch
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet
from torch import Tensor

from permlm.errors import FormatError, PermlmError, UnsupportedError
from permlm.formats.weight_file import WeightFile

_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_FOOTER_BYTES = 48
_CHUNK_BYTES = 2**22
_DTYPES = {1: torch.float32, 2: torch.float64, 14: torch.bfloat16, 19: torch.float16}


class Entry(NamedTuple):
    dtype: int
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    checksum: int
    sliced: bool


def read_index(data: bytes, source: str) -> tuple[dict[str, Entry], int]:
    """The entries by name, and the number of data files."""
    FormatError.require(
        data.endswith(_MAGIC) and len(data) >= _FOOTER_BYTES, f"{source} is truncated, or not a checkpoint index"
    )
    try:
        _, _, after_first_handle = _handle(data, len(data) - _FOOTER_BYTES)
        table: dict[bytes, bytes] = {}
        end_of_last = 0
        for _, handle in _block(data, *_handle(data, after_first_handle)[:2]):
            offset, size, _ = _handle(handle, 0)
            FormatError.require(offset >= end_of_last, "its blocks overlap")
            table.update(_block(data, offset, size))
            end_of_last = offset + size
        header = dict(_fields(table.pop(b"")))
        UnsupportedError.require(not header.get(2), "it is big-endian")
        return {name.decode(): _entry(value) for name, value in table.items()}, int(header.get(1, 1))
    except (PermlmError, DecodeError, IndexError, KeyError, TypeError, ValueError) as error:
        raise FormatError(f"{source} is corrupt: {error}") from error


def lazy_tensor(file: WeightFile, file_size: int, name: str, entry: Entry, source: str) -> Tensor:
    FormatError.require(
        entry.dtype in _DTYPES and not entry.sliced, f"{source}: {name} is not a whole tensor of floats"
    )
    dtype = _DTYPES[entry.dtype]
    # Before any memory is taken, the claimed size must agree with the shape and fit in the file.
    fits_shape = 0 < entry.size == math.prod(entry.shape) * dtype.itemsize
    FormatError.require(fits_shape, f"{source}: {name} claims {entry.size:,} bytes for the shape {list(entry.shape)}")
    FormatError.require(entry.offset + entry.size <= file_size, f"{source} is truncated: {name} lies beyond its end")
    like = torch.empty(entry.shape, dtype=dtype, device="meta")
    return file.lazy(name, like, partial(_read_tensor, name, entry, source))


def _read_tensor(name: str, entry: Entry, source: str, file: IO[bytes]) -> Tensor:
    file.seek(entry.offset)
    content, checksum = np.empty(entry.size, np.uint8), 0
    for start in range(0, entry.size, _CHUNK_BYTES):
        chunk = file.read(length := min(_CHUNK_BYTES, entry.size - start))
        FormatError.require(len(chunk) == length, f"{source} is truncated inside {name}")
        content[start : start + length] = np.frombuffer(chunk, np.uint8)
        checksum = google_crc32c.extend(checksum, chunk)
    FormatError.require(_masked(checksum) == entry.checksum, f"{source} is corrupt: {name} fails its checksum")
    return torch.from_numpy(content).view(_DTYPES[entry.dtype]).view(entry.shape)


def _masked(checksum: int) -> int:
    return ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for length in range(10):
        value |= (data[at + length] & 0x7F) << 7 * length
        if data[at + length] < 0x80:
            return value, at + length + 1
    raise ValueError("a number has no end")


def _handle(data: bytes, at: int) -> tuple[int, int, int]:
    offset, at = _varint(data, at)
    return offset, *_varint(data, at)


def _block(data: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """Keys and values. Each key is stored as the part in which it differs from the one before."""
    block, checksum = data[offset : offset + size + 1], data[offset + size + 1 : offset + size + 5]
    sound = len(checksum) == 4 and _masked(google_crc32c.value(block)) == int.from_bytes(checksum, "little")
    FormatError.require(sound, f"the block at byte {offset} fails its checksum")
    UnsupportedError.require(block[-1] == 0, "it is compressed, which TensorFlow's own writer never does")
    end, at, key = size - 4 - 4 * int.from_bytes(block[-5:-1], "little"), 0, b""
    while at < end:
        n_shared, n_new, at = _handle(block, at)
        n_value, at = _varint(block, at)
        key = key[:n_shared] + block[at : at + n_new]
        FormatError.require(len(key) <= 4096, "a tensor's name is too long")
        at += n_new + n_value
        yield key, block[at - n_value : at]


def _fields(message: bytes) -> list[tuple[int, Any]]:
    """The numbered fields of a protobuf message, read without TensorFlow's schema."""
    return [(field.field_number, field.data) for field in UnknownFieldSet(Empty.FromString(message))]


def _entry(message: bytes) -> Entry:
    fields = dict(_fields(message))
    shape = fields.get(2, b"")
    FormatError.require(isinstance(shape, bytes), "a shape is malformed")
    sizes = [dict(_fields(size)).get(1, 0) for _, size in _fields(shape) if isinstance(size, bytes)]
    FormatError.require(len(sizes) <= 8, "a shape has too many dimensions")
    dtype, shard, offset, size, checksum = (int(fields.get(number, 0)) for number in (1, 3, 4, 5, 6))
    return Entry(dtype, tuple(map(int, sizes)), shard, offset, size, checksum, sliced=7 in fields)
