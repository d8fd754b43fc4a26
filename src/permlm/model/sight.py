"""What every layer's attention needs to know about its queries and keys, worked out once for all layers."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from permlm.model.positions import distances, sinusoid_index
from permlm.model.ranks import Places, visible

TILE_SCORES = 2**19  # 2 MB of scores, so that a tile's few tensors stay in the processor's cache
TILE_QUERIES = 128  # fewer queries meet a narrower band of distances


class Terms(NamedTuple):
    """The operands of one attention. The three kinds of query are already divided by √H."""

    content_query: Tensor  # [B, N, Q, H]: q + u
    key: Tensor  # [B, N, K, H]
    value: Tensor  # [B, N, K, H]
    position_query: Tensor | None = None  # [B, N, Q, H]: q + v
    distance_key: Tensor | None = None  # [N, R, H]: R W_r
    segment_score: Tensor | None = None  # [B, N, Q]: what a key gains by lying in another segment


@dataclass(frozen=True)
class Tile:
    """A block of rows and queries, with the range of keys that any of them sees."""

    rows: slice
    queries: slice
    keys: slice
    blocked: Tensor | None  # [B, 1, Q, K]: 0 or a huge negative number; None if all is visible
    other_segment: Tensor | None  # [B, 1, Q, K]: 0 or 1
    band: slice | Tensor  # [R]: the rows of the distance keys that the tile meets
    band_index: Tensor | None  # [B, 1, Q, K], into the band; None if it is Q - 1 - q + k, which needs no look-up


class Sight:
    def __init__(self, queries: Places, keys: Places, reach: int, n_heads: int, n_content: int) -> None:
        """The first `n_content` queries are the content stream's, and the rest the query stream's."""
        self._places = queries, keys
        self.reach, self.n_heads, self.n_content = reach, n_heads, n_content
        self.visible_BQK = visible(queries, keys)
        sees_any_BQ1 = (keys.ranks.amin(1, keepdim=True) <= queries.ranks)[..., None]
        # None if all do, which only a CPU can tell without waiting.
        all_do = sees_any_BQ1.is_cpu and not torch.compiler.is_compiling() and sees_any_BQ1.all()
        self.sees_any_BQ1 = None if all_do else sees_any_BQ1
        self.distance_BQK = distances(queries, keys)
        self.other_segment_BQK = None
        if queries.segments is not None and keys.segments is not None:
            self.other_segment_BQK = queries.segments[:, :, None] != keys.segments[:, None, :]
        self._tiles: list[Tile] | None = None
        self._whole: Tile | None = None
        self._columns: list[Tensor | None] | None = None

    def columns(self) -> list[Tensor | None]:
        """The ranks, positions and segments of the queries, then of the keys. They are copies, so that a backward pass
        still finds them if the caller has refilled the batch."""
        if self._columns is None:
            self._columns = [
                None if x is None else x.clone(memory_format=torch.contiguous_format)
                for places in self._places
                for x in (places.ranks, places.positions, places.segments)
            ]
        return self._columns

    def whole(self, dtype: torch.dtype) -> Tile:
        """All as one tile. Unlike `tiles` it reads no value, so a GPU is never waited for."""
        if self._whole is None:
            blocked = (~self.visible_BQK[:, None]).to(dtype) * (torch.finfo(dtype).min / 2)
            other_segment = None if self.other_segment_BQK is None else self.other_segment_BQK[:, None].to(dtype)
            index_B1QK, every = sinusoid_index(self.distance_BQK[:, None], self.reach), slice(None)
            self._whole = Tile(every, every, every, blocked, other_segment, every, index_B1QK)
        return self._whole

    def tiles(self) -> list[Tile]:
        if self._tiles is None:
            self._tiles = [self._tile(rows, queries) for rows, queries in self._blocks()]
        return self._tiles

    def _blocks(self) -> Iterator[tuple[slice, slice]]:
        n_rows, n_queries, n_keys = self.visible_BQK.shape
        if self.visible_BQK.numel() * self.n_heads <= TILE_SCORES // 16:  # too small to be worth a second tile
            yield slice(0, n_rows), slice(0, n_queries)
            return
        # The streams get tiles of their own, because only the content stream has its tokens in a regular row.
        for first, last in pairwise([0, self.n_content, n_queries]):
            for start in range(first, last, TILE_QUERIES):
                stop = min(start + TILE_QUERIES, last)
                height = max(1, TILE_SCORES // (self.n_heads * (stop - start) * n_keys))
                for row in range(0, n_rows, height):
                    yield slice(row, row + height), slice(start, stop)

    def _tile(self, rows: slice, queries: slice) -> Tile:
        seen = self.visible_BQK[rows, queries].flatten(0, 1).any(0).nonzero()
        keys = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(0, 1)
        block = (rows, None, queries, keys)
        visible_B1QK = self.visible_BQK[block]
        blocked = None if visible_B1QK.all() else (visible_B1QK.float() - 1).mul_(1e30)
        other_segment = None if self.other_segment_BQK is None else self.other_segment_BQK[block].float()
        return Tile(rows, queries, keys, blocked, other_segment, *self._band(self.distance_BQK[block]))

    def _band(self, distance_B1QK: Tensor) -> tuple[slice | Tensor, Tensor | None]:
        # With tokens in place, the distance changes by one from each query and each key to the next. Then the left
        # edge from the bottom up and the top edge list every distance once, and each diagonal repeats one of them.
        first_QK = distance_B1QK[0, 0]
        if (first_QK[1:, 1:] == first_QK[:-1, :-1]).all() and (distance_B1QK == first_QK).all():
            band_R = sinusoid_index(torch.cat([first_QK[1:, 0].flip(0), first_QK[0]]), self.reach)
            # One more, where there is one: the product is faster at Q + K columns than at the odd Q + K - 1.
            return slice(int(band_R[0]), int(band_R[-1]) + 2) if (band_R.diff() == 1).all() else band_R, None
        index_B1QK = sinusoid_index(distance_B1QK, self.reach)
        lowest, highest = map(int, index_B1QK.aminmax())
        return slice(lowest, highest + 1), index_B1QK.sub_(lowest)
