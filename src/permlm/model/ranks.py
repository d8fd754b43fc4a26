"""One rank for each token says who sees whom.

Content at i sees key j when rank[j] <= rank[i]; the query at i sees it when rank[j] < rank[i].
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

REMEMBERED = -1  # below every rank in the window: all of it sees the memory
HIDDEN = 2**40  # above every real rank: padding, or a gap not yet filled


def ranks_of(length: int, order: Sequence[int] | np.ndarray, split: int = 0) -> np.ndarray:
    """Rank the tokens of `order` 1, 2, 3, … and all others, the context, 0.

    Tokens from `split` on rank above all tokens before it, so the first part sees nothing of the second.
    """
    ranks = np.zeros(length, dtype=np.int64)
    ranks[np.asarray(order, dtype=np.int64)] = np.arange(1, len(order) + 1)
    if split:
        ranks[split:] += len(order) + 1
    return ranks


@dataclass(frozen=True)
class Places:
    """Where tokens stand: in the order, in the text, and among the segments. Each tensor is [rows, tokens]."""

    ranks: Tensor
    positions: Tensor
    segments: Tensor | None = None

    def __len__(self) -> int:
        return self.ranks.shape[1]

    def take(self, index_BP: Tensor) -> Self:
        segments = None if self.segments is None else self.segments.gather(1, index_BP)
        return type(self)(self.ranks.gather(1, index_BP), self.positions.gather(1, index_BP), segments)

    def rows(self, index_B: Tensor) -> Self:
        segments = None if self.segments is None else self.segments[index_B]
        return type(self)(self.ranks[index_B], self.positions[index_B], segments)

    def then(self, later: Self) -> Self:
        """These places followed by the `later` ones. Places without segments count as segment 0."""
        segments = None
        if later.segments is not None:
            earlier = torch.zeros_like(self.ranks) if self.segments is None else self.segments
            segments = torch.cat([earlier, later.segments], 1)
        ranks = torch.cat([self.ranks, later.ranks], 1)
        return type(self)(ranks, torch.cat([self.positions, later.positions], 1), segments)

    def strictly_earlier(self) -> Self:
        """The query stream's view. A target that saw its own rank would copy the answer."""
        return type(self)(self.ranks - 1, self.positions, self.segments)


def visible(queries: Places, keys: Places) -> Tensor:
    return keys.ranks[:, None, :] <= queries.ranks[:, :, None]
