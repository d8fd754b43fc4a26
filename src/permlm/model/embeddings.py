"""Where the two streams start."""

import torch
from torch import Tensor, nn

from permlm.model.config import NetworkConfig
from permlm.model.ranks import Places


class RelativeEmbeddings(nn.Module):
    """h starts from the token, and g from one learned vector w. Positions enter in attention alone."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        if config.lm_head:
            self.query_start = nn.Parameter(torch.empty(config.width))

    def content(self, tokens_BT: Tensor, places: Places) -> Tensor:
        return self.tokens(tokens_BT)

    def query(self, places: Places) -> Tensor:
        return self.query_start.expand(*places.ranks.shape, -1)


class AbsoluteEmbeddings(nn.Module):
    """BERT's: token plus position plus segment, normalised. g starts as a mask token at its position would."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.tokens = nn.Embedding(config.vocab_size, config.width)
        self.positions = nn.Embedding(config.max_positions, config.width)
        self.segments = nn.Embedding(config.n_segments, config.width) if config.n_segments else None
        self.norm = nn.LayerNorm(config.width, eps=config.norm_eps)

    def content(self, tokens_BT: Tensor, places: Places) -> Tensor:
        x_BTD = self.tokens(tokens_BT)
        if self.segments is not None:
            x_BTD = x_BTD + self.segments(torch.zeros_like(tokens_BT) if places.segments is None else places.segments)
        return self.norm(x_BTD + self.positions(places.positions.clamp(min=0)))  # left padding lies below 0

    def query(self, places: Places) -> Tensor:
        return self.content(torch.full_like(places.positions, self.config.mask_id), places)
