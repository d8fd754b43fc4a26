"""DistilBERT as transformers stores it: BERT without segments."""

from typing import Any, ClassVar

from permlm.formats.families.bert import EMBEDDING_NAMES, Bert
from permlm.formats.families.family import Settings
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig


class DistilBert(Bert):
    model_type = "distilbert"
    architecture: ClassVar = Bert.architecture | {"n_segments": 0}
    head_style: ClassVar = {"summary": "first", "summary_activation": "relu"}
    harmless_settings = "sinusoidal_pos_embds tie_weights_"  # the sinusoids are among the weights
    class_prefix = "DistilBert"
    lm_class = "DistilBertForMaskedLM"
    body = "distilbert"
    output_matrix = "vocab_projector.weight"
    body_names: ClassVar = EMBEDDING_NAMES | {
        "layers.{}.attention.query": "transformer.layer.{}.attention.q_lin",
        "layers.{}.attention.key": "transformer.layer.{}.attention.k_lin",
        "layers.{}.attention.value": "transformer.layer.{}.attention.v_lin",
        "layers.{}.attention.output": "transformer.layer.{}.attention.out_lin",
        "layers.{}.attention_norm": "transformer.layer.{}.sa_layer_norm",
        "layers.{}.expand": "transformer.layer.{}.ffn.lin1",
        "layers.{}.contract": "transformer.layer.{}.ffn.lin2",
        "layers.{}.output_norm": "transformer.layer.{}.output_layer_norm",
    }
    lm_names: ClassVar = {
        "head.bias": "vocab_projector.bias",
        "head.transform": "vocab_transform",
        "head.norm": "vocab_layer_norm",
    }
    sizes: ClassVar = Bert.sizes | {
        "n_layers": "n_layers",
        "width": "dim",
        "n_heads": "n_heads",
        "ff_width": "hidden_dim",
    }
    optional: ClassVar = Bert.optional | {"dropout": ("dropout", 0.1)}
    activation = ("activation", "gelu")

    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        return super().read_other_settings(settings, fields) | {"n_segments": 0, "norm_eps": 1e-12}

    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        return {"attention_dropout": config.dropout}

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        return super().head_names(head) | {"task.summary": "pre_classifier"}
