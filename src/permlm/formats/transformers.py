"""transformers' folders, read and written without transformers."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from permlm.console import say
from permlm.errors import FormatError, NewerFormatError, UnsupportedError
from permlm.formats.families import FAMILIES
from permlm.formats.families.family import HEAD_CLASSES, Family
from permlm.formats.files import Folder
from permlm.formats.foreign_tokenizers import read_foreign_tokenizer, write_foreign_tokenizer
from permlm.formats.sentence_transformers import read_embedding
from permlm.formats.tensors import read_tensors, write_tensors
from permlm.model.heads import HeadConfig
from permlm.runtime.model import Embedding, Model, Pretraining
from permlm.runtime.weights import check_tensor, fill_weights, skeleton
from permlm.storage import fields_of, read_json, write_json
from permlm.text.tokenizer import Tokenizer

FORMAT_VERSION = 2  # of what we add to config.json, under "permlm". Version 1 has no conversion
EXTRAS_FILE = "permlm.safetensors"  # the weights that a conversion added
_CONVERSION = ("query_start", "placeholders", "right_gate")
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# The task that a foreign head of each kind is taken to serve.
_TASKS = {"sequence": "classify", "choice": "choice", "token": "tag", "span": "qa"}
_LABELLED = ("sequence", "token")
_MULTILABEL = "multi_label_classification"
_EMBEDDING, _QUERY_START = "network.embeddings.tokens.weight", "network.embeddings.query_start"
_TASK_TENSOR = re.compile(r"(classifier|score|logits_proj|qa_outputs|start_logits)\.")


def _read_settings(files: Folder) -> tuple[Path, dict[str, Any], Family]:
    settings = read_json(path := files.need("config.json"))
    model_type = str(settings.get("model_type", "xlnet" if "d_inner" in settings else None))
    UnsupportedError.require(
        model_type in FAMILIES,
        f"{files} has the architecture {model_type!r}, and permlm supports {', '.join(FAMILIES)}",
    )
    return path, settings, FAMILIES[model_type]


def read_transformers_tokenizer(files: Folder) -> Tokenizer:
    _, settings, family = _read_settings(files)
    return read_foreign_tokenizer(files, family, settings)


def read_transformers(files: Folder) -> Model:
    path, settings, family = _read_settings(files)
    tokenizer = read_foreign_tokenizer(files, family, settings)
    with fields_of(path):
        family.read_config(settings, tokenizer, lm_head=False)  # refused before the weights are fetched
        architecture, ours = (settings.get("architectures") or [""])[0], settings.get("permlm", {})
        NewerFormatError.require(
            ours.get("format_version", 1) <= FORMAT_VERSION, "a newer permlm exported it: upgrade permlm"
        )
    source, tensors = _read_weights(files, family, architecture)
    with fields_of(path):
        config = family.read_config(settings, tokenizer, family.has_lm_head(tensors) or architecture == family.lm_class)
        config = replace(config, tied_biases=bool(ours.get("tied_biases")) and _biases_agree(tensors))
        pretraining = Pretraining(**ours["pretraining"]) if ours else family.pretraining(config, settings)
        head, conversion = _read_head(family, architecture, settings, tensors), ours.get("conversion", {})
        if ours.get("has_extras") and not files.find(EXTRAS_FILE):  # transformers has saved it again
            conversion, pretraining = {}, family.pretraining(config, settings)
        elif ours.get("has_extras"):
            tensors |= read_tensors(files.need(EXTRAS_FILE))
        config = replace(config, **{name: conversion[name] for name in _CONVERSION if name in conversion})
    if family.output_matrix in tensors and config.tied_output:  # of tied weights, some writers keep only this one
        tensors.setdefault(family.their_name(_EMBEDDING, None) or "", tensors[family.output_matrix])
    model, weights = _with_stored_heads(skeleton(config, tokenizer, pretraining, head), family, tensors, source), {}
    config, head = model.network.config, None if model.head is None else model.head.config
    for name, expected in model.weights().items():
        theirs = family.their_name(name, head) or name
        FormatError.require(theirs in tensors, f"{source} lacks the tensor {re.sub(r'#[0-9]', '', theirs)}")
        shape = family.their_shape(name, tuple(expected.shape), config)
        weights[name] = family.to_ours(name, check_tensor(tensors.pop(theirs), shape, theirs, source))
    for name, tensor in tensors.items():
        layer = re.search(r"\.(?:layers?|h)\.(\d+)\.", name)
        FormatError.require(
            not layer or int(layer[1]) < config.n_layers, f"{source} has {name}, a layer more than {path} says"
        )
        untied = name == family.output_matrix and not torch.equal(tensor, weights[_EMBEDDING])
        UnsupportedError.require(
            not untied, f"{source}: {name} is not the token embedding; tie_word_embeddings = false is not supported"
        )
    unused = sorted(name for name in tensors if _TASK_TENSOR.match(name))
    if unused and head is None and not any(ending in architecture for ending in HEAD_CLASSES.values()):
        say(
            f"{source} holds a task's head ({unused[0]}), which is left out because {path.name} names no class for "
            f'it. To use it, put one such as {family.class_prefix}{HEAD_CLASSES["sequence"]} under "architectures"'
        )
    with fields_of(path):
        stored = ours.get("embedding") and Embedding(**ours["embedding"])
    # Few language models have these settings, so the hub's silence about them is worth no warning.
    may_have = not ours and not head and (not config.lm_head or files.find("modules.json"))
    model.embedding = read_embedding(files, config.causal) if may_have else stored or None
    return fill_weights(model, weights, source)


def _with_stored_heads(model: Model, family: Family, tensors: dict[str, Tensor], source: Path) -> Model:
    """Without a head that `architectures` names and the weights lack. transformers would draw a random one."""
    config, head = model.network.config, None if model.head is None else model.head.config
    names = {name: family.their_name(name, head) or name for name in model.weights()}
    for prefixes, title in (("task.", "task's head"), (("network.head.", _QUERY_START), "language-model head")):
        if missing := [theirs for name, theirs in names.items() if name.startswith(prefixes) and theirs not in tensors]:
            say(f"{source} lacks {re.sub(r'#[0-9]', '', missing[0])}, so the model is opened without its {title}")
            config, head = (config, None) if prefixes == "task." else (replace(config, lm_head=False), head)
    is_whole = config is model.network.config and (head is None) == (model.head is None)
    return model if is_whole else skeleton(config, model.tokenizer, model.pretraining, head)


def _read_weights(files: Folder, family: Family, architecture: str) -> tuple[Path, dict[str, Tensor]]:
    """Under the names that `Family.their_name` gives."""
    path = files.need(*WEIGHT_FILES)
    shards = [path]
    if path.suffix == ".json":
        index = read_json(path)
        with fields_of(path):
            names = sorted(set(index["weight_map"].values()))
            FormatError.require(all(Path(name).name == name for name in names), "it names a file outside its folder")
        shards = [files.need(name) for name in names]
    found = {name: tensor for shard in shards for name, tensor in read_tensors(shard).items()}
    body, embedding = family.body_of(architecture) + ".", family.body_names["embeddings.tokens"]
    if not any(name.startswith(body + embedding) for name in found) and any(
        name.startswith(embedding) for name in found
    ):
        body = ""  # a bare encoder
    tensors: dict[str, Tensor] = {}
    for name, tensor in found.items():
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        tensors[f"{family.body}.{name.removeprefix(body)}" if name.startswith(body) else name] = tensor
    return path, family.split(tensors, architecture)


def _biases_agree(tensors: dict[str, Tensor]) -> bool:
    """transformers has a copy of tied biases in each layer, and training there sets them apart."""
    copies = {name: re.sub(r"\d+", "0", name) for name in tensors if re.search(r"\.r_[wrs]_bias$", name)}
    return all(first in tensors and torch.equal(tensors[name], tensors[first]) for name, first in copies.items())


def _read_head(
    family: Family, architecture: str, settings: dict[str, Any], tensors: dict[str, Tensor]
) -> HeadConfig | None:
    kind: Any = next((kind for kind, ending in HEAD_CLASSES.items() if ending in architecture), None)
    if kind is None:
        return None
    names = settings.get("id2label") or {str(index): f"LABEL_{index}" for index in range(settings.get("num_labels", 2))}
    task, labels = _TASKS[kind], [str(names[str(n)]) for n in range(len(names))] if kind in _LABELLED else []
    if kind == "sequence" and settings.get("problem_type") == _MULTILABEL:
        task = "multilabel"
    elif kind == "sequence" and len(labels) == 1:
        task, labels = "regress", []
    elif kind == "sequence" and settings.get("problem_type") == "regression":
        say("This checkpoint's head gives several numbers a text, which permlm does not do: it is read as an encoder")
        return None
    style: dict[str, Any] = dict(
        family.read_head_style(settings), end_given_start=f"{family.span_output}#0.weight" not in tensors
    )
    ours = settings.get("permlm", {}).get("head") or {}
    if ours.get("kind") == kind and bool(ours["labels"]) == bool(labels) and task != "multilabel":
        task = ours["task"]
    return HeadConfig(task, kind, labels, **style, settings=ours["settings"] if ours.get("task") == task else {})


def write_transformers(model: Model, folder: Path) -> None:
    config, head = model.network.config, None if model.head is None else model.head.config
    family = FAMILIES[config.family]
    try:
        settings = family.write_config(config, head)
        fits = config.n_heads * config.head_width == config.width or "head_dim" in settings
        UnsupportedError.require(
            fits, f"it needs heads × head width ({config.n_heads} × {config.head_width}) = width ({config.width})"
        )
    except UnsupportedError as error:
        raise UnsupportedError(f"transformers cannot hold this model: {error}. --format onnx can") from error

    architecture = family.lm_class if config.lm_head else f"{family.class_prefix}Model"
    if head:
        architecture = family.head_class(head)
        settings |= {"problem_type": _MULTILABEL} if head.task == "multilabel" else {}
        if head.kind in _LABELLED:
            labels = head.labels or ["value"]
            settings |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    ours = {"format_version": FORMAT_VERSION, "tied_biases": config.tied_biases}
    settings |= {"model_type": family.model_type, "architectures": [architecture], "vocab_size": config.vocab_size}
    settings |= {"pad_token_id": model.tokenizer.special.pad, "dtype": "float32"}
    settings["permlm"] = ours | {"pretraining": asdict(model.pretraining), "head": head and asdict(head)}
    settings["permlm"] |= {"embedding": asdict(model.embedding)} if model.embedding else {}

    weights = {name: weight.detach().cpu() for name, weight in model.modules().named_parameters(remove_duplicate=False)}
    if head and (head.scale, head.offset) != (1, 0):
        weights["task.output.weight"] = weights["task.output.weight"] * head.scale
        if head.output_bias:
            weights["task.output.bias"] = weights["task.output.bias"] * head.scale + head.offset
    names = {name: family.their_name(name, head) for name in weights}
    tensors = {theirs: family.to_theirs(name, weights[name], config) for name, theirs in names.items() if theirs}
    tensors = {
        re.sub(rf"^{family.body}\.", f"{family.body_of(architecture)}.", name): x.clone()
        if name.endswith("_bias")
        else x
        for name, x in family.join(tensors).items()
    }
    if extras := {name: weights[name] for name, theirs in names.items() if not theirs}:
        write_tensors(folder / EXTRAS_FILE, extras)
    settings["permlm"] |= {
        "conversion": {name: getattr(config, name) for name in _CONVERSION},
        "has_extras": bool(extras),
    }
    family.write_extras(model, settings, tensors)
    write_tensors(folder / "model.safetensors", tensors)
    write_json(folder / "config.json", settings)
    write_foreign_tokenizer(model, folder)
    if not model.objective.sees_right and head is None and not config.causal:
        say("transformers has no left-to-right head for this network: use the export as an encoder")
