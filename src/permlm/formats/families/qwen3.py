"""Qwen3 as transformers stores it: Qwen2 with a norm on each head's q and k, in place of the biases."""

from typing import ClassVar

from permlm.formats.families.llama import Llama
from permlm.formats.families.qwen2 import Qwen2


class Qwen3(Qwen2):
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
