"""Mistral as transformers stores it: Llama without biases, and perhaps a sliding window in every layer."""

from typing import Any, ClassVar

from permlm.formats.families.family import Settings
from permlm.formats.families.llama import Llama
from permlm.model.config import NetworkConfig


class Mistral(Llama):
    model_type = "mistral"
    tokenizer_class = "PreTrainedTokenizerFast"
    class_prefix = "Mistral"
    lm_class = "MistralForCausalLM"
    switches: ClassVar = {}
    span_body: ClassVar = "model"

    def read_window(self, settings: Settings, n_layers: int) -> dict[str, Any]:
        window = settings.get("sliding_window", 4096)  # which counts the token itself
        return {"local_layers": range(n_layers), "local_window": window - 1} if window else {}

    def write_window(self, config: NetworkConfig) -> dict[str, Any]:
        return {"sliding_window": None if config.local_window is None else config.local_window + 1}
