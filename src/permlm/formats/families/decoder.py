"""What the decoders share: they read from left to right, and score a text by its last token."""

from typing import Any, ClassVar

from torch import Tensor

from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.errors import UnsupportedError
from permlm.formats.families.family import SIMPLE_SPAN_HEAD, Family, Settings
from permlm.model.config import NetworkConfig
from permlm.model.heads import HeadConfig


class DecoderFamily(Family):
    architecture: ClassVar[dict[str, Any]] = {
        "causal": True,
        "segments": "absolute",
        "n_segments": 0,
        "query_start": "mask",  # which takes no weight of its own; it is unused until the decoder is converted
        "norm_first": True,
        "activation_dropout": False,
        "output_dropout": False,
        "head_bias": False,
    }
    head_style: ClassVar = {"summary": "last", "pooler": False, "output_bias": False}
    summaries = ("last",)
    output_matrix = "lm_head.weight"
    lm_names: ClassVar = {"head.output": "lm_head"}

    def require_head(self, head: HeadConfig) -> None:
        super().require_head(head)
        UnsupportedError.require(head.kind != "choice", f"its {self.class_prefix} has no head for choices")

    def write_extras(self, model: Model, settings: dict[str, Any], tensors: dict[str, Tensor]) -> None:
        special = model.tokenizer.special
        settings |= {
            "bos_token_id": special.cls,
            "eos_token_id": model.generation_config.get("eos_token_id", special.sep),
        }

    def pretraining(self, config: NetworkConfig, settings: Settings) -> Pretraining:
        return Pretraining("clm", seq_len=min(config.max_positions, 512))

    def head_names(self, head: HeadConfig) -> dict[str, str]:
        return SIMPLE_SPAN_HEAD | {"task.output": "score"}
