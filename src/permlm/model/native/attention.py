"""Attention from the projected queries on, with dropout and gradients. It keeps nothing but its operands."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from permlm.model.dropout import draw_seed
from permlm.model.native.library import Struct, call, can_take, exactly, is_plain, with_unit_step
from permlm.model.sight import Sight


def can_attend(operands: Sequence[Tensor], sight: Sight) -> bool:
    return can_take(*operands, with_gradients=True) and all(is_plain(x, torch.int64) for x in sight.columns())


def attend(operands: Sequence[Tensor], sight: Sight, rate: float) -> Tensor:
    """`operands` are queries, keys and values; with relative positions also R W_r, u, v, s and the segment keys."""
    seed = draw_seed() if rate else 0
    if torch.is_grad_enabled():
        return _Attention.apply(sight, rate, seed, *operands)
    return _forward(operands, sight, rate, seed)


def _describe(operands: Sequence[Tensor], sight: Sight, rate: float, seed: int) -> Struct:
    """The struct `Attention` of scores.h."""
    query_BNQH, key_BNKH, value_BNKH, *relative = operands
    (rows, heads, n_queries, width), n_keys = query_BNQH.shape, key_BNKH.shape[2]
    strided = [query_BNQH, *(x.expand(rows, heads, n_keys, width) for x in (key_BNKH, value_BNKH))]
    learned: list[Tensor | None] = [None] * 5
    if relative:
        distance_key, *biases, segment_keys = relative
        strided.append(distance_key.expand(1, heads, 2 * sight.reach + 1, width))
        learned = [*(exactly(bias, heads, width) for bias in biases), exactly(segment_keys, 2, heads, width)]
    strided = [with_unit_step(x) for x in strided]
    strides = [stride for x in strided for stride in x.stride()[:3]] + ([] if relative else [0, 0, 0])
    lengths = [n_queries] * 3 + [n_keys] * 3
    places = [exactly(column, rows, length) for column, length in zip(sight.columns(), lengths, strict=True)]
    sizes = [rows, heads, n_queries, n_keys, width, sight.reach]
    return Struct([*strided, *learned, *places], [*strides, *sizes, seed], [rate])


def _new_heads(like_BNTH: Tensor, rows: int) -> Tensor:
    """Laid out as the projections are."""
    _, heads, n_tokens, width = like_BNTH.shape
    return like_BNTH.new_empty(rows, n_tokens, heads, width).transpose(1, 2)


def _forward(operands: Sequence[Tensor], sight: Sight, rate: float, seed: int) -> Tensor:
    result_BNQH = _new_heads(operands[0], operands[0].shape[0])
    call("attend", _describe(operands, sight, rate, seed), Struct([result_BNQH]))
    return result_BNQH


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sight: Sight, rate: float, seed: int, *operands: Tensor) -> Tensor:
        ctx.setting = sight, rate, seed
        ctx.save_for_backward(*operands)
        return _forward(operands, sight, rate, seed)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_BNQH: Tensor) -> tuple[Tensor | None, ...]:
        operands, (sight, *_), (rows, heads, _, width) = ctx.saved_tensors, ctx.setting, grad_BNQH.shape
        grads = [_new_heads(operand, rows) for operand in operands[:3]]
        is_relative, lengths = len(operands) > 3, (2 * sight.reach + 1, 2, 3)
        by_row = [grad_BNQH.new_empty(rows, heads, length * is_relative, width) for length in lengths]
        gradients = Struct([grad_BNQH.transpose(1, 2).contiguous(), *grads, *by_row])
        call("attend_back", _describe(operands, *ctx.setting), gradients)
        if not is_relative:
            return None, None, None, *grads
        distance_key_NRH, segment_keys_N2H, biases_N3H = (grad.sum(0) for grad in by_row)
        content, position, segment = biases_N3H.unbind(1)
        # Weights that had no part get no gradient, so that the optimiser leaves them as they are.
        of_segments = (None, None) if sight.other_segment_BQK is None else (segment, segment_keys_N2H.transpose(0, 1))
        return None, None, None, *grads, distance_key_NRH, content, position, *of_segments
