"""From the name of a MODEL, or of a tokenizer, to the reader of its format."""

import os
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from permlm.engine.model import Model
from permlm.engine.provenance import Base
from permlm.errors import FormatError, HubError, SettingsError
from permlm.formats.adapters import Unmerged, read_adapted, require_base
from permlm.formats.bases import KEPT_BASE, RUN_FILE, base_folder, model_files, tokenizer_files
from permlm.formats.files import Folder
from permlm.formats.folder import MODEL_FILE, WEIGHTS_FILE, read_description, read_model
from permlm.formats.foreign_tokenizers import is_xlnet_json, read_xlnet_tokenizer
from permlm.formats.hub import Hub, read_from_hub
from permlm.formats.peft import PEFT_FILE, PeftAdapter, WithAdapter
from permlm.formats.tensorflow import is_tensorflow, read_tensorflow, read_tensorflow_tokenizer
from permlm.formats.tensors import checksum
from permlm.formats.transformers import (
    WEIGHT_FILES,
    read_transformers,
    read_transformers_tokenizer,
    read_transformers_weights,
)
from permlm.messages import arg, warn
from permlm.settings import MAX_RANK, check_number
from permlm.storage import fields_of, read_bytes, read_json
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.normalise import Rules
from permlm.text.spiece import SentencePieceTokenizer
from permlm.text.tokenizer import SETTINGS_FILE, Tokenizer
from permlm.text.vocabulary import read_tokenizer

T = TypeVar("T")
Place = Path | Hub

_READY = Path(__file__).parent.parent / "ready"  # the models that come with permlm
_LEAST_USED = 0.9  # the share of embedding rows that a tokenizer should fill; padding to a round number takes less
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_ENDINGS = (".zip", ".json", ".model", ".index", ".txt", ".safetensors", ".bin")


def load_model(name: str, revision: str | None = None) -> Model:
    def read(place: Place) -> Model:
        adapted = _read_adapters(place, name)
        return _read_whole(place, name) if adapted is None else adapted.merge()

    model, commit = _open(name, revision, read)
    model.source = (name, commit) if commit else (str(Path(_local(name, None) or name).absolute()), None)
    return model


def load_adapters(name: str, revision: str | None) -> tuple[Unmerged, dict[str, Any] | None] | None:
    """A model's adapters, if it has any; and its base's config.json, if that is a transformers model."""
    found = _open(name, revision, lambda place: _read_adapters(place, name))[0]
    if found is None or found.base is None:
        return None
    base = (str(found.base_folder), None) if found.base_folder else (found.base.name, found.base.revision)
    return found, _open(*base, lambda place: _files(place).settings("config.json"))[0]


def load_unmerged(name: str, revision: str | None, rank: int, out: Path, sha256: str | None) -> Unmerged:
    """Load a model to train adapters into `out`. Its own adapters are continued; otherwise it becomes the base.

    A run that resumes gives its base's `sha256`, and gets those weights even if the base has been trained further.
    """

    def read(place: Place) -> Unmerged:
        if adapted := _read_adapters(place, name):
            return adapted
        if sha256 and isinstance(place, Path):
            place = base_folder(out, place, sha256)
        model, folder = _read_whole(place, name), place if isinstance(place, Path) else None
        return Unmerged(model, None, model.weights(), base_pretraining=model.pretraining, base_folder=folder)

    found, commit = _open(name, revision, read)
    if found.base is None:
        lasting_name = name if commit else str(Path(os.path.expanduser(name)).resolve())
        return replace(found, base=Base(lasting_name, checksum(found.frozen), rank, commit))
    own = found.base.rank
    if own != rank:
        raise SettingsError(f"{name} has adapters of rank {own}: give {arg('lora', own)} to train them further")
    return found


def _open(name: str, revision: str | None, read: Callable[[Place], T]) -> tuple[T, str | None]:
    """What `read` gives, and the commit if it came from the hub."""
    if path := _local(name, revision):
        return read(path), None
    return read_from_hub(name, revision, lambda hub: (read(_fetched(hub)), hub.commit))


