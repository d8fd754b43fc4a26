"""From the name of a MODEL, or of a tokenizer, to the reader of its format."""

import os
import re
from pathlib import Path
from typing import Any

from permlm.console import say
from permlm.errors import FormatError, HubError, SettingsError
from permlm.formats.adapters import Unmerged, read_adapted
from permlm.formats.files import Folder, Hub
from permlm.formats.folder import MODEL_FILE, WEIGHTS_FILE, read_description, read_model
from permlm.formats.foreign_tokenizers import is_xlnet_json, read_xlnet_tokenizer
from permlm.formats.tensorflow import is_tensorflow, read_tensorflow, read_tensorflow_tokenizer
from permlm.formats.tensors import checksum
from permlm.formats.transformers import WEIGHT_FILES, read_transformers, read_transformers_tokenizer
from permlm.runtime.model import Base, Model
from permlm.settings import MAX_RANK, check_number
from permlm.storage import fields_of, read_bytes, read_json
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.normalise import Rules
from permlm.text.spiece import SentencePieceTokenizer
from permlm.text.tokenizer import SETTINGS_FILE, Tokenizer
from permlm.text.vocabulary import read_tokenizer

_READY = Path(__file__).parent.parent / "ready"  # the models that come with permlm
_LEAST_USED = 0.9  # of an embedding's rows. Models pad theirs to a round number, but by less
_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_FILE_ENDINGS = (".zip", ".json", ".model", ".index", ".txt", ".safetensors", ".bin")


def load_model(name: str, revision: str | None = None) -> Model:
    model = _read_model(name, revision)
    n_tokens, n_rows = model.tokenizer.vocab_size, model.network.config.vocab_size
    if n_tokens < _LEAST_USED * n_rows and not isinstance(model.tokenizer, NoTokenizer):
        say(
            f"Warning: the tokenizer of {name} has {n_tokens:,} tokens, but its model has {n_rows:,}. "
            "If the tokenizer belongs to another model, every result will be wrong"
        )
    return model


def _read_model(name: str, revision: str | None) -> Model:
    path = _local(name, revision)
    if path is None:
        return read_transformers(Hub(name, revision))
    if (path / MODEL_FILE).is_file():
        description = read_description(path)
        return _with_base(path, description).merge() if description.get("base") else read_model(path, description)
    FormatError.require(not (path / "run.json").is_file(), f"{path} is a run that has not saved a model yet")
    has_weights = path.is_dir() and Folder(path).first(*WEIGHT_FILES)
    if not has_weights and is_tensorflow(path):
        return read_tensorflow(path)
    if (path / "config.json").is_file():
        return read_transformers(Folder(path))
    raise FormatError(
        f"{path} is not a model: expected a folder with {MODEL_FILE} and {WEIGHTS_FILE}, a transformers folder with "
        "config.json, or a TensorFlow checkpoint in a folder or a zip"
    )


def load_unmerged(name: str, revision: str | None, rank: int) -> Unmerged:
    """For training adapters of this rank: more of those that the model has, or new ones over all of it."""
    path = _local(name, revision)
    if path and (path / MODEL_FILE).is_file() and (description := read_description(path)).get("base"):
        found = _with_base(path, description)
        own = found.base and found.base.rank
        SettingsError.require(
            own == rank, f"{name} has adapters of rank {own}: give --lora {own} to train them further"
        )
        return found
    model = load_model(name, revision)
    base = Base(name if path is None else str(path.resolve()), checksum(model.weights()), rank, revision)
    return Unmerged(model, base, model.weights(), base_pretraining=model.pretraining)


def _with_base(folder: Path, description: dict[str, Any]) -> Unmerged:
    with fields_of(folder / MODEL_FILE):
        base = Base(**description["base"])
        check_number("lora", base.rank, 1, MAX_RANK)
        path = Path(base.name)
    if not path.is_absolute() and not path.is_dir():
        try:
            return read_adapted(folder, description, base, read_transformers(Hub(base.name, base.revision)))
        except HubError as error:
            raise HubError(
                f"{folder.name} is an adapter over {base.name}, which is downloaded at first use; but {error}. "
                f"Fetch config.json, tokenizer.json, tokenizer_config.json and model.safetensors from "
                f"https://huggingface.co/{base.name}, and put them in the folder {path.absolute()}"
            ) from error
    # A base that has moved is looked for beside the adapter.
    path = next((place for place in (path, folder.parent / path.name) if place.exists()), path)
    FormatError.require(
        path.exists(),
        f"{folder} is an adapter over {path}, which does not exist. "
        f'Put it back, or name its new place under "base" in {folder / MODEL_FILE}',
    )
    is_adapted = (path / MODEL_FILE).is_file() and read_description(path).get("base")
    FormatError.require(not is_adapted, f"{folder} names {path} as its base, but that holds adapters too")
    return read_adapted(folder, description, base, load_model(str(path)))


def load_tokenizer(name: str) -> Tokenizer:
    path = _local(name, None)
    if path is None:
        return read_transformers_tokenizer(Hub(name, None))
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
    path = Path(os.path.expanduser(name))
    if name and os.path.exists(path):
        SettingsError.require(revision is None, f"--revision is for Hugging Face names, and {name} is a local path")
        return path
    if name.isalpha() and (_READY / name / MODEL_FILE).is_file():
        SettingsError.require(revision is None, f"--revision is for Hugging Face names, and {name} comes with permlm")
        return _READY / name
    if name and os.path.isfile(index := f"{path}.index"):  # TensorFlow names a checkpoint by its files' prefix
        return _local(index, revision)
    could_be_remote = _HUB_NAME.fullmatch(name) and not name.endswith(_FILE_ENDINGS)
    FormatError.require(could_be_remote, f"{name or repr(name)} does not exist")
    return None
