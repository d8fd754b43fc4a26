"""ModernBERT as transformers stores it: rotary positions, and a local window in two layers of three."""

from typing import Any, ClassVar

from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.formats.families.family import (
    ACTIVATION_NAMES,
    Family,
    Settings,
    read_local_layers,
    require_settings,
    write_layer_types,
)
from permlm.formats.families.rotary import read_rotary
from permlm.formats.strict import StrictSettings, refuse
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig


class ModernBert(Family):
    model_type = "modernbert"
    architecture: ClassVar = {
        "positions": "rotary",
        "segments": "absolute",
        "n_segments": 0,
        "query_start": "mask",
        "norm_first": True,
        "embedding_norm": True,
        "gated": True,
        "activation_dropout": False,
        "output_dropout": False,
        "head_transform": True,
    }
    head_style: ClassVar = {"summary": "mean", "pooler": False, "transform": True}
    summaries = ("first", "mean")
    finetuning_dropout = 0.0
    tokenizer_class = "PreTrainedTokenizerFast"
    harmless_settings = " ".join(
        [
            "classifier_pooling",  # read with the head
            "position_embedding_type layer_norm_eps",  # published, but never read by transformers
            "deterministic_flash_attn reference_compile repad_logits_with_grad sparse_pred*",  # these affect only speed
        ]
    )
    class_prefix = "ModernBert"
    lm_class = "ModernBertForMaskedLM"
    body = "model"
    output_matrix = "decoder.weight"
    fused: ClassVar = {"Wqkv": 3, "Wi": 2}
    span_output = "classifier"
    body_names: ClassVar = {
        "embeddings.tokens": "embeddings.tok_embeddings",
        "embeddings.norm": "embeddings.norm",
        "layers.{}.attention_norm": "layers.{}.attn_norm",
        "layers.{}.attention.query": "layers.{}.attn.Wqkv#0",
        "layers.{}.attention.key": "layers.{}.attn.Wqkv#1",
        "layers.{}.attention.value": "layers.{}.attn.Wqkv#2",
        "layers.{}.attention.output": "layers.{}.attn.Wo",
        "layers.{}.output_norm": "layers.{}.mlp_norm",
        "layers.{}.gate": "layers.{}.mlp.Wi#0",
        "layers.{}.expand": "layers.{}.mlp.Wi#1",
        "layers.{}.contract": "layers.{}.mlp.Wo",
        "final_norm": "final_norm",
    }
    lm_names: ClassVar = {
        "head.bias": "decoder.bias",
        "head.output": "decoder",
        "head.transform": "head.dense",
        "head.norm": "head.norm",
    }
    optional: ClassVar = {
        "norm_eps": ("norm_eps", 1e-5),
        "norm_bias": ("norm_bias", False),
        "attention_bias": ("attention_bias", False),
        "attention_output_bias": ("attention_bias", False),
        "ff_bias": ("mlp_bias", False),
        "head_transform_bias": ("classifier_bias", False),
        "head_bias": ("decoder_bias", True),
        "tied_output": ("tie_word_embeddings", True),
        "dropout": ("mlp_dropout", 0.0),
    }
    activation = ("hidden_activation", "gelu")

    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        require_settings(settings, {"classifier_activation": settings.get("hidden_activation", "gelu")})
        require_settings(settings, {"causal_mask": False})
        n_layers, every = min(fields["n_layers"], 1001), settings.get("global_attn_every_n_layers", 3)
        kinds = settings.get("layer_types") or [
            "sliding_attention" if n % every else "full_attention" for n in range(n_layers)
        ]
        rotary, scaling = settings.get("rope_parameters") or {}, settings.get("rope_scaling")
        refuse(StrictSettings(rotary).unfollowed("full_attention sliding_attention"))
        far, _ = read_rotary(rotary.get("full_attention"), scaling, settings.get("global_rope_theta", 160_000))
        near, _ = read_rotary(rotary.get("sliding_attention"), scaling, settings.get("local_rope_theta", 10_000) or far)
        return {
            "rotary_base": far,
            "local_rotary_base": near,
            "local_layers": read_local_layers(kinds, n_layers),
            "local_window": settings.get("local_attention", 128) // 2,
        }

    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        bases = {"full_attention": config.rotary_base, "sliding_attention": config.local_rotary_base}
        return {
            "classifier_activation": ACTIVATION_NAMES[config.activation],
            "rope_parameters": {kind: {"rope_type": "default", "rope_theta": base} for kind, base in bases.items()},
            "global_rope_theta": config.rotary_base,
            "local_rope_theta": config.local_rotary_base,
            "layer_types": write_layer_types(config),
            "local_attention": 2 * (config.local_window or 0),
            "classifier_pooling": "cls" if head and head.summary == "first" else "mean",
        }

    def write_extras(self, model: Model, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        special = model.tokenizer.special
        settings |= dict.fromkeys(["bos_token_id", "cls_token_id"], special.cls)
        settings |= dict.fromkeys(["eos_token_id", "sep_token_id"], special.sep)

    def pretraining(self, config: NetworkConfig, settings: Settings) -> Pretraining:
        return Pretraining("mlm", seq_len=min(config.max_positions, 512))

    def has_lm_head(self, tensors: dict[str, Tensor]) -> bool:
        return any(name.startswith("decoder.") for name in tensors)  # every task's head has the transform too

    def read_head_style(self, settings: Settings) -> dict[str, Any]:
        return self.head_style | {"summary": "mean" if settings.get("classifier_pooling") == "mean" else "first"}

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        outputs = {"task.output": "classifier", "task.start": "classifier#0", "task.end": "classifier#1"}
        return outputs | {"task.transform": "head.dense", "task.norm": "head.norm"}
