"""GPT-2 as transformers stores it."""

from typing import Any, ClassVar

from torch import Tensor

from permlm.formats.families.decoder import DecoderFamily
from permlm.formats.families.family import Settings, require_settings
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig


def _turned(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Its layers store their matrices as [in, out]."""
    matrices = ("c_attn.weight", "c_proj.weight", "c_fc.weight")
    return {name: x.T if name.endswith(matrices) and x.ndim == 2 else x for name, x in tensors.items()}


class Gpt2(DecoderFamily):
    model_type = "gpt2"
    architecture: ClassVar = DecoderFamily.architecture | {
        "positions": "absolute",
        "attention_bias": True,
        "attention_output_bias": True,
    }
    tokenizer_class = "GPT2Tokenizer"
    # The summary is that of a head for choices, which is left out. transformers no longer reads the last three.
    harmless_settings = "is_decoder reorder_and_upcast_attn summary_* n_ctx n_special predict_special_tokens"
    harmless_tensors = "*.attn.bias *.attn.masked_bias multiple_choice_head.*"  # the first two are its causal mask
    class_prefix = "GPT2"
    lm_class = "GPT2LMHeadModel"
    body = "transformer"
    fused: ClassVar = {"c_attn": 3}
    turns_matrices = True
    body_names: ClassVar = {
        "embeddings.tokens": "wte",
        "embeddings.positions": "wpe",
        "layers.{}.attention_norm": "h.{}.ln_1",
        "layers.{}.attention.query": "h.{}.attn.c_attn#0",
        "layers.{}.attention.key": "h.{}.attn.c_attn#1",
        "layers.{}.attention.value": "h.{}.attn.c_attn#2",
        "layers.{}.attention.output": "h.{}.attn.c_proj",
        "layers.{}.output_norm": "h.{}.ln_2",
        "layers.{}.expand": "h.{}.mlp.c_fc",
        "layers.{}.contract": "h.{}.mlp.c_proj",
        "final_norm": "ln_f",
    }
    sizes: ClassVar = {
        "vocab_size": "vocab_size",
        "n_layers": "n_layer",
        "width": "n_embd",
        "n_heads": "n_head",
        "max_positions": "n_positions",
    }
    optional: ClassVar = {
        "norm_eps": ("layer_norm_epsilon", 1e-5),
        "dropout": ("resid_pdrop", 0.1),
        "tied_output": ("tie_word_embeddings", True),
    }
    activation = ("activation_function", "gelu_new")

    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        require_settings(settings, {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False})
        return {"ff_width": settings.get("n_inner") or 4 * fields["width"]}

    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        return {"n_inner": config.ff_width, "embd_pdrop": config.dropout, "attn_pdrop": config.dropout}

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        return super().head_names(head) | ({"task.output": "classifier"} if head.kind == "token" else {})

    def split(self, tensors: dict[str, Tensor], architecture: str) -> dict[str, Tensor]:
        return super().split(_turned(tensors), architecture)

    def join(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return _turned(super().join(tensors))
