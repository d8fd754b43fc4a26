"""Attention for CPUs, computed tile by tile.

The plain form makes several passes over tensors of B × N × Q × K numbers, too large for the cache. Here each tile is
finished while it is still cached, and meets only the keys that it sees and the distances that it spans.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.kernels.cpu.dropout import draw_kept, keep
from permlm.kernels.cpu.tiles import Tile, tiles_of
from permlm.kernels.operands import Terms, new_heads
from permlm.model.attention import AttentionLayout

# Up to this many weights a layer are kept for the backward pass; more are computed again there.
KEPT_WEIGHTS = 2**22


def attend_tiled(terms: Terms, layout: AttentionLayout, rate: float) -> Tensor:
    if torch.is_autocast_enabled("cpu") or terms.value.element_size() < 4:
        with torch.autocast("cpu", enabled=False):
            dtype = torch.promote_types(terms.value.dtype, torch.float32)
            return attend_tiled(Terms._make(None if term is None else term.to(dtype) for term in terms), layout, rate)
    tiles = tiles_of(layout, terms.content_query.shape[1], terms.distance_key is not None)
    if rate or torch.is_grad_enabled():
        return _TiledAttention.apply(tiles, rate, *(None if term is None else term.contiguous() for term in terms))
    if len(tiles) == 1:
        return _attend_once(terms, tiles[0])
    result_BNQH = new_heads(terms.content_query)
    for tile in tiles:
        _at_queries(result_BNQH, tile).copy_(_attend_once(terms, tile))
    return result_BNQH


def _at_queries(x: Tensor, tile: Tile) -> Tensor:
    return x if tile.is_whole else x[tile.rows, :, tile.queries]


def _at_keys(x: Tensor, tile: Tile) -> Tensor:
    return x[tile.rows, :, tile.keys]


def _diagonals(band_BNQR: Tensor, tile: Tile) -> Tensor:
    """The view whose entry [q, k] is entry [q, Q - 1 - q + k] of the band: the authors' relative shift."""
    rows, heads, n_queries, width = band_BNQR.shape
    shape = (rows, heads, n_queries, tile.keys.stop - tile.keys.start)
    return band_BNQR.as_strided(shape, (*band_BNQR.stride()[:2], width - 1, 1), n_queries - 1)


def _relative_scores(terms: Terms, tile: Tile) -> Tensor | None:
    """All of the score but its content term, if there is any."""
    if terms.position_query is None or terms.distance_key is None:
        return None if tile.blocked is None else tile.blocked.to(terms.value.dtype)
    band_BNQR = _at_queries(terms.position_query, tile) @ terms.distance_key[:, tile.band].mT
    if tile.band_index is None:
        scores_BNQK = _diagonals(band_BNQR, tile)
    else:
        scores_BNQK = band_BNQR.gather(3, tile.band_index.expand(-1, band_BNQR.shape[1], -1, -1))
    if terms.segment_score is not None and tile.other_segment is not None:
        scores_BNQK.addcmul_(_at_queries(terms.segment_score, tile)[..., None], tile.other_segment)
    return scores_BNQK if tile.blocked is None else scores_BNQK.add_(tile.blocked)


def _attend_once(terms: Terms, tile: Tile) -> Tensor:
    """With no dropout and no backward pass, PyTorch's own attention can run, with the relative scores as its bias."""
    operands = _at_queries(terms.content_query, tile), _at_keys(terms.key, tile), _at_keys(terms.value, tile)
    return F.scaled_dot_product_attention(*operands, _relative_scores(terms, tile), scale=1.0)


def _weights(terms: Terms, tile: Tile) -> Tensor:
    scores_BNQK = _at_queries(terms.content_query, tile) @ _at_keys(terms.key, tile).mT
    relative_BNQK = _relative_scores(terms, tile)
    return (scores_BNQK if relative_BNQK is None else scores_BNQK.add_(relative_BNQK)).softmax(-1)


