"""The shape of a network."""

from dataclasses import dataclass
from typing import Any, Literal

from permlm.errors import require


@dataclass(frozen=True)
class NetworkConfig:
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
    positions: Literal["relative", "absolute"] = "relative"

    # Relative positions (XLNet)
    clamp_len: int | None = None  # longer distances count as this one
    tied_biases: bool = False  # all layers share one u, v and s

    # Absolute positions (BERT)
    max_positions: int = 512
    n_segments: int = 3
    mask_id: int = 6  # the query stream starts from this token's embedding

    def __post_init__(self) -> None:
        sizes = ["vocab_size", "n_layers", "width", "n_heads", "head_width", "ff_width", "max_positions"]
        for name in sizes + ["clamp_len"] * (self.clamp_len is not None):
            value = getattr(self, name)
            require(type(value) is int and 0 < value < 2**31, f"{name} must be a positive whole number, not {value!r}")
        require(self.n_layers <= 1000, f"n_layers must be at most 1000, not {self.n_layers}")
        require(self.activation in ("relu", "gelu", "gelu_tanh"), f"unknown activation {self.activation!r}")
        require(self.positions in ("relative", "absolute"), f"unknown positions {self.positions!r}")
        require(0 <= self.dropout < 1, f"dropout must be at least 0 and below 1, not {self.dropout}")
        require(self.norm_eps > 0, f"norm_eps must be above 0, not {self.norm_eps}")
        if self.relative:
            require(self.width % 2 == 0, f"relative positions need an even width, not {self.width}")
        else:
            require(0 <= self.mask_id < self.vocab_size, f"mask_id {self.mask_id} is outside the vocabulary")

    @property
    def relative(self) -> bool:
        return self.positions == "relative"


SIZES: dict[str, dict[str, Any]] = {
    "tiny": {"n_layers": 2, "width": 128, "n_heads": 4, "head_width": 32, "ff_width": 512, "activation": "relu"},
    "small": {"n_layers": 4, "width": 256, "n_heads": 4, "head_width": 64, "ff_width": 1024, "activation": "gelu"},
    "base": {"n_layers": 12, "width": 768, "n_heads": 12, "head_width": 64, "ff_width": 3072, "activation": "gelu"},
    "large": {"n_layers": 24, "width": 1024, "n_heads": 16, "head_width": 64, "ff_width": 4096, "activation": "gelu"},
}
