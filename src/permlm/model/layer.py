"""One layer: attention, then a feed-forward block, each added to its input and normalised."""

from torch import Tensor, nn

from permlm.model import native
from permlm.model.attention import Attention, Kernel, QueryBiases
from permlm.model.cache import LayerCache
from permlm.model.config import NetworkConfig
from permlm.model.dense import Dense
from permlm.model.dropout import dropout
from permlm.model.sight import Sight


class NormOfSum(nn.LayerNorm):
    def forward(self, input: Tensor, update: Tensor | None = None) -> Tensor:
        if update is not None and native.can_take(input, update, self.weight, self.bias):
            return native.norm_of_sum(input, update, self.weight, self.bias, self.eps)
        return super().forward(input if update is None else input + update)


class Layer(nn.Module):
    def __init__(self, config: NetworkConfig, shared_biases: QueryBiases | None) -> None:
        super().__init__()
        self.config = config
        self.attention = Attention(config, shared_biases)
        self.attention_norm = NormOfSum(config.width, eps=config.norm_eps)
        self.expand = Dense(config.width, config.ff_width, activation=config.activation)
        self.contract = Dense(config.ff_width, config.width)
        self.output_norm = NormOfSum(config.width, eps=config.norm_eps)

    def forward(
        self, x_BQD: Tensor, content_BTD: Tensor, past: LayerCache, sight: Sight, kernel: Kernel, rate: float
    ) -> tuple[Tensor, LayerCache]:
        """Update `x`, the states of either stream or both: the weights are shared, and only the sight differs."""
        seen = self.attention.remember(content_BTD.contiguous(), past)
        x_BQD = self.attention_norm(x_BQD, dropout(self.attention(x_BQD, seen, sight, kernel, rate), rate))
        inner = self.expand(x_BQD)
        if self.config.relative:  # XLNet drops here too, and BERT does not
            inner = dropout(inner, rate)
        return self.output_norm(x_BQD, dropout(self.contract(inner), rate)), seen