def _add_score_gradients(grads: Terms, terms: Terms, tile: Tile, grad_BNQK: Tensor) -> None:
    """The backward pass of the scores in `_weights`, term by term."""
    _at_queries(grads.content_query, tile).copy_(grad_BNQK @ _at_keys(terms.key, tile))
    _at_keys(grads.key, tile).add_(grad_BNQK.mT @ _at_queries(terms.content_query, tile))
    if terms.position_query is not None and terms.distance_key is not None:
        assert grads.position_query is not None and grads.distance_key is not None
        band_NRH = terms.distance_key[:, tile.band]
        grad_BNQR = grad_BNQK.new_zeros(*grad_BNQK.shape[:3], band_NRH.shape[1])
        if tile.band_index is None:
            _diagonals(grad_BNQR, tile).copy_(grad_BNQK)
        else:
            grad_BNQR.scatter_add_(3, tile.band_index.expand_as(grad_BNQK), grad_BNQK)
        _at_queries(grads.position_query, tile).copy_(grad_BNQR @ band_NRH)
        for grad_NRH in grad_BNQR.mT @ _at_queries(terms.position_query, tile):
            if isinstance(tile.band, slice):
                grads.distance_key[:, tile.band] += grad_NRH
            else:
                grads.distance_key.index_add_(1, tile.band, grad_NRH)
    if grads.segment_score is not None and tile.other_segment is not None:
        _at_queries(grads.segment_score, tile).copy_(grad_BNQK.mul_(tile.other_segment).sum(-1))


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tiles: list[Tile], rate: float, *operands: Any) -> Tensor:
        terms, ctx.tiles, ctx.scale = Terms(*operands), tiles, 1 / (1 - rate)
        n_weights = terms.content_query.shape[:3].numel() * terms.key.shape[2]
        keep_weights, result_BNQH = n_weights <= KEPT_WEIGHTS, new_heads(terms.content_query)
        saved: list[Tensor | None] = []
        for tile in ctx.tiles:
            weights_BNQK = _weights(terms, tile)
            kept_BNQK = draw_kept(weights_BNQK.shape, rate) if rate else None
            dropped_BNQK = weights_BNQK if kept_BNQK is None else keep(weights_BNQK, kept_BNQK, ctx.scale)
            _at_queries(result_BNQH, tile).copy_(dropped_BNQK @ _at_keys(terms.value, tile))
            saved += [weights_BNQK, dropped_BNQK, None] if keep_weights else [None, None, kept_BNQK]
        ctx.save_for_backward(result_BNQH, *operands, *saved)
        return result_BNQH

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_BNQH: Tensor) -> tuple[Tensor | None, ...]:
        result_BNQH, *tensors = ctx.saved_tensors
        terms, saved = Terms(*tensors[: len(Terms._fields)]), tensors[len(Terms._fields) :]
        grads = Terms._make(None if term is None else torch.zeros_like(term) for term in terms)
        # Through the softmax it is w ⊙ g − w Σ(w ⊙ g), with dropout as part of g. That sum is also Σ(result ⊙ grad).
        total_BNQ1, grad_BNQH = (grad_BNQH * result_BNQH).sum(-1, keepdim=True), grad_BNQH.contiguous()
        for tile, weights_BNQK, dropped_BNQK, kept_BNQK in zip(
            ctx.tiles, *(saved[n::3] for n in range(3)), strict=True
        ):
            if weights_BNQK is None:
                weights_BNQK = _weights(terms, tile)
                dropped_BNQK = weights_BNQK if kept_BNQK is None else keep(weights_BNQK, kept_BNQK, ctx.scale)
            _at_keys(grads.value, tile).add_(dropped_BNQK.mT @ _at_queries(grad_BNQH, tile))
            grad_BNQK = (_at_queries(grad_BNQH, tile) @ _at_keys(terms.value, tile).mT).mul_(dropped_BNQK)
            grad_BNQK.addcmul_(weights_BNQK, _at_queries(total_BNQ1, tile), value=-1)
            _add_score_gradients(grads, terms, tile, grad_BNQK)
        return None, None, *grads
