"""Attention from the projected queries on, with dropout and gradients. The backward pass recomputes the weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from permlm.kernels.cpu.dropout import draw_seed
from permlm.kernels.cpu.native.library import Struct, call, can_take, exactly, is_plain, with_unit_step
from permlm.kernels.operands import new_heads, once_per_layout
from permlm.model.attention import AttentionLayout


class Indices(NamedTuple):
    columns: list[Tensor | None]  # the ranks, positions and segments of the queries, then of the keys
    max_distance: int
    window: int
    is_plain: bool


@once_per_layout
def indices_of(layout: AttentionLayout) -> Indices:
    """They are copies, so that a backward pass still finds them if the caller has refilled the batch."""
    columns = [
        None if x is None else x.clone(memory_format=torch.contiguous_format)
        for index in (layout.queries, layout.keys)
        for x in (index.ranks, index.positions, index.segments)
    ]
    window = -1 if layout.window is None else layout.window
    return Indices(columns, layout.max_distance, window, all(is_plain(x, torch.int64) for x in columns))


def can_attend(operands: Sequence[Tensor], layout: AttentionLayout) -> bool:
    return can_take(*operands, with_gradients=True) and indices_of(layout).is_plain


def attend(operands: Sequence[Tensor], layout: AttentionLayout, rate: float) -> Tensor:
    """`operands` are queries, keys and values; with relative positions also R W_r, u, v, s and the segment keys."""
    seed = draw_seed() if rate else 0
    if torch.is_grad_enabled():
        return _Attention.apply(indices_of(layout), rate, seed, *operands)
    return _forward(operands, indices_of(layout), rate, seed)


def describe(
    shape: Sequence[int],
    query_BNQH: Tensor | None,
    seen: Sequence[Tensor],
    indices: Indices,
    rate: float = 0,
    seed: int = 0,
) -> Struct:
    """The struct `Attention` of scores.h. `seen` are the operands after the queries, whose shape is `shape`."""
    (rows, heads, n_queries, width), (key_BNKH, value_BNKH, *relative) = shape, seen
    key_heads, n_keys = key_BNKH.shape[1:3]
    strided = [query_BNQH, *(_as(x, rows, key_heads, n_keys, width) for x in (key_BNKH, value_BNKH)), None]
    learned: list[Tensor | None] = [None] * 4
    if relative:
        distance_key, *biases, segment_keys = relative
        strided[3] = _as(distance_key, 1, heads, 2 * indices.max_distance + 1, width)
        learned = [*(exactly(bias, heads, width) for bias in biases), exactly(segment_keys, 2, heads, width)]
    strided = [None if x is None else with_unit_step(x) for x in strided]
    strides = [stride for x in strided for stride in ((0, 0, 0) if x is None else x.stride()[:3])]
    lengths = [n_queries] * 3 + [n_keys] * 3
    columns = [exactly(column, rows, length) for column, length in zip(indices.columns, lengths, strict=True)]
    sizes = [rows, heads, n_queries, n_keys, width, indices.max_distance, seed, indices.window, heads // key_heads]
    return Struct([*strided, *learned, *columns], [*strides, *sizes], [rate])


def _as(x: Tensor, *shape: int) -> Tensor:
    return x if x.shape == shape else x.expand(shape)


def _describe(operands: Sequence[Tensor], indices: Indices, rate: float, seed: int) -> Struct:
    return describe(operands[0].shape, operands[0], operands[1:], indices, rate, seed)


def _forward(operands: Sequence[Tensor], indices: Indices, rate: float, seed: int) -> Tensor:
    result_BNQH = new_heads(operands[0])
    call("attend", _describe(operands, indices, rate, seed), Struct([result_BNQH]))
    return result_BNQH


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Indices, rate: float, seed: int, *operands: Tensor) -> Tensor:
        ctx.setting = indices, rate, seed
        ctx.save_for_backward(*operands)
        return _forward(operands, indices, rate, seed)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_BNQH: Tensor) -> tuple[Tensor | None, ...]:
        operands, (indices, *_), (rows, heads, _, width) = ctx.saved_tensors, ctx.setting, grad_BNQH.shape
        grads = [new_heads(operand.expand(rows, -1, -1, -1)) for operand in operands[:3]]
        is_relative, lengths = len(operands) > 3, (2 * indices.max_distance + 1, 2, 3)
        by_row = [grad_BNQH.new_empty(rows, heads, length * is_relative, width) for length in lengths]
        gradients = Struct([grad_BNQH.transpose(1, 2).contiguous(), *grads, *by_row])
        call("attend_back", _describe(operands, *ctx.setting), gradients)
        if not is_relative:
            return None, None, None, *grads
        distance_key_NRH, segment_keys_N2H, biases_N3H = (grad.sum(0) for grad in by_row)
        content, position, segment = biases_N3H.unbind(1)
        # Weights that had no part get no gradient, so that the optimiser leaves them as they are.
        of_segments = (None, None) if indices.columns[2] is None else (segment, segment_keys_N2H.transpose(0, 1))
        return None, None, None, *grads, distance_key_NRH, content, position, *of_segments
