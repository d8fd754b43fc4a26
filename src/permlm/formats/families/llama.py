"""Llama, SmolLM2 among them, as transformers stores it."""

from typing import Any, ClassVar

from permlm.formats.families.decoder import DecoderFamily
from permlm.formats.families.family import HEAD_CLASSES, Settings, require_settings
from permlm.formats.families.rotary import read_rotary, write_scaling
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig


class Llama(DecoderFamily):
    model_type = "llama"
    architecture: ClassVar = DecoderFamily.architecture | {
        "positions": "rotary",
        "norm": "rms",
        "gated": True,
        "ff_bias": False,
    }
    finetuning_dropout = 0.0
    tokenizer_class = "LlamaTokenizer"
    # Where a family does not heed a switch for biases, any bias is refused as a tensor.
    harmless_settings = "is_decoder is_llama_config pretraining_tp attention_bias mlp_bias"
    harmless_tensors = "*.rotary_emb.inv_freq"  # transformers works them out again
    class_prefix = "Llama"
    lm_class = "LlamaForCausalLM"
    body = "model"
    body_names: ClassVar = {
        "embeddings.tokens": "embed_tokens",
        "layers.{}.attention_norm": "layers.{}.input_layernorm",
        "layers.{}.attention.query": "layers.{}.self_attn.q_proj",
        "layers.{}.attention.key": "layers.{}.self_attn.k_proj",
        "layers.{}.attention.value": "layers.{}.self_attn.v_proj",
        "layers.{}.attention.output": "layers.{}.self_attn.o_proj",
        "layers.{}.output_norm": "layers.{}.post_attention_layernorm",
        "layers.{}.gate": "layers.{}.mlp.gate_proj",
        "layers.{}.expand": "layers.{}.mlp.up_proj",
        "layers.{}.contract": "layers.{}.mlp.down_proj",
        "final_norm": "norm",
    }
    optional: ClassVar = {"norm_eps": ("rms_norm_eps", 1e-6), "tied_output": ("tie_word_embeddings", False)}
    activation = ("hidden_act", "silu")
    # From our fields to those of their settings that this family heeds. All are false by default.
    switches: ClassVar[dict[str, str]] = {
        "attention_bias": "attention_bias",
        "attention_output_bias": "attention_bias",
        "ff_bias": "mlp_bias",
    }
    default_head_width: ClassVar[int | None] = None
    span_body: ClassVar = "transformer"  # the name of the body under a head for questions

    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        require_settings(settings, {"partial_rotary_factor": 1.0, "rope_interleaved": False})
        given = settings.get("rope_parameters"), settings.get("rope_scaling"), settings.get("rope_theta", 10_000)
        base, scaling = read_rotary(*given, fields["max_positions"])
        return {ours: bool(settings.get(theirs)) for ours, theirs in self.switches.items()} | {
            **self.read_window(settings, min(fields["n_layers"], 1001)),
            "head_width": settings.get("head_dim") or self.default_head_width or fields["head_width"],
            "n_key_heads": settings.get("num_key_value_heads"),
            "rotary_base": base,
            "rotary_scaling": scaling,
        }

    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        return {theirs: getattr(config, ours) for ours, theirs in self.switches.items()} | {
            **self.write_window(config),
            "head_dim": config.head_width,
            "num_key_value_heads": config.n_key_heads or config.n_heads,
            "rope_theta": config.rotary_base,
            **write_scaling(config.rotary_scaling),
        }

    def read_window(self, settings: Settings, n_layers: int) -> dict[str, Any]:
        return {}

    def write_window(self, config: NetworkConfig) -> dict[str, Any]:
        return {}

    def body_of(self, architecture: str) -> str:
        return self.span_body if architecture.endswith(HEAD_CLASSES["span"]) else self.body
