"""RoBERTa and XLM-R as transformers stores them."""

from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from permlm.engine.model import Model
from permlm.formats.families.bert import Bert
from permlm.formats.families.family import Settings, require_settings
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig


class Roberta(Bert):
    """Its positions count from 2: the first two rows of its table belong to padding."""

    model_type = "roberta"
    tokenizer_class = "RobertaTokenizer"
    class_prefix = "Roberta"
    lm_class = "RobertaForMaskedLM"
    body = "roberta"
    output_matrix = "lm_head.decoder.weight"
    lm_names: ClassVar = {
        "head.bias": "lm_head.bias",
        "head.transform": "lm_head.dense",
        "head.norm": "lm_head.layer_norm",
    }

    def read_other_settings(self, settings: Settings, fields: Settings) -> dict[str, Any]:
        # Its language-model head always uses GELU, whatever the layers use.
        require_settings(settings, {"pad_token_id": 1} | ({"hidden_act": "gelu"} if fields["lm_head"] else {}))
        return super().read_other_settings(settings, fields) | {"max_positions": fields["max_positions"] - 2}

    def write_other_settings(self, config: NetworkConfig, head: HeadConfig | None) -> dict[str, Any]:
        return super().write_other_settings(config, head) | {"max_position_embeddings": config.max_positions + 2}

    def write_extras(self, model: Model, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        settings["pad_token_id"] = 1  # whatever the tokenizer pads with: transformers counts positions from it

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        if head.kind == "sequence":
            return {"task.summary": "classifier.dense", "task.output": "classifier.out_proj"}
        return super().head_names(head)

    def their_shape(self, name: str, shape: tuple[int, ...], config: NetworkConfig) -> tuple[int, ...]:
        return (shape[0] + 2, shape[1]) if ".positions." in name else shape

    def to_ours(self, name: str, tensor: Tensor) -> Tensor:
        return tensor[2:] if ".positions." in name else tensor

    def to_theirs(self, name: str, tensor: Tensor, config: NetworkConfig) -> Tensor:
        return F.pad(tensor, (0, 0, 2, 0)) if ".positions." in name else tensor


class XlmRoberta(Roberta):
    """The same network, with a multilingual vocabulary."""

    model_type = "xlm-roberta"
    tokenizer_class = "XLMRobertaTokenizer"
    class_prefix = "XLMRoberta"
    lm_class = "XLMRobertaForMaskedLM"
