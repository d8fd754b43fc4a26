"""Where the two streams start: h from the token, and g from something that does not know the token."""

import torch
from torch import Tensor, nn

from permlm.model.config import NetworkConfig
from permlm.model.conversion import left_neighbours
from permlm.model.parts import make_norm
from permlm.model.ranks import TokenIndex


class Embeddings(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_positions, width) if config.positions == "absolute" else None
        has_table = config.segments == "absolute" and config.n_segments
        self.segments = nn.Embedding(config.n_segments, width) if has_table else None
        self.norm = make_norm(config, wanted=config.embedding_norm)
        if config.lm_head and config.query_start != "mask":
            self.query_start = nn.Parameter(torch.empty(width))  # w

    def forward(self, tokens_BT: Tensor, index: TokenIndex) -> Tensor:
        return self._placed(self.tokens(tokens_BT), index)

    def query(self, query: TokenIndex, keys: TokenIndex, tokens_BK: Tensor) -> tuple[Tensor, TokenIndex]:
        """Where g starts, and where it stands."""
        if self.config.query_start == "mask":
            return self(torch.full_like(query.ranks, self.config.mask_id), query), query
        x_BPD = self.query_start.expand(*query.ranks.shape, -1)
        if self.config.query_start == "left":
            query, found_BP, left_BP = left_neighbours(query, keys, tokens_BK)
            x_BPD = self.tokens(left_BP).where(found_BP[..., None], x_BPD)
        return self._placed(x_BPD, query), query

    def _placed(self, x_BTD: Tensor, index: TokenIndex) -> Tensor:
        """XLNet adds nothing here: its positions and segments enter in attention."""
        if self.segments is not None:
            x_BTD = x_BTD + self.segments(torch.zeros_like(index.ranks) if index.segments is None else index.segments)
        if self.positions is not None:
            x_BTD = x_BTD + self.positions(index.positions.clamp(min=0))  # left padding lies below 0
        return self.norm(x_BTD)
