"""BERT as transformers stores it."""

from typing import Any, ClassVar

from permlm.engine.provenance import Pretraining
from permlm.formats.families.family import SIMPLE_SPAN_HEAD, Family, Settings, require_settings
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig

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
    optional: ClassVar = {
        "norm_eps": ("layer_norm_eps", 1e-12),
        "dropout": ("hidden_dropout_prob", 0.1),
        "n_segments": ("type_vocab_size", 2),
    }

    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        require_settings(settings, {"position_embedding_type": "absolute"})
        return {}

    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        return {"attention_probs_dropout_prob": config.dropout}

    def pretraining(self, config: NetworkConfig, settings: Settings) -> Pretraining:
        return Pretraining("mlm", seq_len=config.max_positions)

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        return SIMPLE_SPAN_HEAD | {"task.summary": f"{self.body}.pooler.dense", "task.output": "classifier"}
