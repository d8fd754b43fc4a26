"""What is known of how a model was made, as far as using it depends on that."""

from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor, nn

from permlm.errors import FormatError
from permlm.model.objectives import objective_named

DENSE_ACTIVATIONS = {kind.__name__: kind for kind in (nn.Identity, nn.Tanh, nn.ReLU, nn.GELU, nn.Sigmoid)}


@dataclass(frozen=True)
class Pretraining:
    """How the weights were pretrained, as far as using them depends on it."""

    objective: str = "plm"
    seq_len: int = 512
    mem_len: int = 0
    text_end: int | None = None  # the token that it has learned to expect between texts; None for foreign weights
    earlier_seq_len: int = 0  # the longest window of the pretraining that --init continued

    @property
    def longest_seq_len(self) -> int:
        return max(self.seq_len, self.earlier_seq_len)

    def __post_init__(self) -> None:
        objective_named(self.objective)
        FormatError.require(self.seq_len > 0 and self.mem_len >= 0, "seq_len must be above 0, and mem_len at least 0")


@dataclass(frozen=True)
class Base:
    """The model that adapters were trained over."""

    name: str  # on the Hugging Face hub, or an absolute path
    sha256: str  # of its weights
    rank: int  # of the adapters
    revision: str | None = None


@dataclass(frozen=True)
class Embedding:
    """How a text becomes one vector. A sentence-transformers model has its own settings."""

    pooling: str = "mean"
    normalise: bool = False
    max_tokens: int | None = None  # after which a text is cut, counting [CLS] and [SEP]
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None  # of the prompt that goes before every text
    include_prompt: bool = True  # whether the prompt's tokens are pooled with the text's
    similarity: str | None = None  # how vectors are meant to be compared
    unfollowed: list[str] = field(default_factory=list)  # the model's settings that permlm lacks
    dense: list[str] = field(default_factory=list)  # the activation of each linear layer that follows the pooling
    dense_weights: dict[str, Tensor] = field(default_factory=dict, compare=False)  # "0.weight", "0.bias", "1.weight", …

    def described(self) -> dict[str, Any]:
        """All but the weights, for a JSON file."""
        return {own.name: getattr(self, own.name) for own in fields(self) if own.compare}

    @property
    def prompt(self) -> str:
        return self.prompts.get(self.default_prompt_name or "") or ""

    def __post_init__(self) -> None:
        FormatError.require(self.pooling in ("mean", "cls", "max"), f"unknown pooling {self.pooling!r}")
        FormatError.require(self.max_tokens is None or self.max_tokens > 0, "max_seq_length must be above 0")
        FormatError.require(set(self.dense) <= DENSE_ACTIVATIONS.keys(), f"unknown activation among {self.dense}")
        has_prompt = self.default_prompt_name in (None, *self.prompts) and isinstance(self.prompt, str)
        FormatError.require(has_prompt, f"default_prompt_name {self.default_prompt_name!r} names none of the prompts")