def _fetched(hub: Hub) -> Place:
    """One of our folders is fetched first, and then read from the cache like any local one."""
    path = hub.need(MODEL_FILE, "config.json", PEFT_FILE)
    if path.name != MODEL_FILE:
        return hub
    model_files(hub)
    with fields_of(path):
        base = read_description(path.parent).get("base")
        has_local_base = base and not _HUB_NAME.fullmatch(base["name"])
    if has_local_base and hub.find(f"{KEPT_BASE}/{MODEL_FILE}"):
        model_files(hub, f"{KEPT_BASE}/")
    return path.parent


def _read_whole(place: Place, name: str) -> Model:
    """A model that needs no base."""
    model = _read_peft(place) or (read_transformers(place) if isinstance(place, Hub) else _read_local(place))
    n_tokens, n_rows = model.tokenizer.vocab_size, model.network.config.vocab_size
    if n_tokens < _LEAST_USED * n_rows and not isinstance(model.tokenizer, NoTokenizer):
        warn(
            f"the tokenizer of {name} has {n_tokens:,} tokens, but its model has {n_rows:,}. "
            "If the tokenizer belongs to another model, every result will be wrong"
        )
    return model


def _files(place: Place) -> Folder:
    return Folder(place) if isinstance(place, Path) else place


def _is_peft(files: Folder) -> bool:
    return not files.first("config.json", MODEL_FILE) and files.find(PEFT_FILE) is not None


def _read_peft(place: Place) -> Model | None:
    if not _is_peft(files := _files(place)):
        return None
    adapter = PeftAdapter(files)
    try:
        return _open(*adapter.base, lambda base: read_transformers(WithAdapter(adapter, _files(base))))[0]
    except (FormatError, HubError) as error:
        raise error.at(f"{files} is a PEFT adapter over {adapter.base[0]}") from error


def _read_base(place: Place, name: str, adapter: Path) -> Model:
    """Only what the adapters need, so that they open even if the base on its own is refused."""
    files = _files(place)
    if _is_peft(files) or (isinstance(place, Path) and (files.find(MODEL_FILE) or not files.first(*WEIGHT_FILES))):
        return _read_whole(place, name)
    model = read_transformers_weights(files)
    if (adapter / SETTINGS_FILE).is_file():
        return model
    return replace(model, tokenizer=read_transformers_tokenizer(files))


def _read_local(path: Path) -> Model:
    if (path / MODEL_FILE).is_file():
        description = read_description(path)
        FormatError.require(not description.get("base"), f"{path} is named as a base, but it holds adapters too")
        return read_model(path, description)
    FormatError.require(not (path / RUN_FILE).is_file(), f"{path} is a run that has not saved a model yet")
    has_weights = path.is_dir() and Folder(path).first(*WEIGHT_FILES)
    if not has_weights and is_tensorflow(path):
        return read_tensorflow(path)
    if (path / "config.json").is_file():
        return read_transformers(Folder(path))
    raise FormatError(
        f"{path} is not a model: expected a folder with {MODEL_FILE} and {WEIGHTS_FILE}, a transformers folder with "
        "config.json, or a TensorFlow checkpoint in a folder or a zip"
    )


