"""One rank for each token says who sees whom.

Content at i sees key j when rank[j] <= rank[i]; the query at i sees it when rank[j] < rank[i].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

HIDDEN = 2**40  # the rank of padding: above every real rank, so that no real token sees it


def ranks_of(length: int, order: Sequence[int] | np.ndarray, split: int = 0) -> np.ndarray:
    """Rank the tokens of `order` 1, 2, 3, … and the context 0. Tokens from `split` on rank above all before it."""
    ranks = np.zeros(length, dtype=np.int64)
    ranks[np.asarray(order, dtype=np.int64)] = np.arange(1, len(order) + 1)
    if split:
        ranks[split:] += len(order) + 1
    return ranks


@dataclass(frozen=True)
class TokenIndex:
    """Each token's rank in the order, position in the text, and segment. Each tensor is [rows, tokens]."""

    ranks: Tensor
    positions: Tensor
    segments: Tensor | None = None

    def __getitem__(self, where: Tensor | tuple[slice | Tensor, slice | Tensor]) -> Self:
        segments = None if self.segments is None else self.segments[where]
        return type(self)(self.ranks[where], self.positions[where], segments)

    def take(self, index_BP: Tensor) -> Self:
        return self[torch.arange(index_BP.shape[0], device=index_BP.device)[:, None], index_BP]

    def then(self, later: Self) -> Self:
        """These tokens followed by the `later` ones. Memory has no segments, and counts as segment 0."""
        earlier = torch.zeros_like(self.ranks) if self.segments is None else self.segments
        segments = None if later.segments is None else torch.cat([earlier, later.segments], 1)
        ranks = torch.cat([self.ranks, later.ranks], 1)
        return type(self)(ranks, torch.cat([self.positions, later.positions], 1), segments)

    def strictly_earlier(self) -> Self:
        """For the query stream: one rank lower, because a target that saw its own token would copy the answer."""
        return type(self)(self.ranks - 1, self.positions, self.segments)


def visible(queries: TokenIndex, keys: TokenIndex, window: int | None = None) -> Tensor:
    visible_BQK = keys.ranks[:, None, :] <= queries.ranks[:, :, None]
    return visible_BQK if window is None else visible_BQK & (distances(queries, keys).abs() <= window)


def distances(queries: TokenIndex, keys: TokenIndex) -> Tensor:
    return queries.positions[:, :, None] - keys.positions[:, None, :]
