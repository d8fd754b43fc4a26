"""transformers' generation settings. A model keeps them as they came, and they are interpreted when it generates."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from permlm.formats.files import Folder
from permlm.formats.strict import StrictSettings, matches, refuse
from permlm.settings import check_number
from permlm.storage import fields_of

GENERATION_FILE = "generation_config.json"
# The generation settings that older folders keep in config.json.
IN_MODEL_CONFIG = """
    max_length max_new_tokens min_length min_new_tokens do_sample temperature top_k top_p typical_p early_stopping
    num_beams num_beam_groups num_return_sequences *_penalty *no_repeat_ngram_size bad_words_ids *suppress_tokens
    forced_?os_token_id remove_invalid_values
"""
_HARMLESS = " ".join(
    [
        "do_sample max_length max_new_tokens num_return_sequences",  # the caller chooses these
        "early_stopping length_penalty diversity_penalty",  # of beam search, which is refused
        "bos_token_id pad_token_id decoder_start_token_id transformers_version chat_format",
        "output_* return_dict_in_generate remove_invalid_values renormalize_logits",
        "use_cache cache_* max_cache_len low_memory *compile* prefill_chunk_size",  # speed and memory
        "*assistant* target_lookbehind prompt_lookup_num_tokens max_matching_ngram_size",  # speculative decoding
    ]
)
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(["num_beams", "num_beam_groups", "typical_p", "encoder_repetition_penalty", "guidance_scale"], 1),
    **dict.fromkeys(["min_length", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "penalty_alpha"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "presence_penalty", "frequency_penalty"], 0),
    **dict.fromkeys(["token_healing", "use_mtp"], False),
    **{name: [] for name in ("begin_suppress_tokens", "bad_words_ids", "stop_strings")},
}
_BOUNDS: dict[str, tuple[float, float]] = {"min_new_tokens": (0, math.inf), "top_k": (0, math.inf), "top_p": (1e-9, 1)}
_BOUNDS |= {"temperature": (0, 1000), "repetition_penalty": (1e-3, 1e9), "min_p": (0, 1)}


@dataclass(frozen=True)
class GenerationConfig:
    """The settings that permlm follows. Each default changes nothing."""

    end_tokens: frozenset[int] = frozenset()
    suppress_tokens: frozenset[int] = frozenset()
    min_new_tokens: int = 0
    repetition_penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0

    @classmethod
    def of(cls, values: Mapping[str, Any], vocab_size: int) -> Self:
        settings = StrictSettings(values)

        def ids(key: str) -> frozenset[int]:
            listed = [found] if isinstance(found := settings.get(key), int) else found or []
            for token in listed:
                check_number(key, token, -math.inf)
            return frozenset(token for token in listed if 0 <= token < vocab_size)  # others are never generated

        with fields_of(Path(GENERATION_FILE)):
            numbers = {key: settings[key] for key in _BOUNDS if settings.get(key) is not None}
            for key, number in numbers.items():
                check_number(key, number, *_BOUNDS[key], whole=key in ("min_new_tokens", "top_k"))
            config = cls(ids("eos_token_id"), ids("suppress_tokens"), **numbers)
            refuse(settings.unfollowed(_HARMLESS, _NEUTRAL))
        return config


def read_generation_config(files: Folder, config: Mapping[str, Any]) -> dict[str, Any]:
    found = files.settings(GENERATION_FILE)
    if found is None:
        found = {key: value for key, value in config.items() if matches(key, f"eos_token_id {IN_MODEL_CONFIG}")}
    # `_from_model_config` would let transformers replace an export's settings with those of its config.json.
    return {key: value for key, value in found.items() if value is not None and not key.startswith("_")}
