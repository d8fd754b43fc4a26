"""What a sentence-transformers folder says about turning a text into one vector: reading it, and writing it."""

import json
from pathlib import Path
from typing import Any

from permlm.engine.model import Model
from permlm.engine.provenance import DENSE_ACTIVATIONS, Embedding
from permlm.engine.weights import check_tensor
from permlm.errors import FormatError
from permlm.formats.files import Folder
from permlm.formats.strict import StrictSettings, refuse
from permlm.formats.tensors import read_tensors, write_tensors
from permlm.messages import note
from permlm.storage import fields_of, write_json

MODULES_FILE = "modules.json"
_MODEL_FILE, _TRANSFORMER_FILE = "config_sentence_transformers.json", "sentence_bert_config.json"
_ON_VECTOR = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")
# Older folders have a flag for each mode of pooling, and newer ones a name.
_FLAGS = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens", "lasttoken": "lasttoken"}
_PLAIN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    **{f"{name}_args": {} for name in ("model", "tokenizer", "config")},
    **{f"{name}_kwargs": {} for name in ("model", "processor", "config", "processing")},
}


def _their_pooling(model: Model) -> dict[str, str]:
    """Our "cls" is the token that sums a text up, which in a decoder and in XLNet is the last."""
    is_last = model.network.config.causal or model.tokenizer.special.layout == "xlnet"
    return {"mean": "mean", "max": "max", "cls": "lasttoken" if is_last else "cls"}


def read_embedding(files: Folder, model: Model) -> Embedding | None:
    """What permlm cannot follow is listed in the result, and refused by `embed`. No other job depends on it."""
    modules = files.settings(MODULES_FILE, list)
    if modules is None:
        return None
    with fields_of(Path(str(files), MODULES_FILE)):
        names = [_module_name(module["type"]) for module in modules]
        paths = {name: module["path"] for name, module in zip(names, modules, strict=True)}
        FormatError.require(all(Path(x["path"]).name == x["path"] != ".." for x in modules), "it names an outer folder")
    general = _settings(files, _MODEL_FILE)
    if model.head is not None and "Pooling" not in paths:
        with fields_of(Path(str(files), _MODEL_FILE)):
            _check_cross_encoder(general, names)
        return None

    pooling = _settings(files, f"{paths['Pooling']}/config.json") if "Pooling" in paths else StrictSettings({})
    older_name = f"sentence_{model.network.config.family}_config.json"
    transformer = _settings(files, _TRANSFORMER_FILE) or _settings(files, older_name)
    tokenizer = files.settings("tokenizer_config.json") or {}
    with fields_of(Path(str(files))):
        mode = _pooling_mode(pooling)
        own = {theirs: ours for ours, theirs in _their_pooling(model).items()}.get(mode)
        limits = [transformer.get("max_seq_length") or tokenizer.get("model_max_length")]
        limit = min(filter(None, [*limits, model.network.config.position_limit]), default=None)
        values: dict[str, Any] = {
            "lower_case": bool(transformer.get("do_lower_case")),
            "prompts": general.get("prompts") or {},
            "default_prompt_name": general.get("default_prompt_name"),
            "include_prompt": bool(pooling.get("include_prompt", True)),
            "similarity": general.get("similarity_fn_name"),
        }
        dense = [module["path"] for name, module in zip(names, modules, strict=True) if name == "Dense"]
        followed = _module_names(len(dense), normalises=True)
        unfollowed = [f"the module {name}" for n, name in enumerate(names) if [name] != followed[n : n + 1]]
        values |= _read_dense(files, dense, model.network.config.width, unfollowed)
        unfollowed += [] if own else [f"{mode} pooling"]
        unfollowed += ["truncation_side = 'left'"] * (tokenizer.get("truncation_side") == "left")
        unfollowed += pooling.unfollowed("*embedding_dimension")
        unfollowed += transformer.unfollowed("unpad_inputs", _PLAIN_TRANSFORMER)
        unfollowed += general.unfollowed(neutral={"model_type": "SentenceTransformer"})
        if "Normalize" in paths:
            unfollowed += _settings(files, f"{paths['Normalize']}/config.json").unfollowed("", _ON_VECTOR)
        return Embedding(own or "mean", "Normalize" in paths, limit and int(limit), **values, unfollowed=unfollowed)


def _module_names(n_dense: int, normalises: bool) -> list[str]:
    return ["Transformer", "Pooling", *["Dense"] * n_dense, *["Normalize"] * normalises]


