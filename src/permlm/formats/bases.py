"""Keeping a copy of an adapter's base if that base is a run, since a run replaces its model when it trains further.

ADAPTER/base-model/     the run's model as the adapters were trained over it
RUN/earlier-CHECKSUM/   the model that an earlier release left in a run. That release's adapters have no base-model/

The weights are hard links where the file system allows, so they take no room until the run replaces its own.
"""

import shutil
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from torch import Tensor

from permlm.errors import FormatError
from permlm.formats.adapters import Unmerged
from permlm.formats.files import Folder
from permlm.formats.folder import ADAPTER_FILE, DENSE_FILE, MODEL_FILE, WEIGHTS_FILE, read_description
from permlm.formats.tensors import checksum, lazy_tensors, write_tensors
from permlm.storage import remove, staged
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.spiece import SentencePieceTokenizer
from permlm.text.tokenizer import SETTINGS_FILE

RUN_FILE = "run.json"
KEPT_BASE = "base-model"
_EARLIER = "earlier-"


def base_folder(adapter: Path, named: Path, sha256: str) -> Path:
    """Where the weights are that the base `named` had when the adapters were trained. It may not exist."""
    stored = PureWindowsPath(named)  # which reads the paths of any system
    if stored.root and not named.exists() and (adapter.parent / stored.name).exists():
        named = adapter.parent / stored.name  # the two were moved together
    kept = (adapter / KEPT_BASE, _earlier(named, sha256))
    return next((folder for folder in kept if (folder / MODEL_FILE).is_file()), named)


def keep_base(start: Unmerged, adapter: Path) -> None:
    """Give new adapters a copy of their base, unless it is a model that permlm never changes."""
    remove(adapter / KEPT_BASE)  # left by an attempt that stopped before it saved
    source = start.base_folder
    if source and ((source / RUN_FILE).is_file() or source.name == KEPT_BASE or _is_earlier(source)):
        _copy_model(source, dict(start.frozen), adapter / KEPT_BASE)


def keep_earlier_model(run: Path) -> None:
    """Copy a run's model to earlier-CHECKSUM/. One that is absent, damaged or an adapter cannot be a base: skip it."""
    with suppress(FormatError):
        weights = lazy_tensors(run / WEIGHTS_FILE)
        if not (kept := _earlier(run, checksum(weights))).exists():
            _copy_model(run, weights, kept)


def _earlier(run: Path, sha256: str) -> Path:
    return run / f"{_EARLIER}{sha256[:12]}"


def _is_earlier(folder: Path) -> bool:
    return folder.name.startswith(_EARLIER) and (folder.parent / RUN_FILE).is_file()


def _copy_model(source: Path, weights: dict[str, Tensor], folder: Path) -> None:
    with staged(folder) as draft:
        draft.mkdir()
        for path in model_files(Folder(source)):
            if path.name != WEIGHTS_FILE:
                shutil.copyfile(path, draft / path.name)
        with suppress(OSError):
            (draft / WEIGHTS_FILE).hardlink_to((source / WEIGHTS_FILE).resolve())
        # A run that is still going may have saved again since its weights were read.
        if not (draft / WEIGHTS_FILE).exists() or checksum(lazy_tensors(draft / WEIGHTS_FILE)) != checksum(weights):
            write_tensors(draft / WEIGHTS_FILE, weights, checked=True)


def model_files(files: Folder, prefix: str = "") -> list[Path]:
    """All the files of a permlm model. If it is on the hub, this downloads them."""
    description = files.need(prefix + MODEL_FILE)
    own = read_description(description.parent)
    weights = [ADAPTER_FILE if own.get("base") else WEIGHTS_FILE]
    weights += [DENSE_FILE] if (own.get("embedding") or {}).get("dense") else []
    return [description, *tokenizer_files(files, prefix), *(files.need(prefix + name) for name in weights)]


def tokenizer_files(files: Folder, prefix: str = "") -> list[Path]:
    """The list is empty for adapters that use their base's tokenizer."""
    settings = files.settings(prefix + SETTINGS_FILE)
    if settings is None:
        return []
    own = [kind.file_name for kind in (SentencePieceTokenizer, JsonTokenizer) if kind.file_name == settings.get("file")]
    return [files.need(prefix + name) for name in (SETTINGS_FILE, *own)]
