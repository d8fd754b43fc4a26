"""Qwen as transformers stores it: Llama with biases on q, k and v, and perhaps windows in its upper layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from permlm.formats.families.family import Settings, read_local_layers, require_settings, write_layer_types
from permlm.formats.families.llama import Llama
from permlm.model.config import NetworkConfig


class Qwen2(Llama):
    model_type = "qwen2"
    architecture: ClassVar = Llama.architecture | {"attention_bias": True}
    tokenizer_class = "Qwen2Tokenizer"
    harmless_settings = f"{Llama.harmless_settings} max_window_layers layer_types"  # both are read if it has windows
    class_prefix = "Qwen2"
    lm_class = "Qwen2ForCausalLM"
    switches: ClassVar = {}

    def read_window(self, settings: Settings, n_layers: int) -> dict[str, Any]:
        require_settings(settings, {"use_mrope": False})
        window = settings.get("sliding_window", 4096)  # which counts the token itself
        if not (settings.get("use_sliding_window") and window):
            return {}
        layers: Sequence[int] = range(settings.get("max_window_layers", 28), n_layers)
        if settings.get("layer_types"):
            layers = read_local_layers(settings["layer_types"], n_layers)
        return {"local_layers": layers, "local_window": window - 1}

    def write_window(self, config: NetworkConfig) -> dict[str, Any]:
        if config.local_window is None:
            return {"use_sliding_window": False}
        return {
            "use_sliding_window": True,
            "sliding_window": config.local_window + 1,
            "layer_types": write_layer_types(config),
        }


class Qwen3(Qwen2):
    """It has a norm on each head's q and k, in place of the biases."""

    model_type = "qwen3"
    architecture: ClassVar = Llama.architecture | {"query_key_norm": True}
    class_prefix = "Qwen3"
    lm_class = "Qwen3ForCausalLM"
    body_names: ClassVar = Llama.body_names | {
        "layers.{}.attention.query_norm": "layers.{}.self_attn.q_norm",
        "layers.{}.attention.key_norm": "layers.{}.self_attn.k_norm",
    }
    switches: ClassVar = {"attention_bias": "attention_bias", "attention_output_bias": "attention_bias"}
    default_head_width = 128