def _read_dense(files: Folder, paths: list[str], width: int, unfollowed: list[str]) -> dict[str, Any]:
    """Those fields of an Embedding. A layer that permlm cannot follow is added to `unfollowed`."""
    activations, weights = list[str](), {}
    for number, path in enumerate(paths):
        settings = _settings(files, f"{path}/config.json")
        package, _, activation = settings.get("activation_function", "torch.nn.Tanh").rpartition(".")
        is_known = package.startswith("torch.nn") and activation in DENSE_ACTIVATIONS
        unfollowed += settings.unfollowed("in_features out_features bias", _ON_VECTOR | {"use_residual": False})
        unfollowed += [] if is_known else [f"the activation {package}.{activation}"]
        if unfollowed:
            return {}
        source = files.need(f"{path}/model.safetensors", f"{path}/pytorch_model.bin")
        tensors, shape = read_tensors(source), (settings["out_features"], width)
        for name, own in {"weight": shape, **({"bias": shape[:1]} if settings.get("bias", True) else {})}.items():
            weights[f"{number}.{name}"] = check_tensor(tensors[f"linear.{name}"], own, name, source).float()
        activations, width = [*activations, activation], shape[0]
    return {"dense": activations, "dense_weights": weights}


def _write_dense(settings: Embedding, number: int, folder: Path) -> None:
    own = {name: settings.dense_weights.get(f"{number}.{name}") for name in ("weight", "bias")}
    n_out, n_in = settings.dense_weights[f"{number}.weight"].shape
    shape = {"in_features": n_in, "out_features": n_out, "bias": own["bias"] is not None}
    write_json(folder / "config.json", shape | {"activation_function": f"torch.nn.{settings.dense[number]}"})
    write_tensors(folder / "model.safetensors", {f"linear.{name}": x for name, x in own.items() if x is not None})


def _settings(files: Folder, name: str) -> StrictSettings:
    return StrictSettings(files.settings(name) or {})


def _module_name(kind: str) -> str:
    """A class's short name. One from another package keeps its full name, so that it never passes for a known one."""
    return kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind


def _pooling_mode(pooling: StrictSettings) -> str:
    flags = [key.removeprefix("pooling_mode_") for key in pooling if key.startswith("pooling_mode_") and pooling[key]]
    by_flag = {flag: mode for mode, flag in _FLAGS.items()}
    named = pooling.get("pooling_mode") or [by_flag.get(flag, flag) for flag in flags] or "mean"
    return named if isinstance(named, str) else " and ".join(named)


def _check_cross_encoder(general: StrictSettings, names: list[str]) -> None:
    """`predict` gives the head's own output, as transformers does, so the function applied to that is harmless."""
    modules = [f"the module {name}" for name in names if name != "Transformer"]
    refuse(modules + general.unfollowed("model_type prompts activation_fn keep_in_fp32_modules"))


def write_embedding(model: Model, folder: Path) -> None:
    """In the older layout, which every version of sentence-transformers reads."""
    settings = model.embedding
    if settings is None or model.head is not None:
        return
    if settings.unfollowed:
        note(f"The export is no sentence-transformers model, because permlm lacks {', '.join(settings.unfollowed)}")
        return
    modules = [
        {"idx": n, "name": str(n), "path": f"{n}_{name}" if n else "", "type": f"sentence_transformers.models.{name}"}
        for n, name in enumerate(_module_names(len(settings.dense), settings.normalise))
    ]
    for number in range(len(settings.dense)):
        _write_dense(settings, number, folder / f"{2 + number}_Dense")
    (folder / MODULES_FILE).write_text(json.dumps(modules, indent=2) + "\n", encoding="utf-8")
    mode = _their_pooling(model)[settings.pooling]
    pooling = {f"pooling_mode_{flag}": name == mode for name, flag in _FLAGS.items()}
    pooling |= {} if settings.include_prompt else {"include_prompt": False}
    write_json(folder / "1_Pooling/config.json", {"word_embedding_dimension": model.network.config.width} | pooling)
    write_json(
        folder / _TRANSFORMER_FILE, {"max_seq_length": settings.max_tokens, "do_lower_case": settings.lower_case}
    )
    prompts = {"prompts": settings.prompts, "default_prompt_name": settings.default_prompt_name}
    write_json(folder / _MODEL_FILE, prompts | {"similarity_fn_name": settings.similarity})
