"""Keys and values of the tokens fed so far.

A token's states depend only on tokens of no higher rank. So if tokens are fed in their order, each with its own
position, nothing that comes later changes what is cached, whatever the order is.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

from torch import Tensor

from permlm.model.ranks import Places


class LayerCache(NamedTuple):
    key: Tensor | None = None  # [B, N, K, H]
    value: Tensor | None = None  # [B, N, K, H]
    distance_key: Tensor | None = None  # [N, R, H]: R W_r, which all rows and steps share


@dataclass(frozen=True)
class Cache:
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
