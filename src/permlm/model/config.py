"""The shape of a network, and the norms and activations that it can name."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, Literal, get_args, get_origin

from torch import nn

from permlm.errors import SettingsError
from permlm.model.rotary import RotaryScaling


@dataclass(frozen=True)
class NetworkConfig:
    """The sizes, and one field for each way in which families differ. The defaults are XLNet's."""

    vocab_size: int
    n_layers: int
    width: int
    n_heads: int
    head_width: int
    ff_width: int
    activation: Literal["relu", "gelu", "gelu_tanh", "silu"] = "gelu_tanh"
    norm_eps: float = 1e-12
    dropout: float = 0.0
    lm_head: bool = True
    family: str = "xlnet"  # says how the weights are named elsewhere; the mathematics never reads it

    # Positions are distances in attention, rows of a table that are added to the tokens, or rotations of q and k.
    positions: Literal["relative", "absolute", "rotary"] = "relative"
    clamp_len: int | None = None  # relative: longer distances count as this one
    tied_biases: bool = False  # relative: all layers share one u, v and s
    max_positions: int = 512  # absolute and rotary: the most tokens that the network can read
    rotary_base: float = 10_000.0
    rotary_scaling: RotaryScaling | None = None

    # In these layers, from 0, a query sees no key that is more than `local_window` positions away.
    local_layers: tuple[int, ...] = ()
    local_window: int | None = None
    local_rotary_base: float | None = None  # if those layers have their own

    # Attention asks whether two tokens share a segment, or each segment's embedding is added to its tokens.
    segments: Literal["relative", "absolute"] = "relative"
    n_segments: int = 3

    # The query stream starts from a learned vector, from the embedding of the token `mask_id`, or from the token
    # on its left.
    query_start: Literal["learned", "mask", "left"] = "learned"
    mask_id: int = 6
    placeholders: bool = False  # a mask token stands in each gap that has known text after it
    right_gate: bool = False  # each head learns a score for all keys on its query's right
    causal: bool = False  # a batch without ranks is read from left to right, and not all at once

    norm: Literal["layer", "rms"] = "layer"
    norm_bias: bool = True
    norm_first: bool = False  # each block normalises its input and not its sum, and one more norm ends the stack
    embedding_norm: bool = False  # with `norm_first`, it also serves as the first attention's norm

    n_key_heads: int | None = None  # if several query heads share each key and value head
    attention_bias: bool = False  # in the query, key and value projections
    attention_output_bias: bool = False
    query_key_norm: bool = False  # each head's q and k are normalised
    gated: bool = False  # the feed-forward block multiplies its activations by a second projection
    ff_bias: bool = True
    activation_dropout: bool = True  # inside the feed-forward block
    output_dropout: bool = True  # after the last layer

    head_transform: bool = False  # a linear layer, the activation and a norm before the vocabulary
    head_transform_bias: bool = True
    head_bias: bool = True
    tied_output: bool = True  # the output matrix is the token embedding

    def __post_init__(self) -> None:
        sizes = ["vocab_size", "n_layers", "width", "n_heads", "head_width", "ff_width", "max_positions"]
        sizes += [name for name in ("clamp_len", "n_key_heads") if getattr(self, name) is not None]
        object.__setattr__(self, "local_layers", tuple(self.local_layers))  # JSON has only lists and dicts
        if isinstance(self.rotary_scaling, dict):
            object.__setattr__(self, "rotary_scaling", RotaryScaling(**self.rotary_scaling))
        for name in sizes:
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
        if self.positions == "rotary":
            SettingsError.require(self.head_width % 2 == 0, "rotary positions need an even head width")
            bases = [self.rotary_base, self.local_rotary_base or 1]
            SettingsError.require(all(base > 0 for base in bases), "the rotary base must be above 0")
        SettingsError.require(self.n_heads % (self.n_key_heads or 1) == 0, "n_key_heads must divide n_heads")
        has_window = type(self.local_window) is int and self.local_window >= 0
        SettingsError.require(has_window or not self.local_layers, "local layers need a local_window of 0 or more")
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
        """Memory and reversed rows need states that do not depend on absolute positions."""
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

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "silu": nn.SiLU,
}


def make_norm(config: NetworkConfig, width: int | None = None, *, wanted: bool = True) -> nn.Module:
    if not wanted:
        return nn.Identity()
    if config.norm == "rms":
        return nn.RMSNorm(width or config.width, config.norm_eps)
    return nn.LayerNorm(width or config.width, config.norm_eps, bias=config.norm_bias)
