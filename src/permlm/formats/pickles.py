"""The files of `torch.save`, such as pytorch_model.bin, read one tensor at a time.

Such a file has a pickle that describes the tensors, and then the bytes of each storage under a key. PyTorch's safe
unpickler reads the first. This module finds where the bytes lie.
"""

import pickle
import pickletools
import struct
import warnings
import zipfile
from functools import partial
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, UntypedStorage

from permlm.errors import FormatError, PermlmError, UnsupportedError
from permlm.formats.weight_file import WeightFile

_SAFE_UNPICKLER = "2.10"
_Opcodes = list[tuple[Any, Any, Any]]  # of a pickle that is listed, not run: each with its argument and its place


def pickled_tensors(path: Path) -> dict[str, Tensor]:
    UnsupportedError.require(
        torch.__version__ >= _SAFE_UNPICKLER,
        f"{path} is a pickle, which can run code under torch {torch.__version__} (CVE-2026-24747); "
        f"install torch {_SAFE_UNPICKLER} or later, or use a model.safetensors",
    )
    file = WeightFile(path)
    with file.opened() as stream:
        try:
            content, storages = _unpickled(stream)
            FormatError.require(isinstance(content, dict), f"{path} does not hold named tensors")
            starts = _starts(stream, storages, path)
        except pickle.UnpicklingError as error:
            cause = "is corrupt, or holds objects that would run code; permlm reads only tensors"
            raise FormatError(f"{path} {cause}") from error
        except PermlmError:
            raise
        except Exception as error:  # a damaged pickle can raise nearly anything
            raise FormatError(f"{path} is truncated or corrupt: {error}") from error
    tensors: dict[str, Tensor] = {}
    for name, empty in content.items():
        if isinstance(name, str) and isinstance(empty, Tensor) and empty.layout == torch.strided:
            FormatError.require(empty.untyped_storage() in starts, f"{path} has no numbers for {name}")
            like = torch.empty_strided(empty.shape, empty.stride(), dtype=empty.dtype, device="meta")
            start = starts[empty.untyped_storage()] + int(empty.storage_offset()) * empty.itemsize
            tensors[name] = file.lazy(name, like, partial(_read, like, start))
    return tensors


def _unpickled(stream: IO[bytes]) -> tuple[Any, list[UntypedStorage]]:
    """The content, and its storages in the order of their first mention. Left unfilled, they take no memory."""
    storages = []

    def noted(storage: Any, device: str) -> Any:
        storages.append(storage)
        return storage

    with warnings.catch_warnings(action="ignore"), torch.serialization.skip_data():
        return torch.load(stream, map_location=noted, weights_only=True), storages


def _starts(stream: IO[bytes], storages: list[UntypedStorage], path: Path) -> dict[UntypedStorage, int]:
    stream.seek(0)
    if stream.read(2) == b"PK":
        return _starts_in_zip(stream, storages, path)
    # Before PyTorch 1.6: five pickles, of which the last lists the keys, and then each storage after its length.
    stream.seek(0)
    *_, described, listed = (list(pickletools.genops(stream)) for _ in range(5))
    keys = [argument for _, argument, _ in listed if isinstance(argument, str)]
    by_key, starts, end = _by_key(storages, described, set(keys)), {}, stream.tell()
    for storage in (by_key[key] for key in keys):
        starts[storage], end = end + 8, end + 8 + storage.nbytes()
    FormatError.require(end == stream.seek(0, 2), f"{path} is truncated or corrupt: it should have {end:,} bytes")
    return starts


def _starts_in_zip(stream: IO[bytes], storages: list[UntypedStorage], path: Path) -> dict[UntypedStorage, int]:
    with zipfile.ZipFile(stream) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        described = list(pickletools.genops(archive.read(members["data.pkl"])))
        is_little_endian = "byteorder" not in members or archive.read(members["byteorder"]) == b"little"
    data = {name.removeprefix("data/"): member for name, member in members.items() if name.startswith("data/")}
    is_plain = is_little_endian and all(member.compress_type == zipfile.ZIP_STORED for member in data.values())
    UnsupportedError.require(is_plain, f"{path} is compressed or big-endian; save it again, as safetensors")
    starts = {}
    for key, storage in _by_key(storages, described, set(data)).items():
        FormatError.require(data[key].file_size == storage.nbytes(), f"{path} is corrupt: data/{key} has another size")
        stream.seek(data[key].header_offset + 26)  # to the lengths of the two fields that end a zip member's header
        starts[storage] = sum(struct.unpack("<HH", stream.read(4))) + stream.tell()
    return starts


def _by_key(storages: list[UntypedStorage], described: _Opcodes, keys: set[str]) -> dict[str, UntypedStorage]:
    """A pickle spells out a storage's key just before it first asks for that storage."""
    asked, key = dict[str, None](), ""
    for opcode, argument, _ in described:
        if isinstance(argument, str) and argument in keys:
            key = argument
        elif opcode.name == "BINPERSID":
            asked[key] = None
    return dict(zip(asked, storages, strict=True))


def _read(like: Tensor, start: int, stream: Any) -> Tensor:
    content = torch.empty(like.untyped_storage().nbytes(), dtype=torch.uint8)
    stream.seek(start)
    if stream.readinto(content.numpy()) < len(content):
        raise OSError("it ends inside a tensor")
    return content.view(like.dtype).as_strided(like.shape, like.stride())