def _read_adapters(folder: Place, name: str) -> Unmerged | None:
    """The adapters and their base. None if the model has no adapters."""
    if isinstance(folder, Hub) or not (folder / MODEL_FILE).is_file():
        return None
    if not (description := read_description(folder)).get("base"):
        return None
    with fields_of(folder / MODEL_FILE):
        base = Base(**description["base"])
        check_number("lora", base.rank, 1, MAX_RANK)
        named = Path(base.name)
        path = base_folder(folder, named, base.sha256)
    if path.exists():
        require_base(folder, base, loaded := _read_base(path, str(path), folder))
        return replace(read_adapted(folder, description, base, loaded), base_folder=path)
    FormatError.require(
        _HUB_NAME.fullmatch(base.name),
        f"{name} is an adapter over {path}, which does not exist. "
        f'Put it back, or name its new place under "base" in {folder / MODEL_FILE}',
    )

    def read(hub: Hub) -> Unmerged:
        # The checksum decides whether these are the right files, so the hub need not be asked for others.
        loaded = _read_base(hub if hub.has_cached("config.json") else _fetched(hub), base.name, folder)
        hub.check_once(base.sha256, lambda: require_base(folder, base, loaded))
        return read_adapted(folder, description, replace(base, revision=hub.commit), loaded)

    try:
        return read_from_hub(base.name, base.revision, read, any_revision=True)
    except HubError as error:
        raise HubError(
            f"{name} is an adapter over {base.name}, which is downloaded at first use; but {error}. "
            f"Fetch config.json, tokenizer.json, tokenizer_config.json and model.safetensors from "
            f"https://huggingface.co/{base.name}/tree/{base.revision or 'main'}, "
            f"and put them in the folder {named.absolute()}"
        ) from error


def load_tokenizer(name: str) -> Tokenizer:
    def read(hub: Hub) -> Tokenizer:
        if (path := hub.need(MODEL_FILE, "config.json")).name != MODEL_FILE:
            return read_transformers_tokenizer(hub)
        return read_tokenizer(path.parent) if tokenizer_files(hub) else load_model(name).tokenizer

    path = _local(name, None)
    if path is None:
        return read_from_hub(name, None, read)
    if (path / SETTINGS_FILE).is_file():
        return read_tokenizer(path)
    if (path / MODEL_FILE).is_file():  # adapters that use their base's
        return load_model(name).tokenizer
    if (path / "config.json").is_file():
        return read_transformers_tokenizer(Folder(path))
    if is_tensorflow(path):
        return read_tensorflow_tokenizer(path)
    return _read_tokenizer_file(Folder(path).need("spiece.model", "tokenizer.json") if path.is_dir() else path)


def _read_tokenizer_file(path: Path) -> Tokenizer:
    """How text is normalised is not in spiece.model, so the files beside it decide."""
    beside = Folder(path.parent)
    if (ours := beside.find(SETTINGS_FILE)) and read_json(ours).get("file") == path.name:
        return read_tokenizer(path.parent)
    settings_path, config = beside.find("tokenizer_config.json"), beside.first("xlnet_config.json", "config.json")
    settings = read_json(settings_path) if settings_path else {}
    if path.suffix == ".json":
        return read_xlnet_tokenizer(path, settings) if is_xlnet_json(path) else JsonTokenizer(read_bytes(path), path)
    if "permlm_rules" in settings or (config and b'"d_inner"' in read_bytes(config)):
        return read_xlnet_tokenizer(path, settings)
    return SentencePieceTokenizer(read_bytes(path), Rules(), path)


def _local(name: str, revision: str | None) -> Path | None:
    """None for a Hugging Face name. What can only be a mistyped path is not sent to the hub."""
    path, misplaced = Path(os.path.expanduser(name)), f"{arg('revision')} is for Hugging Face names"
    if name and os.path.exists(path):
        SettingsError.require(revision is None, f"{misplaced}, and {name} is a local path")
        return path
    if name.isalpha() and (_READY / name / MODEL_FILE).is_file():
        SettingsError.require(revision is None, f"{misplaced}, and {name} comes with permlm")
        return _READY / name
    if name and os.path.isfile(index := f"{path}.index"):  # TensorFlow names a checkpoint by its files' prefix
        return _local(index, revision)
    could_be_remote = _HUB_NAME.fullmatch(name) and not name.endswith(_FILE_ENDINGS)
    FormatError.require(could_be_remote, f"{name or repr(name)} does not exist")
    return None
