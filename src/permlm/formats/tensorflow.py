"""The authors' releases: a TensorFlow checkpoint with xlnet_config.json and spiece.model, in a folder or a zip."""

import json
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.engine.weights import check_tensor, fill_weights, skeleton
from permlm.errors import FormatError, UnsupportedError
from permlm.formats.families.xlnet import XLNet, refuse_other_mathematics
from permlm.formats.tf_bundle import Entry, lazy_tensor, read_index
from permlm.formats.weight_file import WeightFile
from permlm.messages import note
from permlm.model.config import NetworkConfig
from permlm.storage import fields_of
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.normalise import XLNET_RULES
from permlm.text.spiece import SentencePieceTokenizer
from permlm.text.tokenizer import Tokenizer

_BODY = "model/transformer/"
_SMALL_FILE_BYTES = 2**26
_MOST_COMPRESSION = 100  # weights shrink by about a tenth
_NAMES = {
    r"embeddings\.tokens\.weight": _BODY + "word_embedding/lookup_table",
    r"embeddings\.query_start": _BODY + "mask_emb/mask_emb",
    r"head\.bias": "model/lm_loss/bias",
    r".*biases\.content": _BODY + "r_w_bias",
    r".*biases\.position": _BODY + "r_r_bias",
    r".*biases\.segment": _BODY + "r_s_bias",
    r".*segment_keys": _BODY + "seg_embed",
    r"layers\.(\d+)\.attention\.distance\.weight": _BODY + r"layer_\1/rel_attn/r/kernel",
    r"layers\.(\d+)\.attention\.([qkvo])\w+\.weight": _BODY + r"layer_\1/rel_attn/\2/kernel",
    r"layers\.(\d+)\.attention_norm\.weight": _BODY + r"layer_\1/rel_attn/LayerNorm/gamma",
    r"layers\.(\d+)\.attention_norm\.bias": _BODY + r"layer_\1/rel_attn/LayerNorm/beta",
    r"layers\.(\d+)\.output_norm\.weight": _BODY + r"layer_\1/ff/LayerNorm/gamma",
    r"layers\.(\d+)\.output_norm\.bias": _BODY + r"layer_\1/ff/LayerNorm/beta",
    r"layers\.(\d+)\.expand\.weight": _BODY + r"layer_\1/ff/layer_1/kernel",
    r"layers\.(\d+)\.expand\.bias": _BODY + r"layer_\1/ff/layer_1/bias",
    r"layers\.(\d+)\.contract\.weight": _BODY + r"layer_\1/ff/layer_2/kernel",
    r"layers\.(\d+)\.contract\.bias": _BODY + r"layer_\1/ff/layer_2/bias",
}


def variable_of(name: str) -> str:
    """The authors' name for one of our weights."""
    name = name.removeprefix("network.")
    return next(match.expand(theirs) for ours, theirs in _NAMES.items() if (match := re.fullmatch(ours, name)))


def converted(name: str, tensor: Tensor, shape: tuple[int, ...], config: NetworkConfig, source: str) -> Tensor:
    """The authors' variable, laid out as our weight `name` of the given shape."""
    variable = variable_of(name)
    if "/ff/" in variable and variable.endswith("kernel"):
        return check_tensor(tensor, shape[::-1], variable, source).T.contiguous()
    if name.endswith("segment_keys") or (".biases." in name and not config.tied_biases):
        return check_tensor(tensor, (config.n_layers, *shape), variable, source)[int(name.split(".")[2])].clone()
    family = XLNet()  # transformers kept the authors' layout for the rest
    return family.to_ours(name, check_tensor(tensor, family.their_shape(name, shape, config), variable, source))


@dataclass
class _Release:
    """The files of a folder or a zip. Nothing is ever unpacked under the name that a zip gives it."""

    path: Path
    archive: zipfile.ZipFile | None

    def names(self) -> list[str]:
        if self.archive:
            found = self.archive.namelist()
        else:
            found = [file.relative_to(self.path).as_posix() for glob in ("*", "*/*") for file in self.path.glob(glob)]
        return sorted(name for name in found if not PurePosixPath(name).name.startswith("._"))  # macOS's sidecars

    def describe(self, name: str) -> str:
        return f"{name} in {self.path}" if self.archive else str(self.path / name)

    def size(self, name: str) -> int:
        FormatError.require(name in self.names(), f"{self.describe(name)} is missing")
        if not self.archive:
            return (self.path / name).stat().st_size
        member = self.archive.getinfo(name)
        most = 2**20 + _MOST_COMPRESSION * min(member.compress_size, self.path.stat().st_size)
        FormatError.require(
            member.file_size <= most, f"{self.describe(name)} claims {member.file_size:,} bytes, which cannot be"
        )
        return member.file_size

    def open(self, name: str) -> IO[bytes]:
        return self.archive.open(name) if self.archive else (self.path / name).open("rb")

    def read(self, name: str) -> bytes:
        FormatError.require(
            self.size(name) <= _SMALL_FILE_BYTES, f"{self.describe(name)} is too large to be what its name says"
        )
        with self.open(name) as file:
            return file.read(_SMALL_FILE_BYTES)

    def weight_file(self, name: str) -> tuple[WeightFile, int]:
        """With its size. Tensors are read in any order, so those of a zip come from a temporary copy with no name."""
        size = self.size(name)
        if not self.archive:
            return WeightFile(self.path / name), size
        file = WeightFile(self.path, lambda _: tempfile.TemporaryFile(), stays_open=True)  # noqa: SIM115
        has_room = shutil.disk_usage(folder := tempfile.gettempdir()).free > size
        UnsupportedError.require(has_room, f"{folder} has no room to unpack {self.describe(name)}; unzip it elsewhere")
        with file.opened() as copy, self.open(name) as packed:
            shutil.copyfileobj(packed, copy)
        return file, size

    def beside(self, index: str, *wanted: str) -> str | None:
        """In the index's folder, or in the one above."""
        folder, names = PurePosixPath(index).parent, self.names()
        return next(
            (path for up in (folder, folder.parent) for name in wanted if (path := str(up / name)) in names), None
        )

    def index(self) -> str:
        """The checkpoint's index file, whatever its name; of a run's many, the one with the highest step."""
        found = [name for name in self.names() if name.endswith(".index")]
        FormatError.require(found, f"{self.path} has no TensorFlow checkpoint: no file in it ends in .index")
        found = [name for name in found if "/" not in name] or found
        stems = {re.sub(r"-\d+\.index$", "", name) for name in found}
        FormatError.require(
            len(stems) == 1, f"{self.path} has several checkpoints ({', '.join(found[:4])}); name one .index file"
        )
        return max(found, key=lambda name: (len(name), name))

    def tokenizer(self, index: str) -> Tokenizer:
        name = self.beside(index, "spiece.model")
        if name is None:
            return NoTokenizer(self.path)
        return SentencePieceTokenizer(self.read(name), XLNET_RULES, self.describe(name))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[_Release, str]]:
    try:
        with ExitStack() as stack:
            if path.suffix == ".index":
                yield _Release(path.parent, None), path.name
            else:
                release = _Release(path, None if path.is_dir() else stack.enter_context(zipfile.ZipFile(path)))
                yield release, release.index()
    except (
        zipfile.BadZipFile,
        zlib.error,
        lzma.LZMAError,
        EOFError,
        OSError,
        ValueError,
        RuntimeError,
        OverflowError,
    ) as error:
        raise FormatError(f"{path} is truncated or corrupt: {error}") from error


