"""XLNet as transformers stores it."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.errors import UnsupportedError
from permlm.formats.families.family import SIMPLE_SPAN_HEAD, Family, Settings, require_settings
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig


def refuse_other_mathematics(settings: Settings) -> None:
    require_settings(settings, {"attn_type": "bi", "bi_data": False, "same_length": False})


def _is_projection(name: str) -> bool:
    return ".attention." in name and name.endswith(".weight")


class XLNet(Family):
    model_type = "xlnet"
    architecture: ClassVar = {}  # the defaults
    pads_left = True
    tokenizer_class = "XLNetTokenizer"
    # The summary is read with the head, and the rest concerns memory and the search for answers. Each layer's biases
    # are stored, whether or not they were tied.
    harmless_settings = "summary_* mem_len reuse_len use_mems_* start_n_top end_n_top untie_r n_token"
    harmless_tensors = "*.mask_emb"  # unused without a language-model head
    class_prefix = "XLNet"
    lm_class = "XLNetLMHeadModel"
    body = "transformer"
    output_matrix = "lm_loss.weight"
    body_names: ClassVar = {
        "embeddings.tokens": "word_embedding",
        "embeddings.query_start": "mask_emb",
        "layers.{}.attention.query.weight": "layer.{}.rel_attn.q",
        "layers.{}.attention.key.weight": "layer.{}.rel_attn.k",
        "layers.{}.attention.value.weight": "layer.{}.rel_attn.v",
        "layers.{}.attention.output.weight": "layer.{}.rel_attn.o",
        "layers.{}.attention.distance.weight": "layer.{}.rel_attn.r",
        "layers.{}.attention.biases.content": "layer.{}.rel_attn.r_w_bias",
        "layers.{}.attention.biases.position": "layer.{}.rel_attn.r_r_bias",
        "layers.{}.attention.biases.segment": "layer.{}.rel_attn.r_s_bias",
        "layers.{}.attention.segment_keys": "layer.{}.rel_attn.seg_embed",
        "layers.{}.attention_norm": "layer.{}.rel_attn.layer_norm",
        "layers.{}.expand": "layer.{}.ff.layer_1",
        "layers.{}.contract": "layer.{}.ff.layer_2",
        "layers.{}.output_norm": "layer.{}.ff.layer_norm",
    }
    lm_names: ClassVar = {"head.bias": "lm_loss.bias"}
    sizes: ClassVar = {"n_layers": "n_layer", "width": "d_model", "n_heads": "n_head", "ff_width": "d_inner"}
    optional: ClassVar = {"norm_eps": ("layer_norm_eps", 1e-12), "dropout": ("dropout", 0.1)}
    activation = ("ff_activation", "gelu")

    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        refuse_other_mathematics(settings)
        clamp_len = settings.get("clamp_len") or -1
        return {
            "vocab_size": settings.get("vocab_size") or settings["n_token"],
            "head_width": settings.get("d_head") or fields["head_width"],
            "clamp_len": clamp_len if clamp_len > 0 else None,
        }

    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        summary = head.summary if head else "last"
        return {"d_head": config.head_width, "clamp_len": config.clamp_len or -1, "summary_type": summary}

    def require_head(self, head: HeadConfig) -> None:
        UnsupportedError.require(head.summary != "attention", "it does not implement the attention summary")

    def read_head_style(self, settings: Settings) -> dict[str, Any]:
        for key, value in {"summary_use_proj": True, "summary_activation": "tanh"}.items():
            require_settings({key: settings.get(key, value) or False}, {key: value})  # null switches each off
        return {"summary": {"cls_index": "last"}.get(summary := settings.get("summary_type", "last"), summary)}

    def pretraining(self, config: NetworkConfig, settings: Settings) -> Pretraining:
        return Pretraining("plm", mem_len=settings.get("mem_len") or 384)

    def head_class(self, head: HeadConfig) -> str:
        is_simple = head.kind == "span" and not head.end_given_start
        return super().head_class(head) + ("Simple" if is_simple else "")

    def write_extras(self, model: Model, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        config = model.network.config
        if model.pretraining.mem_len:
            settings["mem_len"] = model.pretraining.mem_len
        if not config.lm_head:
            tensors["transformer.mask_emb"] = torch.zeros(1, 1, config.width)  # unused

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        if head.kind == "token":
            return {"task.output": "classifier"}
        if head.kind != "span":
            return {"task.summary": "sequence_summary.summary", "task.output": "logits_proj"}
        if not head.end_given_start:
            return SIMPLE_SPAN_HEAD
        return {
            "task.start": "start_logits.dense",
            "task.end_hidden": "end_logits.dense_0",
            "task.end_norm": "end_logits.LayerNorm",
            "task.end": "end_logits.dense_1",
            "task.no_answer_hidden": "answer_class.dense_0",
            "task.no_answer": "answer_class.dense_1",
        }

    def their_shape(self, name: str, shape: tuple[int, ...], config: NetworkConfig) -> tuple[int, ...]:
        if _is_projection(name):
            return config.width, config.n_heads, config.head_width
        return (1, 1, *shape) if name.endswith("query_start") else shape

    def to_ours(self, name: str, tensor: Tensor) -> Tensor:
        if _is_projection(name):
            return tensor.flatten(1) if ".output." in name else tensor.flatten(1).T
        return tensor.flatten() if name.endswith("query_start") else tensor

    def to_theirs(self, name: str, tensor: Tensor, config: NetworkConfig) -> Tensor:
        turned = tensor.T if _is_projection(name) and ".output." not in name else tensor
        return turned.reshape(self.their_shape(name, tuple(tensor.shape), config))
