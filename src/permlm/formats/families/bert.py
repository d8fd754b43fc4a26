"""BERT as transformers stores it."""

from typing import Any, ClassVar

from permlm.engine.provenance import Pretraining
from permlm.formats.families.family import (
    ACTIVATION_NAMES,
    SIMPLE_SPAN_HEAD,
    USUAL_SIZES,
    Family,
    Settings,
    read_activation,
    require_plain_head,
    require_settings,
)
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig
from permlm.text.tokenizer import Tokenizer

EMBEDDING_NAMES = {
    "embeddings.tokens": "embeddings.word_embeddings",
    "embeddings.positions": "embeddings.position_embeddings",
    "embeddings.segments": "embeddings.token_type_embeddings",
    "embeddings.norm": "embeddings.LayerNorm",
}


class Bert(Family):
    model_type = "bert"
    architecture: ClassVar = {
        "positions": "absolute",
        "segments": "absolute",
        "query_start": "mask",
        "embedding_norm": True,
        "attention_bias": True,
        "attention_output_bias": True,
        "activation_dropout": False,
        "output_dropout": False,
        "head_transform": True,
    }
    head_style: ClassVar = {"summary": "first"}
    tokenizer_class = "BertTokenizer"
    harmless_settings = "directionality pooler_*"  # from the authors' code, which never read them
    harmless_tensors = "*.embeddings.position_ids *.embeddings.token_type_ids *.pooler.dense.* cls.seq_relationship.*"
    class_prefix = "Bert"
    lm_class = "BertForMaskedLM"
    body = "bert"
    output_matrix = "cls.predictions.decoder.weight"
    body_names: ClassVar = EMBEDDING_NAMES | {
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
    keys: ClassVar = USUAL_SIZES
    activation_key: ClassVar = "hidden_act"
    dropout_keys: ClassVar = ("hidden_dropout_prob", "attention_probs_dropout_prob")

    def read_config(self, settings: Settings, tokenizer: Tokenizer, lm_head: bool) -> NetworkConfig:
        require_settings(settings, {"position_embedding_type": "absolute"})
        sizes = {ours: settings[theirs] for ours, theirs in self.keys.items()}
        return self.config(
            **sizes,
            head_width=sizes["width"] // max(1, sizes["n_heads"]),
            activation=read_activation(settings, self.activation_key),
            norm_eps=settings.get("layer_norm_eps", 1e-12),
            dropout=settings.get(self.dropout_keys[0], 0.1),
            n_segments=settings.get("type_vocab_size", 2),
            mask_id=min(tokenizer.special.mask, settings["vocab_size"] - 1),  # a tokenizer too large is named later
            lm_head=lm_head,
        )

    def write_config(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        require_plain_head(head, self.class_prefix, "first")
        settings = {theirs: getattr(config, ours) for ours, theirs in self.keys.items()}
        settings |= dict.fromkeys(self.dropout_keys, config.dropout)
        settings |= {"type_vocab_size": config.n_segments, "layer_norm_eps": config.norm_eps}
        return settings | {self.activation_key: ACTIVATION_NAMES[config.activation]}

    def pretraining(self, config: NetworkConfig, settings: Settings) -> Pretraining:
        return Pretraining("mlm", seq_len=config.max_positions)

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        return SIMPLE_SPAN_HEAD | {"task.summary": f"{self.body}.pooler.dense", "task.output": "classifier"}
