"""Our model folder.

permlm.json             version, network, pretraining, task head, and the run's settings and results
model.safetensors       float32 weights, with their checksum in its metadata; or
adapter.safetensors     only those that were trained over a base, which permlm.json names
dense.safetensors       the layers after the pooling, if a sentence-transformers model has any
permlm_tokenizer.json   with spiece.model or tokenizer.json
README.md               a model card
"""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Embedding, Pretraining
from permlm.engine.weights import fill_weights, skeleton
from permlm.errors import FormatError, UnsupportedError
from permlm.formats.families import FAMILIES
from permlm.formats.tensors import lazy_tensors, read_tensors, write_tensors
from permlm.model.adapters import is_adapter, merged
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig
from permlm.storage import fields_of, read_versioned, staged, write_json
from permlm.text.tokenizer import Tokenizer
from permlm.text.vocabulary import read_tokenizer

MODEL_FILE = "permlm.json"
WEIGHTS_FILE = "model.safetensors"
ADAPTER_FILE = "adapter.safetensors"
DENSE_FILE = "dense.safetensors"
# Version 3 adds the checksum and "embedding". Version 4 adds its prompts and dense layers, transformers' two
# configs, and the rotary scaling.
FORMAT_VERSION = 4


def describe(model: Model) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "network": asdict(model.network.config),
        "pretraining": asdict(model.pretraining),
        "head": None if model.head is None else asdict(model.head.config),
        "base": None if model.base is None else asdict(model.base),
        "embedding": None if model.embedding is None else model.embedding.described(),
        "generation_config": model.generation_config,
        "tokenizer_config": model.tokenizer_config,
        "card": model.card,
    }


def described(description: dict[str, Any], tokenizer: Tokenizer) -> Model:
    """The skeleton of the model that `describe` was given."""
    if description["format_version"] == 1:
        description = _from_version_1(description)
    family = description["network"]["family"]
    UnsupportedError.require(family in FAMILIES, f"unknown family {family!r}")
    head = None if description["head"] is None else HeadConfig(**description["head"])
    model = skeleton(
        NetworkConfig(**description["network"]), tokenizer, Pretraining(**description["pretraining"]), head
    )
    model.card = description["card"]
    model.embedding = Embedding(**settings) if (settings := description.get("embedding")) else None
    model.generation_config = dict(description.get("generation_config", {}))
    model.tokenizer_config = dict(description.get("tokenizer_config", {}))
    return model


def _from_version_1(description: dict[str, Any]) -> dict[str, Any]:
    """Version 1 named neither the family nor the kind of head. It had four families and five tasks."""
    network, head = description["network"], description["head"]
    by_segments = {0: "distilbert", 1: "roberta"}.get(network["n_segments"], "bert")
    family = FAMILIES["xlnet" if network["positions"] == "relative" else by_segments]
    network = {"family": family.model_type} | family.architecture | network
    if head is not None:
        head = head | {"kind": {"tag": "token", "qa": "span", "choice": "choice"}.get(head["task"], "sequence")}
    return description | {"network": network, "head": head}


def write_model(model: Model, folder: Path, weights: Mapping[str, Tensor] | None = None) -> None:
    """Each file is replaced whole, and the one that makes the folder a model comes last.

    A model that holds only a share of its weights comes with the whole `weights`.
    """
    model.tokenizer.save(folder)
    weights = weights or model.weights()
    if model.base is None:
        write_tensors(folder / WEIGHTS_FILE, merged(weights), checked=True)
    else:
        write_tensors(folder / ADAPTER_FILE, {name: weights[name] for name in model.trained_weights()}, checked=True)
    if model.embedding and model.embedding.dense_weights:
        write_tensors(folder / DENSE_FILE, model.embedding.dense_weights, checked=True)
    with staged(folder / "README.md") as draft:
        draft.write_text(_model_card(model), encoding="utf-8")
    write_json(folder / MODEL_FILE, describe(model))


def read_description(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / MODEL_FILE, FORMAT_VERSION)


def read_model(folder: Path, description: dict[str, Any]) -> Model:
    tokenizer = read_tokenizer(folder)
    with fields_of(folder / MODEL_FILE):
        model = described(description, tokenizer)
    weights = lazy_tensors(folder / WEIGHTS_FILE)
    extra = sorted(weights.keys() - model.weights().keys())
    FormatError.require(
        not extra, f"{folder / WEIGHTS_FILE} has tensors that {MODEL_FILE} has no place for, such as {extra[:1]}"
    )
    read_dense(model, folder)
    return fill_weights(model, weights, folder / WEIGHTS_FILE)


def read_dense(model: Model, folder: Path) -> None:
    if model.embedding and model.embedding.dense:
        model.embedding.dense_weights.update(read_tensors(folder / DENSE_FILE))


def _model_card(model: Model) -> str:
    config = model.network.config
    n_weights = sum(weight.numel() for name, weight in model.weights().items() if not is_adapter(name))
    lines = [
        "# A permlm model",
        "",
        f"{config.n_layers} layers of width {config.width}, {config.positions} positions, "
        f"{config.vocab_size:,} tokens, {n_weights:,} weights. Load it with `permlm.load(FOLDER)`.",
    ]
    sections = {"base": asdict(model.base)} if model.base else {}
    if model.head:
        head = model.head.config
        sections["task"] = {"task": head.task, "labels": head.labels} | head.settings
    for title, entries in (sections | model.card).items():
        # An indented block, in which a user's file names and labels stay plain text.
        lines += ["", f"## {title.capitalize()}", "", *(f"    {key} = {value!r}" for key, value in entries.items())]
    return "\n".join(lines) + "\n"
