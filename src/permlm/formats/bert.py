"""BERT, RoBERTa and DistilBERT as transformers stores them. All three fit the absolute-position network exactly."""

from dataclasses import replace
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from permlm.errors import require
from permlm.formats.family import ACTIVATION_NAMES, SIMPLE_SPAN_HEAD, Family, read_activation, require_settings
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig
from permlm.text.tokenizer import Tokenizer

_EMBEDDINGS = {
    "embeddings.tokens": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.segments": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
}


class Bert(Family):
    model_type = "bert"
    class_prefix = "Bert"
    lm_class = "BertForMaskedLM"
    body = "bert"
    output_matrix = "cls.predictions.decoder.weight"
    body_names: ClassVar = _EMBEDDINGS | {
        "layers.{}.attention.query": "encoder.layer.{}.attention.self.query",
        "layers.{}.attention.key": "encoder.layer.{}.attention.self.key",
        "layers.{}.attention.value": "encoder.layer.{}.attention.self.value",
        "layers.{}.attention.output": "encoder.layer.{}.attention.output.dense",
        "layers.{}.attention_norm": "encoder.layer.{}.attention.output.LayerNorm",
        "layers.{}.expand": "encoder.layer.{}.intermediate.dense",
        "layers.{}.contract": "encoder.layer.{}.output.dense",
        "layers.{}.output_norm": "encoder.layer.{}.output.LayerNorm",
    }
    lm_names: ClassVar = {
        "head.bias": "cls.predictions.bias",
        "head.transform": "cls.predictions.transform.dense",
        "head.norm": "cls.predictions.transform.LayerNorm",
    }
    keys: ClassVar = {
        "n_layers": "num_hidden_layers",
        "width": "hidden_size",
        "n_heads": "num_attention_heads",
        "ff_width": "intermediate_size",
        "max_positions": "max_position_embeddings",
    }
    activation_key: ClassVar = "hidden_act"
    dropout_keys: ClassVar = ("hidden_dropout_prob", "attention_probs_dropout_prob")

    def read_config(self, settings: dict[str, Any], tokenizer: Tokenizer, lm_head: bool) -> NetworkConfig:
        supported = {"position_embedding_type": "absolute", "is_decoder": False, "add_cross_attention": False}
        require_settings(settings, supported | {"pruned_heads": {}})
        sizes = {ours: settings[theirs] for ours, theirs in self.keys.items()}
        return NetworkConfig(
            **sizes,
            vocab_size=settings["vocab_size"],
            head_width=sizes["width"] // max(1, sizes["n_heads"]),
            activation=read_activation(settings, self.activation_key),
            norm_eps=settings.get("layer_norm_eps", 1e-12),
            dropout=settings.get(self.dropout_keys[0], 0.1),
            positions="absolute",
            n_segments=settings.get("type_vocab_size", 2),
            mask_id=min(tokenizer.special.mask, settings["vocab_size"] - 1),  # a tokenizer too large is named later
            lm_head=lm_head,
        )

    def write_config(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        if head and head.task == "qa":
            require(
                not head.end_given_start,
                f"its {self.class_prefix} has no head whose end depends on the start (train with --span-head bert)",
            )
        elif head and head.task != "tag":
            require(head.summary == "first", f"its {self.class_prefix} has no '{head.summary}' summary, only 'first'")
        settings = {theirs: getattr(config, ours) for ours, theirs in self.keys.items()}
        settings |= dict.fromkeys(self.dropout_keys, config.dropout)
        settings |= {"type_vocab_size": config.n_segments, "layer_norm_eps": config.norm_eps}
        return settings | {self.activation_key: ACTIVATION_NAMES[config.activation]}

    def head_style(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"summary": "first"}

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        return SIMPLE_SPAN_HEAD | {"task.summary": f"{self.body}.pooler.dense", "task.output": "classifier"}


class Roberta(Bert):
    """Its positions count from 2: the first two rows of its table belong to padding."""

    model_type = "roberta"
    class_prefix = "Roberta"
    lm_class = "RobertaForMaskedLM"
    body = "roberta"
    output_matrix = "lm_head.decoder.weight"
    lm_names: ClassVar = {
        "head.bias": "lm_head.bias",
        "head.transform": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
    }

    def read_config(self, settings: dict[str, Any], tokenizer: Tokenizer, lm_head: bool) -> NetworkConfig:
        # Its language-model head always uses GELU, whatever the layers use.
        require_settings(settings, {"pad_token_id": 1} | ({"hidden_act": "gelu"} if lm_head else {}))
        config = super().read_config(settings, tokenizer, lm_head)
        return replace(config, max_positions=config.max_positions - 2)

    def write_config(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        return super().write_config(config, head) | {"max_position_embeddings": config.max_positions + 2}

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        if head.task in ("classify", "regress"):
            return {"task.summary": "classifier.dense", "task.output": "classifier.out_proj"}
        return super().head_names(head)

    def their_shape(self, name: str, shape: tuple[int, ...], config: NetworkConfig) -> tuple[int, ...]:
        return (shape[0] + 2, shape[1]) if ".positions." in name else shape

    def to_ours(self, name: str, tensor: Tensor) -> Tensor:
        return tensor[2:] if ".positions." in name else tensor

    def to_theirs(self, name: str, tensor: Tensor, config: NetworkConfig) -> Tensor:
        return F.pad(tensor, (0, 0, 2, 0)) if ".positions." in name else tensor


class DistilBert(Bert):
    model_type = "distilbert"
    class_prefix = "DistilBert"
    lm_class = "DistilBertForMaskedLM"
    body = "distilbert"
    output_matrix = "vocab_projector.weight"
    body_names: ClassVar = _EMBEDDINGS | {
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
    keys: ClassVar = Bert.keys | {
        "n_layers": "n_layers",
        "width": "dim",
        "n_heads": "n_heads",
        "ff_width": "hidden_dim",
    }
    activation_key: ClassVar = "activation"
    dropout_keys: ClassVar = ("dropout", "attention_dropout")

    def read_config(self, settings: dict[str, Any], tokenizer: Tokenizer, lm_head: bool) -> NetworkConfig:
        return replace(super().read_config(settings, tokenizer, lm_head), n_segments=0, norm_eps=1e-12)

    def head_style(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"summary": "first", "summary_activation": "relu"}

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        return super().head_names(head) | {"task.summary": "pre_classifier"}
