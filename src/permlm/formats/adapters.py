"""A model as adapters over a base that is stored elsewhere."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Base, Pretraining
from permlm.engine.weights import check_tensor, fill_weights, rebuilt
from permlm.errors import FormatError
from permlm.formats.folder import ADAPTER_FILE, MODEL_FILE, described, read_dense
from permlm.formats.tensors import checksum, read_tensors
from permlm.model.adapters import adapter_shapes, merged
from permlm.storage import fields_of
from permlm.text.tokenizer import SETTINGS_FILE
from permlm.text.vocabulary import read_tokenizer


@dataclass(frozen=True)
class Unmerged:
    """A base model and its adapters, kept apart so that the adapters can be trained."""

    model: Model  # the base's weights and any other trained ones, but no adapters
    base: Base | None = None  # None for a model in memory, which no saved adapter could refer to
    frozen: Mapping[str, Tensor] = field(default_factory=dict)  # the base's weights
    adapters: Mapping[str, Tensor] = field(default_factory=dict)
    base_pretraining: Pretraining | None = None
    base_folder: Path | None = None  # from which the base's weights were read

    def merge(self) -> Model:
        model = self.model
        return replace(
            rebuilt(model, model.network.config, merged(model.weights() | dict(self.adapters))), card=model.card
        )


def require_base(folder: Path, base: Base, loaded: Model) -> None:
    FormatError.require(
        checksum(loaded.weights()) == base.sha256,
        f"{folder} holds adapters for other weights than {base.name} has now: their checksum differs. "
        f'Put the earlier weights back, or name their folder or revision under "base" in {folder / MODEL_FILE}',
    )


def read_adapted(folder: Path, description: dict[str, Any], base: Base, loaded: Model) -> Unmerged:
    frozen, path = loaded.weights(), folder / ADAPTER_FILE
    tokenizer = read_tokenizer(folder) if (folder / SETTINGS_FILE).is_file() else loaded.tokenizer
    with fields_of(folder / MODEL_FILE):
        model = described(description, tokenizer)
    read_dense(model, folder)
    trained, shapes = read_tensors(path), adapter_shapes(model.network, base.rank)
    extra = sorted(trained.keys() - model.weights().keys() - shapes.keys())
    FormatError.require(not extra, f"{path} has tensors that {MODEL_FILE} has no place for, such as {extra[:1]}")
    adapters = {}
    for name, shape in shapes.items():
        FormatError.require(name in trained, f"{path} lacks the tensor {name}")
        adapters[name] = check_tensor(trained[name], shape, name, path).float()
    return Unmerged(fill_weights(model, frozen | trained, path), base, frozen, adapters, loaded.pretraining)
