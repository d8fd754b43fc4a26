"""The shape of a network."""

from dataclasses import dataclass, fields
from typing import Any, Literal, get_args, get_origin

from permlm.errors import SettingsError


@dataclass(frozen=True)
class NetworkConfig:
    """The sizes, and one field for each way in which families differ. The defaults are XLNet's."""

    vocab_size: int
    n_layers: int
    width: int
    n_heads: int
    head_width: int
    ff_width: int
    activation: Literal["relu", "gelu", "gelu_tanh"] = "gelu_tanh"
    norm_eps: float = 1e-12
    dropout: float = 0.0
    lm_head: bool = True
    family: str = "xlnet"  # says how the weights are named elsewhere; the mathematics never reads it

    # Positions are distances in attention, or rows of a table that are added to the tokens.
    positions: Literal["relative", "absolute"] = "relative"
    clamp_len: int | None = None  # relative: longer distances count as this one
    tied_biases: bool = False  # relative: all layers share one u, v and s
    max_positions: int = 512  # any other: the most tokens that it can read

    # Attention asks whether two tokens share a segment, or each segment's embedding is added to its tokens.
    segments: Literal["relative", "absolute"] = "relative"
    n_segments: int = 3

    # The query stream starts from a learned vector, or from the embedding of the token `mask_id`.
    query_start: Literal["learned", "mask"] = "learned"
    mask_id: int = 6

    embedding_norm: bool = False
    attention_bias: bool = False  # in the query, key, value and output projections
    activation_dropout: bool = True  # inside the feed-forward block
    output_dropout: bool = True  # after the last layer
    head_transform: bool = False  # a linear layer, the activation and a norm before the vocabulary

    def __post_init__(self) -> None:
        sizes = ["vocab_size", "n_layers", "width", "n_heads", "head_width", "ff_width", "max_positions"]
        for name in sizes if self.clamp_len is None else [*sizes, "clamp_len"]:
            value = getattr(self, name)
            is_size = type(value) is int and 0 < value < 2**31
            SettingsError.require(is_size, f"{name} must be a positive whole number, not {value!r}")
        for field in fields(self):
            if get_origin(field.type) is Literal:
                value = getattr(self, field.name)
                SettingsError.require(value in get_args(field.type), f"unknown {field.name} {value!r}")
        SettingsError.require(self.n_layers <= 1000, f"n_layers must be at most 1000, not {self.n_layers}")
        SettingsError.require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, not {self.dropout}")
        SettingsError.require(self.norm_eps > 0, f"norm_eps must be above 0, not {self.norm_eps}")
        if self.relative:
            SettingsError.require(self.width % 2 == 0, f"relative positions need an even width, not {self.width}")
        SettingsError.require(
            self.relative == (self.segments == "relative"), "relative segments and positions go together"
        )
        if self.query_start == "mask":
            SettingsError.require(
                0 <= self.mask_id < self.vocab_size, f"mask_id {self.mask_id} is outside the vocabulary"
            )

    @property
    def relative(self) -> bool:
        return self.positions == "relative"

    @property
    def position_limit(self) -> int | None:
        """The most tokens that the network can read at once. Distances have no limit."""
        return None if self.relative else self.max_positions

    @property
    def supports_memory(self) -> bool:
        """Memory and reversed rows need states that do not say where in the text they were made."""
        return self.relative

    @property
    def has_segments(self) -> bool:
        return self.segments == "relative" or self.n_segments > 1


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"n_layers": 2, "width": 128, "n_heads": 4, "head_width": 32, "ff_width": 512, "activation": "relu"},
    "small": {"n_layers": 4, "width": 256, "n_heads": 4, "head_width": 64, "ff_width": 1024, "activation": "gelu"},
    "base": {"n_layers": 12, "width": 768, "n_heads": 12, "head_width": 64, "ff_width": 3072, "activation": "gelu"},
    "large": {"n_layers": 24, "width": 1024, "n_heads": 16, "head_width": 64, "ff_width": 4096, "activation": "gelu"},
}
