"""transformers' folders, read and written without transformers."""

import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Embedding, Pretraining
from permlm.engine.weights import check_tensor, fill_weights, skeleton
from permlm.errors import FormatError, NewerFormatError, UnsupportedError
from permlm.formats.families import FAMILIES
from permlm.formats.families.family import HEAD_CLASSES, Family
from permlm.formats.files import Folder
from permlm.formats.foreign_tokenizers import read_foreign_tokenizer
from permlm.formats.generation_config import GENERATION_FILE, read_generation_config
from permlm.formats.peft import PEFT_FILE, WithAdapter
from permlm.formats.sentence_transformers import read_embedding, write_embedding
from permlm.formats.strict import matches
from permlm.formats.tensors import lazy_tensors, write_tensors
from permlm.formats.tokenizer_config import read_chat_template
from permlm.formats.tokenizer_export import pad_token_id, write_foreign_tokenizer
from permlm.lazy import loaded
from permlm.messages import arg, note
from permlm.model.heads import HeadConfig
from permlm.storage import fields_of, read_json, write_json
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.tokenizer import Tokenizer

# Of what we add to config.json, under "permlm". Version 2 adds the conversion, and version 3 the embedding's prompts.
FORMAT_VERSION = 3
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
_TASK_OUTPUTS = "classifier[.#]* score.* logits_proj.* qa_outputs[.#]* start_logits.*"
_TASK_HEADS = f"{_TASK_OUTPUTS} pre_classifier.* sequence_summary.* end_logits.* answer_class.*"


def _read_settings(files: Folder) -> tuple[Path, dict[str, Any], Family]:
    settings = read_json(path := files.need("config.json"))
    model_type = str(settings.get("model_type", "xlnet" if "d_inner" in settings else None))
    UnsupportedError.require(
        model_type in FAMILIES,
        f"{files} has the architecture {model_type!r}, and permlm supports {', '.join(FAMILIES)}",
    )
    with fields_of(path):
        version = settings.get("permlm", {}).get("format_version", 1)
        NewerFormatError.require(version <= FORMAT_VERSION, "a newer permlm exported it: upgrade permlm")
    family = FAMILIES[model_type]
    return (
        path,
        settings | (files.adapter.head_settings(family, settings) if isinstance(files, WithAdapter) else {}),
        family,
    )


def read_transformers_tokenizer(files: Folder) -> Tokenizer:
    _, settings, family = _read_settings(files)
    return read_foreign_tokenizer(files, family, settings)[0]


def read_transformers(files: Folder) -> Model:
    """Settings are checked before the weights are fetched."""
    path, settings, family = _read_settings(files)
    UnsupportedError.require(
        isinstance(files, WithAdapter) or not files.find(PEFT_FILE),
        f"{files} has both a whole model and a PEFT adapter, which may already be merged into it. "
        f"Move {PEFT_FILE} and the adapter's weights to a folder of their own, and open the one that you mean",
    )
    tokenizer, tokenizer_config = read_foreign_tokenizer(files, family, settings)
    with fields_of(path):
        family.check_settings(settings, tokenizer)
    model, source, left_over = _read_network(files, tokenizer)
    _check_left_over(left_over, model, family, settings, source)
    config = model.network.config
    if _reads_before_pad(model, settings.get("pad_token_id")):
        raise UnsupportedError(
            f"{path}: pad_token_id = {settings['pad_token_id']} is also the token that the tokenizer puts after a "
            "text, so transformers' head reads the token before that one, and permlm's does not"
        )
    with fields_of(Path(str(files))):
        model.tokenizer_config = tokenizer_config | read_chat_template(files)
    if config.causal or (config.relative and config.lm_head):  # transformers generates with no other
        model.generation_config = read_generation_config(files, settings)
    model.embedding = read_embedding(files, model)
    with fields_of(path):
        if model.embedding is None and (stored := settings.get("permlm", {}).get("embedding")):
            model.embedding = Embedding(**stored)
    return model


def read_transformers_weights(files: Folder) -> Model:
    """With no tokenizer, and no check of the folder's other settings and tensors."""
    return _read_network(files, NoTokenizer(files))[0]