def is_tensorflow(path: Path) -> bool:
    if path.is_dir():
        return any(path.glob("*.index")) or any(path.glob("*/*.index"))
    return path.suffix in (".zip", ".index") or zipfile.is_zipfile(path)


def read_tensorflow_tokenizer(path: Path) -> Tokenizer:
    with _opened(path) as (release, index):
        return release.tokenizer(index)


def read_tensorflow(path: Path) -> Model:
    with _opened(path) as (release, index):
        source = release.describe(index)
        entries, n_shards = read_index(release.read(index), source)
        settings = release.beside(index, "xlnet_config.json", "config.json")
        if settings is None:
            raise FormatError(f"{path} lacks xlnet_config.json, which names the activation; copy it from the release")
        sizes = _sizes(entries, source)
        with fields_of(Path(release.describe(settings))):
            config = _config(json.loads(release.read(settings)), sizes)
        model = skeleton(config, release.tokenizer(index), Pretraining(mem_len=384), None)

        # Only the variables that the network needs are read, so optimiser slots and task heads are passed over.
        shapes = {name: tuple(weight.shape) for name, weight in model.weights().items()}
        files: dict[str, tuple[WeightFile, int]] = {}
        weights: dict[str, Tensor] = {}
        for name, shape in shapes.items():
            entry = entries[variable := _entry_name(variable_of(name), entries, source)]
            data = f"{index.removesuffix('.index')}.data-{entry.shard:05d}-of-{n_shards:05d}"
            files[data] = files.get(data) or release.weight_file(data)
            tensor = lazy_tensor(*files[data], variable, entry, release.describe(data))
            weights[name] = converted(name, tensor, shape, config, source)
    return fill_weights(model, weights, source)


def _entry_name(variable: str, entries: dict[str, Entry], source: str) -> str:
    FormatError.require(variable in entries, f"{source} lacks the tensor {variable}")
    return variable


def _sizes(entries: dict[str, Entry], source: str) -> dict[str, Any]:
    def shape(variable: str, n_dimensions: int) -> tuple[int, ...]:
        found = entries[_entry_name(_BODY + variable, entries, source)].shape
        FormatError.require(len(found) == n_dimensions, f"{source}: {variable} has the wrong shape {list(found)}")
        return found

    vocab_size, width = shape("word_embedding/lookup_table", 2)
    n_layers, _, n_heads, head_width = shape("seg_embed", 4)
    return {
        "vocab_size": vocab_size,
        "width": width,
        "n_layers": n_layers,
        "n_heads": n_heads,
        "head_width": head_width,
        "ff_width": shape("layer_0/ff/layer_1/kernel", 2)[1],
        "tied_biases": len(entries[_entry_name(_BODY + "r_w_bias", entries, source)].shape) == 2,
        "lm_head": "model/lm_loss/bias" in entries or _BODY + "mask_emb/mask_emb" in entries,
    }


def _config(settings: dict[str, Any], sizes: dict[str, Any]) -> NetworkConfig:
    refuse_other_mathematics(settings)
    activation = {"gelu": "gelu_tanh", "relu": "relu"}.get(settings["ff_activation"])
    UnsupportedError.require(
        activation, f"ff_activation {settings['ff_activation']!r} is not supported, only gelu and relu"
    )
    stated = {"n_layer": "n_layers", "d_model": "width", "n_head": "n_heads", "d_head": "head_width"}
    for theirs, ours in (stated | {"d_inner": "ff_width", "n_token": "vocab_size"}).items():
        if settings.get(theirs, sizes[ours]) != sizes[ours]:
            note(f"The configuration has {theirs} {settings[theirs]}, but the tensors have {sizes[ours]}, which counts")
    clamp_len = settings.get("clamp_len", -1)
    return NetworkConfig(**sizes, activation=activation, clamp_len=clamp_len if clamp_len > 0 else None, dropout=0.1)  # type: ignore[arg-type]
