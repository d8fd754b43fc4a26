"""Keys and values of what precedes the tokens: a memory, or the tokens fed so far.

A token's states depend only on tokens of no higher rank. So if tokens are fed in their order, each with its own
position, nothing that comes later changes what is cached, whatever the order is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from permlm.model.ranks import TokenIndex


@dataclass
class KeyValues:
    """What one layer's queries can attend to."""

    distance_key: Tensor | None = None  # [N, R, H]: R W_r, which all rows and steps share
    key: Any = None  # [B, N, K, H], or None while there is no token
    value: Any = None

    def append_keys(self, key_BNTH: Tensor, value_BNTH: Tensor) -> "KeyValues":
        if self.key is not None:
            key_BNTH, value_BNTH = torch.cat([self.key, key_BNTH], 2), torch.cat([self.value, value_BNTH], 2)
        return KeyValues(self.distance_key, key_BNTH, value_BNTH)

    def for_heads(self, n_heads: int) -> "KeyValues":
        """With each key and value head repeated for the query heads that share it."""
        if (n_sharing := n_heads // self.key.shape[1]) == 1:
            return self
        return KeyValues(self.distance_key, *(x.repeat_interleave(n_sharing, 1) for x in (self.key, self.value)))


class LayerCache(KeyValues):
    """Keeps what is appended, in buffers of a fixed capacity."""

    def __init__(self, past: KeyValues, capacity: int) -> None:
        super().__init__(past.distance_key)
        self.capacity, self.length = capacity, 0
        if past.key is not None:
            self.append_keys(past.key, past.value)

    def append_keys(self, key_BNTH: Tensor, value_BNTH: Tensor) -> KeyValues:
        start, seen = self.length, self.grow(key_BNTH, *key_BNTH.shape)
        seen.key[:, :, start:], seen.value[:, :, start:] = key_BNTH, value_BNTH
        return seen

    def grow(self, like: Tensor, rows: int, heads: int, n_new: int, width: int) -> KeyValues:
        """All keys and values, with room at their end for `n_new` more."""
        if (stop := self.length + n_new) > self.capacity:
            raise IndexError(f"the cache holds {self.capacity} tokens, and was given {stop}")
        if self.key is None:  # allocated only now, because the first keys determine the dtype
            self.key, self.value = (like.new_empty(rows, heads, self.capacity, width) for _ in range(2))
        self.length = stop
        return KeyValues(self.distance_key, self.key.narrow(2, 0, stop), self.value.narrow(2, 0, stop))

    def select(self, rows_B: Tensor) -> None:
        if self.key is not None:
            self.key, self.value = self.key.index_select(0, rows_B), self.value.index_select(0, rows_B)


@dataclass(frozen=True)
class Past:
    layers: Sequence[KeyValues]
    index: TokenIndex | None  # None if no token precedes
    max_distance: int  # distance keys run from this down to its negative
    tokens: Tensor | None = None  # [B, K]: the ids of the cached tokens, while decoding

    def keys_with(self, content: TokenIndex) -> TokenIndex:
        return content if self.index is None else self.index.then(content)

    def tokens_with(self, tokens_BT: Tensor) -> Tensor:
        return tokens_BT if self.tokens is None else torch.cat([self.tokens, tokens_BT], 1)