def _read_network(files: Folder, tokenizer: Tokenizer) -> tuple[Model, Path, dict[str, Tensor]]:
    """The model with its weights, the file that they came from, and the tensors that it has no place for."""
    path, settings, family = _read_settings(files)
    with fields_of(path):
        architecture, ours = _architecture(settings), settings.get("permlm", {})
    source, tensors = _read_weights(files, family, architecture)
    with fields_of(path):
        is_replaced = isinstance(files, WithAdapter) and architecture.endswith(tuple(HEAD_CLASSES.values()))
        has_lm_head = (family.has_lm_head(tensors) and not is_replaced) or architecture == family.lm_class
        config = family.read_config(settings, tokenizer, has_lm_head)
        config = replace(config, tied_biases=bool(ours.get("tied_biases")) and _biases_agree(tensors))
        pretraining = Pretraining(**ours["pretraining"]) if ours else family.pretraining(config, settings)
        head, conversion = _read_head(family, architecture, settings, tensors), ours.get("conversion", {})
        if ours.get("has_extras") and not files.find(EXTRAS_FILE):  # re-saved by transformers, which drops that file
            conversion, pretraining = {}, family.pretraining(config, settings)
        elif ours.get("has_extras"):
            tensors |= lazy_tensors(files.need(EXTRAS_FILE))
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
    return fill_weights(model, weights, source), source, tensors


def _architecture(settings: dict[str, Any]) -> str:
    return str((settings.get("architectures") or [""])[0])


def _check_left_over(
    tensors: dict[str, Tensor], model: Model, family: Family, settings: dict[str, Any], source: Path
) -> None:
    """Refuse an unused tensor, unless it copies a tied weight, is part of a head that was left out, or is harmless."""
    config, weights, harmless = model.network.config, model.weights(), family.harmless_tensors
    tied = {family.output_matrix: _EMBEDDING, family.output_matrix.replace(".weight", ".bias"): "network.head.bias"}
    tied = {theirs: ours for theirs, ours in tied.items() if ours in weights}
    harmless += " *.r_[wrs]_bias" * config.tied_biases  # which were found to agree
    harmless += f" {_TASK_HEADS}" * (model.head is None)
    if not config.lm_head:
        harmless += "".join(
            f" {name}*" for name in (*family.lm_names.values(), family.output_matrix.removesuffix("weight"))
        )
    for name, tensor in tensors.items():
        layer = re.search(r"\.(?:layers?|h)\.(\d+)\.", name)
        FormatError.require(
            not layer or int(layer[1]) < config.n_layers, f"{source} has {name}, a layer more than config.json says"
        )
        if name in tied and config.lm_head:
            UnsupportedError.require(
                torch.equal(loaded(tensor).float(), loaded(weights[tied[name]])),
                f"{source}: {name} differs from the weight that it is tied to; "
                "tie_word_embeddings = false is not supported",
            )
        else:
            UnsupportedError.require(
                matches(name, harmless),
                f"{source} has the tensor {re.sub(r'#[0-9]', '', name)}, which permlm has no place for, "
                "so its results could be wrong",
            )
    unused = sorted(name for name in tensors if matches(name, _TASK_OUTPUTS))
    if unused and not any(ending in _architecture(settings) for ending in HEAD_CLASSES.values()):
        note(
            f"{source} holds a task's head ({unused[0]}), which is left out because config.json names no class for "
            f'it. To use it, put one such as {family.class_prefix}{HEAD_CLASSES["sequence"]} under "architectures"'
        )


def _reads_before_pad(model: Model, pad: Any) -> bool:
    """In transformers a decoder's head reads the last token that is not the pad token. Ours reads the last."""
    reads_last = model.network.config.causal and model.head is not None and model.head.config.kind == "sequence"
    return reads_last and model.tokenizer.templates.after[-1:] == [pad]


def _with_stored_heads(model: Model, family: Family, tensors: dict[str, Tensor], source: Path) -> Model:
    """Drop any head that `architectures` names but the weights lack. transformers would give it random weights."""
    config, head = model.network.config, None if model.head is None else model.head.config
    names = {name: family.their_name(name, head) or name for name in model.weights()}
    for prefixes, title in (("task.", "task's head"), (("network.head.", _QUERY_START), "language-model head")):
        if missing := [theirs for name, theirs in names.items() if name.startswith(prefixes) and theirs not in tensors]:
            note(f"{source} lacks {re.sub(r'#[0-9]', '', missing[0])}, so the model is opened without its {title}")
            config, head = (config, None) if prefixes == "task." else (replace(config, lm_head=False), head)
    is_whole = config is model.network.config and (head is None) == (model.head is None)
    return model if is_whole else skeleton(config, model.tokenizer, model.pretraining, head)


