"""Keys and values of the tokens fed so far.

A token's states depend only on tokens of no higher rank. So if tokens are fed in their order, each with its own
position, nothing that comes later changes what is cached, whatever the order is.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from permlm.model.ranks import Places

_ROOM = 32  # tokens


class LayerCache(NamedTuple):
    key: Tensor | None = None  # [B, N, K, H]
    value: Tensor | None = None  # [B, N, K, H]
    distance_key: Tensor | None = None  # [N, R, H]: R W_r, which all rows and steps share


def appended(past_BNKH: Tensor, new_BNTH: Tensor) -> Tensor:
    """`cat` along the keys. Token by token that would copy the whole cache each time, so it leaves room to grow."""
    rows, heads, n_past, width = past_BNKH.shape
    if new_BNTH.shape[2] > 1 or torch.is_grad_enabled():
        return torch.cat([past_BNKH, new_BNTH], 2)
    if past_BNKH.stride(1) <= n_past * width:
        past_BNKH = past_BNKH.new_empty(rows, heads, n_past + _ROOM, width)[:, :, :n_past].copy_(past_BNKH)
    grown_BNKH = past_BNKH.as_strided((rows, heads, n_past + 1, width), past_BNKH.stride())
    grown_BNKH[:, :, n_past:] = new_BNTH
    return grown_BNKH


@dataclass(frozen=True)
class Cache:
    """Extend it only once: the cache that results may share its storage."""

    layers: list[LayerCache]
    places: Places | None  # None while no token has been fed
    reach: int  # distance keys run from +reach down to -reach

    def rows(self, index_B: Tensor) -> Self:
        """Select, repeat or reorder rows, as a beam search does."""
        if self.places is None:
            return self
        layers = [
            LayerCache(key[index_B], value[index_B], distance_key)
            for key, value, distance_key in self.layers
            if key is not None and value is not None
        ]
        return replace(self, layers=layers, places=self.places.rows(index_B))
