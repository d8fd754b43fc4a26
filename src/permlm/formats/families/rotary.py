"""Rotary positions in config.json. Newer ones have `rope_parameters`; older ones `rope_scaling` and `rope_theta`."""

import math
from typing import Any

from permlm.formats.strict import StrictSettings, refuse
from permlm.model.rotary import RotaryScaling

_TURNS = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
_FIRST_LENGTH = "original_max_position_embeddings"


def read_rotary(
    parameters: dict[str, Any] | None, scaling: dict[str, Any] | None, base: float, length: int | None = None
) -> tuple[float, RotaryScaling | None]:
    """The base and the scaling. `length` is the model's; a family that gives none takes no scaling."""
    place, given = ("rope_scaling", scaling) if scaling else ("rope_parameters", parameters or {})
    settings, found = StrictSettings(given), None
    kind = given.get("rope_type") or given.get("type") or "default"
    if length and kind in ("linear", *_TURNS):
        found = _read_scaling(kind, settings, length)
    neutral = dict.fromkeys(["rope_type", "type"], kind if found else "default") | {"partial_rotary_factor": 1}
    refuse([f"{place}.{setting}" for setting in settings.unfollowed("rope_theta finetuned", neutral)])
    return float(given.get("rope_theta", base)), found


def _read_scaling(kind: Any, settings: StrictSettings, length: int) -> RotaryScaling:
    if kind == "linear":
        return RotaryScaling(kind, settings["factor"])
    first_length = settings.get(_FIRST_LENGTH) or length
    if kind == "llama3":
        return RotaryScaling(kind, settings["factor"], first_length, *(settings[key] for key in _TURNS[kind]))
    factor = settings["factor"] or length / first_length
    gain = settings.get("attention_factor") or 1 + 0.1 * math.log(max(1, factor))
    few, many = settings.get("beta_slow") or 1, settings.get("beta_fast") or 32
    return RotaryScaling(kind, factor, first_length, few, many, settings.get("truncate", True), gain)


def write_scaling(scaling: RotaryScaling | None) -> dict[str, Any]:
    """In the older form, which every version of transformers reads."""
    if scaling is None:
        return {}
    settings: dict[str, Any] = {"rope_type": scaling.kind, "factor": float(scaling.factor)}
    if scaling.kind in _TURNS:
        few, many = _TURNS[scaling.kind]
        settings |= {
            _FIRST_LENGTH: scaling.first_length,
            few: float(scaling.few_turns),
            many: float(scaling.many_turns),
        }
    if scaling.kind == "yarn":
        settings |= {"attention_factor": scaling.gain, "truncate": scaling.whole_pairs}
    return {"rope_scaling": settings}