def _read_weights(files: Folder, family: Family, architecture: str) -> tuple[Path, dict[str, Tensor]]:
    """The weights' file, and its tensors under the names that `Family.their_name` gives."""
    path = files.need(*WEIGHT_FILES)
    shards = [path]
    if path.suffix == ".json":
        index = read_json(path)
        with fields_of(path):
            names = sorted(set(index["weight_map"].values()))
            FormatError.require(all(Path(name).name == name for name in names), "it names a file outside its folder")
        shards = [files.need(name) for name in names]
    found = {name: tensor for shard in shards for name, tensor in lazy_tensors(shard).items()}
    body, embedding = family.body_of(architecture) + ".", family.body_names["embeddings.tokens"]
    if any(name.startswith(f"{family.body}.{embedding}") for name in found):
        body = f"{family.body}."  # as in the base of an adapter for another task
    if not any(name.startswith(body + embedding) for name in found) and any(
        name.startswith(embedding) for name in found
    ):
        body = ""  # a bare encoder
    tensors: dict[str, Tensor] = {}
    for name, tensor in found.items():
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")
        tensors[f"{family.body}.{name.removeprefix(body)}" if name.startswith(body) else name] = tensor
    if isinstance(files, WithAdapter):
        tensors = files.adapter.merged_into(tensors, family, architecture)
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
        note("This checkpoint's head gives several numbers a text, which permlm does not do: it is read as an encoder")
        return None
    style: dict[str, Any] = dict(
        family.read_head_style(settings), end_given_start=f"{family.span_output}#0.weight" not in tensors
    )
    ours = settings.get("permlm", {}).get("head") or {}
    if ours.get("kind") == kind and bool(ours["labels"]) == bool(labels) and task != "multilabel":
        task = ours["task"]
    return HeadConfig(task, kind, labels, **style, settings=ours["settings"] if ours.get("task") == task else {})


def in_their_terms(model: Model) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Tensor]]:
    """The settings of config.json, the tensors, and those weights that transformers has no place for."""
    config, head = model.network.config, None if model.head is None else model.head.config
    family = FAMILIES[config.family]
    try:
        settings = family.write_config(config, head)
        fits = config.n_heads * config.head_width == config.width or "head_dim" in settings
        UnsupportedError.require(
            fits, f"it needs heads × head width ({config.n_heads} × {config.head_width}) = width ({config.width})"
        )
    except UnsupportedError as error:
        raise UnsupportedError(f"transformers cannot hold this model: {error}. {arg('format', 'onnx')} can") from error

    architecture = family.lm_class if config.lm_head else f"{family.class_prefix}Model"
    if head:
        architecture = family.head_class(head)
        settings |= {"problem_type": _MULTILABEL} if head.task == "multilabel" else {}
        if head.kind in _LABELLED:
            labels = head.labels or ["value"]
            settings |= {"id2label": dict(enumerate(labels)), "label2id": {name: i for i, name in enumerate(labels)}}
    ours = {"format_version": FORMAT_VERSION, "tied_biases": config.tied_biases}
    settings |= {"model_type": family.model_type, "architectures": [architecture], "vocab_size": config.vocab_size}
    pad = pad_token_id(model)
    settings |= {"pad_token_id": None if _reads_before_pad(model, pad) else pad, "dtype": "float32"}
    settings["permlm"] = ours | {"pretraining": asdict(model.pretraining), "head": head and asdict(head)}
    if embedding := model.embedding:  # for an export that gets no sentence-transformers modules
        lost = ["Dense layers, which an export with a task's head does not keep"] * bool(embedding.dense)
        settings["permlm"]["embedding"] = replace(
            embedding, dense=[], unfollowed=embedding.unfollowed + lost
        ).described()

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
    extras = {name: weights[name] for name, theirs in names.items() if not theirs}
    settings["permlm"] |= {
        "conversion": {name: getattr(config, name) for name in _CONVERSION},
        "has_extras": bool(extras),
    }
    family.write_extras(model, settings, tensors)
    return settings, tensors, extras


def write_transformers(model: Model, folder: Path) -> None:
    settings, tensors, extras = in_their_terms(model)
    if extras:
        write_tensors(folder / EXTRAS_FILE, extras)
    write_tensors(folder / "model.safetensors", tensors)
    write_json(folder / "config.json", settings)
    write_foreign_tokenizer(model, folder)
    write_embedding(model, folder)
    if model.generation_config:
        ids = {key: settings[key] for key in ("bos_token_id", "eos_token_id", "pad_token_id") if key in settings}
        write_json(folder / GENERATION_FILE, ids | model.generation_config)
    if not model.objective.sees_right and model.head is None and not model.network.config.causal:
        note("transformers has no left-to-right head for this network: use the export as an encoder")
