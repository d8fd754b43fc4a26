"""`attend_plain` for CPUs, computed tile by tile.

The plain form makes several passes over tensors of B × N × Q × K numbers, too large for the cache. Here each tile is
finished while it is still cached, and meets only the keys that it sees and the distances that it spans.
"""

from typing import Any

import torch
from torch import Tensor

from permlm.model.dropout import draw_kept, keep
from permlm.model.sight import Sight, Terms, Tile

# Up to this many weights a layer are kept for the backward pass; more are computed again there.
KEPT_WEIGHTS = 2**22


def attend_tiled(terms: Terms, sight: Sight, rate: float) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        dtype = torch.promote_types(terms.value.dtype, torch.float32)
        operands = [None if term is None else term.to(dtype) for term in terms]
        return _TiledAttention.apply(sight, rate, torch.is_grad_enabled(), *operands)


def _at_queries(x: Tensor, tile: Tile) -> Tensor:
    return x[tile.rows, :, tile.queries]


def _at_keys(x: Tensor, tile: Tile) -> Tensor:
    return x[tile.rows, :, tile.keys]


def _diagonals(band_BNQR: Tensor) -> Tensor:
    """The view whose entry [q, k] is entry [q, Q - 1 - q + k] of the band: the authors' relative shift."""
    rows, heads, n_queries, width = band_BNQR.shape
    shape = (rows, heads, n_queries, width - n_queries + 1)
    return band_BNQR.as_strided(shape, (*band_BNQR.stride()[:2], width - 1, 1), n_queries - 1)


def _weights(terms: Terms, tile: Tile) -> Tensor:
    scores_BNQK = _at_queries(terms.content_query, tile) @ _at_keys(terms.key, tile).mT
    if terms.position_query is not None and terms.distance_key is not None:
        band_BNQR = _at_queries(terms.position_query, tile) @ terms.distance_key[:, tile.band].mT
        if tile.band_index is None:
            scores_BNQK += _diagonals(band_BNQR)
        else:
            scores_BNQK += band_BNQR.gather(3, tile.band_index.expand_as(scores_BNQK))
    if terms.segment_score is not None and tile.other_segment is not None:
        scores_BNQK.addcmul_(_at_queries(terms.segment_score, tile)[..., None], tile.other_segment.to(scores_BNQK))
    if tile.blocked is not None:
        scores_BNQK += tile.blocked
    return scores_BNQK.softmax(-1)


def _add_score_gradients(grads: Terms, terms: Terms, tile: Tile, grad_BNQK: Tensor) -> None:
    """The backward pass of the scores in `_weights`, term by term."""
    _at_queries(grads.content_query, tile).copy_(grad_BNQK @ _at_keys(terms.key, tile))
    _at_keys(grads.key, tile).add_(grad_BNQK.mT @ _at_queries(terms.content_query, tile))
    if terms.position_query is not None and terms.distance_key is not None:
        assert grads.position_query is not None and grads.distance_key is not None
        band_R = torch.arange(terms.distance_key.shape[1])[tile.band]
        grad_BNQR = grad_BNQK.new_zeros(*grad_BNQK.shape[:3], len(band_R))
        if tile.band_index is None:
            _diagonals(grad_BNQR).copy_(grad_BNQK)
        else:
            grad_BNQR.scatter_add_(3, tile.band_index.expand_as(grad_BNQK), grad_BNQK)
        _at_queries(grads.position_query, tile).copy_(grad_BNQR @ terms.distance_key[:, tile.band])
        grads.distance_key.index_add_(1, band_R, (grad_BNQR.mT @ _at_queries(terms.position_query, tile)).sum(0))
    if grads.segment_score is not None and tile.other_segment is not None:
        _at_queries(grads.segment_score, tile).copy_(grad_BNQK.mul_(tile.other_segment).sum(-1))


class _TiledAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sight: Sight, rate: float, with_grad: bool, *operands: Any) -> Tensor:
        terms = Terms(*operands)
        rows, heads, n_queries, head_width = terms.content_query.shape
        keep_weights = with_grad and sight.visible_BQK.numel() * heads <= KEPT_WEIGHTS
        # Laid out as the output projection reads it.
        result_BNQH = terms.value.new_empty(rows, n_queries, heads, head_width).transpose(1, 2)
        saved: list[Tensor | None] = []
        for tile in sight.tiles():
            weights_BNQK = _weights(terms, tile)
            kept_BNQK = draw_kept(weights_BNQK.shape, rate) if rate else None
            saved += [weights_BNQK if keep_weights else None, kept_BNQK]
            dropped_BNQK = weights_BNQK if kept_BNQK is None else keep(weights_BNQK, kept_BNQK)
            _at_queries(result_BNQH, tile).copy_(dropped_BNQK @ _at_keys(terms.value, tile))
        ctx.tiles, ctx.scale = sight.tiles(), 1 / (1 - rate)
        ctx.save_for_backward(*operands, *saved)
        return result_BNQH.mul_(ctx.scale) if rate else result_BNQH

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_BNQH: Tensor) -> tuple[Tensor | None, ...]:
        tensors, n_terms = ctx.saved_tensors, len(Terms._fields)
        terms, saved = Terms(*tensors[:n_terms]), tensors[n_terms:]
        grads = Terms._make(None if term is None else torch.zeros_like(term) for term in terms)
        grad_BNQH = (grad_BNQH * ctx.scale).contiguous()
        for tile, weights_BNQK, kept_BNQK in zip(ctx.tiles, saved[::2], saved[1::2], strict=True):
            if weights_BNQK is None:
                weights_BNQK = _weights(terms, tile)
            dropped_BNQK = weights_BNQK if kept_BNQK is None else keep(weights_BNQK, kept_BNQK)
            _at_keys(grads.value, tile).add_(dropped_BNQK.mT @ _at_queries(grad_BNQH, tile))
            # Through the softmax: w ⊙ g − w Σ(w ⊙ g), where the dropout mask is part of g.
            grad_BNQK = (_at_queries(grad_BNQH, tile) @ _at_keys(terms.value, tile).mT).mul_(dropped_BNQK)
            grad_BNQK.addcmul_(weights_BNQK, grad_BNQK.sum(-1, keepdim=True), value=-1)
            _add_score_gradients(grads, terms, tile, grad_BNQK)
        return None, None, None, *grads
