"""One layer: attention, then a feed-forward block. Each is added to its input, with a norm after or before."""

from torch import Tensor, nn

from permlm.model.attention import Attention, QueryBiases
from permlm.model.cache import KeyValues
from permlm.model.config import NetworkConfig
from permlm.model.layout import AttentionLayout
from permlm.model.parts import ACTIVATIONS, make_norm


class Layer(nn.Module):
    def __init__(self, config: NetworkConfig, shared_biases: QueryBiases | None, number: int) -> None:
        super().__init__()
        self.config, self.attention = config, Attention(config, shared_biases)
        self.attention_norm = make_norm(config, wanted=number > 0 or not (config.norm_first and config.embedding_norm))
        self.expand = nn.Linear(config.width, config.ff_width, bias=config.ff_bias)
        self.gate = nn.Linear(config.width, config.ff_width, bias=config.ff_bias) if config.gated else None
        self.activation = ACTIVATIONS[config.activation]()
        self.activation_dropout = nn.Dropout(config.dropout if config.activation_dropout else 0.0)
        self.contract = nn.Linear(config.ff_width, config.width, bias=config.ff_bias)
        self.output_norm, self.dropout = make_norm(config), nn.Dropout(config.dropout)

    def forward(
        self, x_BQD: Tensor, content_BTD: Tensor, past: KeyValues, layout: AttentionLayout
    ) -> tuple[Tensor, Tensor | None]:
        """Update `x`, the states of either stream or both: they share the weights, and differ in what they see."""
        if self.config.norm_first:
            update_BQD, weights = self.attention(
                self.attention_norm(x_BQD), self.attention_norm(content_BTD), past, layout
            )
            x_BQD = x_BQD + self.dropout(update_BQD)
            return x_BQD + self.feed_forward(self.output_norm(x_BQD)), weights
        update_BQD, weights = self.attention(x_BQD, content_BTD, past, layout)
        x_BQD = self.add_and_norm(x_BQD, self.dropout(update_BQD), self.attention_norm)
        return self.add_and_norm(x_BQD, self.feed_forward(x_BQD), self.output_norm), weights

    def feed_forward(self, x_BQD: Tensor) -> Tensor:
        return self.dropout(self.contract(self.activation_dropout(self.activations(x_BQD))))

    def activations(self, x_BQD: Tensor) -> Tensor:
        if self.gate is None:
            return self.activation(self.expand(x_BQD))
        return self.activation(self.gate(x_BQD)) * self.expand(x_BQD)

    def add_and_norm(self, x_BQD: Tensor, update_BQD: Tensor, norm: nn.Module) -> Tensor:
        return norm(x_BQD + update_BQD)
