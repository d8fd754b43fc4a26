"""Writing our adapters as PEFT's. That needs a base that transformers opens, and no weights that only permlm has."""

import re
from pathlib import Path

import torch
from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Base
from permlm.errors import UnsupportedError
from permlm.formats.adapters import Unmerged
from permlm.formats.families import FAMILIES
from permlm.formats.loading import load_adapters
from permlm.formats.peft import DOWN, HEAD_FILE, PEFT_FILE, PEFT_WEIGHTS, PREFIX, TASK_TYPES, UP
from permlm.formats.tensors import checksum, write_tensors
from permlm.formats.tokenizer_export import write_foreign_tokenizer
from permlm.formats.transformers import in_their_terms
from permlm.messages import arg
from permlm.model.adapters import factors
from permlm.storage import write_json


def write_peft(model: Model, folder: Path) -> None:
    found, base = _adapters_that_fit(model)
    config, head = model.network.config, None if model.head is None else model.head.config
    family = FAMILIES[config.family]
    settings, tensors, _ = in_their_terms(found.model)
    body = family.body_of(settings["architectures"][0])

    def theirs(name: str) -> str:
        _require(own := family.their_name(name, head), f"transformers has no place for {name}")
        return re.sub(rf"^{family.body}\.", f"{body}.", own or "")

    weights = found.model.weights()
    trained = [name for name, x in weights.items() if name not in found.frozen or not x.equal(found.frozen[name])]
    whole = sorted({re.sub(r"#\d", "", theirs(name)).rpartition(".")[0] for name in trained})
    saved = {name: x for name, x in tensors.items() if name.rpartition(".")[0] in whole}
    parts: dict[str, list[tuple[Tensor, Tensor]]] = {}  # a fused module has an adapter for each of its parts
    for name, own in sorted((theirs(f"{owner}.weight"), own) for owner, own in factors(found.adapters).items()):
        parts.setdefault(re.sub(r"(#\d)?\.weight$", "", name), []).append(own)
    for module, own_parts in parts.items():
        ups, downs = zip(*own_parts, strict=True)
        saved[module + DOWN] = torch.cat(downs)
        saved[module + UP] = len(ups) * torch.block_diag(*ups)  # PEFT divides by the rank
    write_tensors(folder / PEFT_WEIGHTS, {PREFIX + name: x.clone() for name, x in saved.items()})
    description = {
        "peft_type": "LORA",
        "task_type": TASK_TYPES[head.kind] if head else "CAUSAL_LM" if config.causal else None,
        "base_model_name_or_path": str(found.base_folder or base.name),
        "revision": base.revision,
        "r": base.rank,
        "lora_alpha": base.rank,
        "rank_pattern": {module: base.rank * len(own) for module, own in parts.items() if len(own) > 1},
        "target_modules": list(parts),
        "modules_to_save": whole or None,
        "fan_in_fan_out": family.turns_matrices,
        "inference_mode": True,
    }
    write_json(folder / PEFT_FILE, description)
    if head:
        write_json(
            folder / HEAD_FILE,
            {key: settings[key] for key in ("id2label", "problem_type", "permlm") if key in settings},
        )
    write_foreign_tokenizer(model, folder)


def _adapters_that_fit(model: Model) -> tuple[Unmerged, Base]:
    """A loaded model has its adapters merged, so they are read from its run again."""
    loaded = load_adapters(*model.source) if model.source else None
    _require(loaded, f"it was not loaded from a run with {arg('lora')}")
    assert loaded and loaded[0].base
    (found, base_settings), base = loaded, loaded[0].base
    is_as_loaded = checksum(model.weights()) == checksum(found.merge().weights())
    _require(is_as_loaded, "its weights, or its run's, have changed since it was loaded")
    _require(base_settings, f"its base, {base.name}, is not in transformers' format")
    _require(not model.network.config.relative, "XLNet's attention has no linear layers there")
    _require(model.pretraining.objective == (found.base_pretraining or model.pretraining).objective, "it was converted")
    if head := model.head and model.head.config:
        _require(head.kind in TASK_TYPES, f"it has no head for {head.task}")
        style = FAMILIES[model.network.config.family].read_head_style(base_settings or {})
        summary = style.get("summary", head.summary)
        is_alike = head.kind != "sequence" or head.summary == summary
        _require(is_alike, f"its base's settings ask for the {summary!r} summary")
    return found, base


def _require(holds: object, cause: str) -> None:
    hint = f"{arg('format', 'transformers')} writes the whole model"
    UnsupportedError.require(holds, f"PEFT cannot hold this model: {cause}. {hint}")
