"""One layer: attention, then a feed-forward block, each added to its input and normalised."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from permlm.model.attention import Attention, AttentionLayout, QueryBiases
from permlm.model.cache import KeyValues
from permlm.model.config import NetworkConfig

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
}


class Layer(nn.Module):
    def __init__(self, config: NetworkConfig, shared_biases: QueryBiases | None) -> None:
        super().__init__()
        self.attention = Attention(config, shared_biases)
        self.attention_norm = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.expand = nn.Linear(config.width, config.ff_width)
        self.activation = ACTIVATIONS[config.activation]()
        self.activation_dropout = nn.Dropout(config.dropout if config.activation_dropout else 0.0)
        self.contract = nn.Linear(config.ff_width, config.width)
        self.output_norm = nn.LayerNorm(config.width, eps=config.norm_eps)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, x_BQD: Tensor, content_BTD: Tensor, past: KeyValues, layout: AttentionLayout
    ) -> tuple[Tensor, Tensor | None]:
        """Update `x`, the states of either stream or both: they share the weights, and differ in what they see."""
        update_BQD, weights_BNQK = self.attention(x_BQD, content_BTD, past, layout)
        x_BQD = self.add_and_norm(x_BQD, self.dropout(update_BQD), self.attention_norm)
        update_BQD = self.contract(self.activation_dropout(self.activations(x_BQD)))
        return self.add_and_norm(x_BQD, self.dropout(update_BQD), self.output_norm), weights_BNQK

    def activations(self, x_BQD: Tensor) -> Tensor:
        return self.activation(self.expand(x_BQD))

    def add_and_norm(self, x_BQD: Tensor, update_BQD: Tensor, norm: nn.LayerNorm) -> Tensor:
        return norm(x_BQD + update_BQD)
