"""Cutting an attention into tiles, each with just the masks that it needs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from permlm.kernels.operands import once_per_layout, other_segment
from permlm.model.attention import AttentionLayout, sinusoid_index
from permlm.model.ranks import TokenIndex, distances, visible

TILE_SCORES = 2**19  # 2 MB of scores, so that a tile's few tensors stay in the processor's cache
TILE_QUERIES = 128  # fewer queries meet a narrower band of distances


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
    is_whole: bool = False  # it has all rows and queries, as in a step of generation


@once_per_layout
def tiles_of(layout: AttentionLayout, n_heads: int, is_relative: bool) -> list[Tile]:
    tiles = [_tile(layout, rows, queries, is_relative) for rows, queries in _blocks(layout, n_heads)]
    return [replace(tiles[0], is_whole=True)] if len(tiles) == 1 else tiles


def _blocks(layout: AttentionLayout, n_heads: int) -> Iterator[tuple[slice, slice]]:
    (n_rows, n_queries), n_keys = layout.queries.ranks.shape, layout.keys.ranks.shape[1]
    if n_rows * n_heads * n_queries * n_keys <= TILE_SCORES // 16:  # too small to be worth a second tile
        yield slice(0, n_rows), slice(0, n_queries)
        return
    # No tile mixes the two streams, because only the content stream's positions are consecutive.
    for first, last in pairwise([0, layout.n_content, n_queries]):
        for start in range(first, last, TILE_QUERIES):
            stop = min(start + TILE_QUERIES, last)
            height = max(1, TILE_SCORES // (n_heads * (stop - start) * n_keys))
            for row in range(0, n_rows, height):
                yield slice(row, row + height), slice(start, stop)


def _tile(layout: AttentionLayout, rows: slice, own: slice, is_relative: bool) -> Tile:
    queries = layout.queries[rows, own]
    seen_BK, window = layout.keys.ranks[rows] <= queries.ranks.amax(1, keepdim=True), layout.window
    if window is not None:
        (lowest_B1, highest_B1), positions_BK = (
            queries.positions.aminmax(dim=1, keepdim=True),
            layout.keys.positions[rows],
        )
        seen_BK &= (positions_BK >= lowest_B1 - window) & (positions_BK <= highest_B1 + window)
    seen = seen_BK.any(0).nonzero()
    span = slice(int(seen[0]), int(seen[-1]) + 1) if len(seen) else slice(0, 1)
    keys, blocked = layout.keys[rows, span], None
    if window is not None or (keys.ranks.amax(1) > queries.ranks.amin(1)).any():
        blocked = (visible(queries, keys, window)[:, None].float() - 1).mul_(1e30)
    if not is_relative:
        return Tile(rows, own, span, blocked, None, slice(0), None)
    other_B1QK = other_segment(queries, keys)
    band = _band(queries, keys, layout.max_distance)
    return Tile(rows, own, span, blocked, None if other_B1QK is None else other_B1QK.float(), *band)


def _band(queries: TokenIndex, keys: TokenIndex, max_distance: int) -> tuple[slice | Tensor, Tensor | None]:
    # With consecutive positions, each diagonal of the matrix of distances is constant. Then its first column, from
    # the bottom up, and its first row list every distance once.
    distance_B1QK = distances(queries, keys)[:, None]
    first_QK = distance_B1QK[0, 0]
    if (first_QK[1:, 1:] == first_QK[:-1, :-1]).all() and (distance_B1QK == first_QK).all():
        band_R = sinusoid_index(torch.cat([first_QK[1:, 0].flip(0), first_QK[0]]), max_distance)
        # The slice takes one row more, if there is one: the product is faster at Q + K columns than at Q + K - 1.
        return slice(int(band_R[0]), int(band_R[-1]) + 2) if (band_R.diff() == 1).all() else band_R, None
    index_B1QK = sinusoid_index(distance_B1QK, max_distance)
    lowest, highest = map(int, index_B1QK.aminmax())
    return slice(lowest, highest + 1), index_B1QK.sub_(lowest)
