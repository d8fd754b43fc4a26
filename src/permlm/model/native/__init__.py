"""Compiled kernels for float32 inference on a CPU.

They are built at installation where that is possible, and PyTorch does their work wherever `can_take` says no. They are
given bare addresses, so shapes and layouts are settled here.
"""

from collections.abc import Sequence

from torch import Tensor

from permlm.model.cache import LayerCache
from permlm.model.native.library import call, can_take
from permlm.model.ranks import Places
from permlm.model.sight import Sight

__all__ = ["activate", "attend", "can_take", "linear", "norm_of_sum"]


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    (*leading, depth), n_out = x.shape, weight.shape[0]
    rows, result = _with_unit_step(x.reshape(-1, depth)), x.new_empty(*leading, n_out)
    operands = [rows, _exactly(weight, n_out, depth), _exactly(bias, n_out)]
    call("dense", [*operands, result], [rows.stride(0), rows.shape[0], n_out, depth])
    return result


def activate(name: str, x: Tensor) -> Tensor:
    # Rows that lie a multiple of 4 KB apart compete for the same places in the cache, which slows the next product.
    *leading, width = x.shape
    stride = width if width % 1024 else width + 16
    result, kind = x.new_empty(*leading, stride), ["relu", "gelu", "gelu_tanh"].index(name)
    call("activate", [x.contiguous(), result], [stride, x.numel() // width, width, kind])
    return result[..., :width]


def norm_of_sum(x: Tensor, update: Tensor, weight: Tensor, bias: Tensor, epsilon: float) -> Tensor:
    shape, width = x.shape, x.shape[-1]
    operands = [x.contiguous(), _exactly(update, *shape), _exactly(weight, width), _exactly(bias, width)]
    result = x.new_empty(shape)
    call("norm_of_sum", [*operands, result], [x.numel() // width, width], epsilon)
    return result


def attend(query_BNQH: Tensor, seen: LayerCache, learned: Sequence[Tensor], sight: Sight) -> Tensor:
    """`learned` is u, v, s and the segment keys, or nothing with absolute positions."""
    assert seen.key is not None and seen.value is not None
    (rows, heads, n_queries, width), n_keys = query_BNQH.shape, seen.key.shape[2]
    result_BNQH = query_BNQH.new_empty(rows, n_queries, heads, width).transpose(1, 2)
    strided = [result_BNQH, query_BNQH, *(x.expand(rows, heads, n_keys, width) for x in (seen.key, seen.value))]
    if learned:
        assert seen.distance_key is not None
        strided.append(seen.distance_key.expand(1, heads, 2 * sight.reach + 1, width))
    strided = [_with_unit_step(x) for x in strided]
    pointers: list[Tensor | None] = [*strided]
    strides = [stride for x in strided for stride in x.stride()[:3]]
    if learned:
        pointers += [*(_exactly(bias, heads, width) for bias in learned[:3]), _exactly(learned[3], 2, heads, width)]
    else:
        pointers, strides = pointers + [None] * 5, strides + [0] * 3
    pointers += _columns(sight.queries, rows, n_queries) + _columns(sight.keys, rows, n_keys)
    call("attend", pointers, [*strides, rows, heads, n_queries, n_keys, width, sight.reach])
    return result_BNQH


def _exactly(x: Tensor | None, *shape: int) -> Tensor | None:
    if x is not None and x.shape != shape:
        raise RuntimeError(f"a tensor of shape {[*x.shape]} does not fit where {[*shape]} is needed")
    return None if x is None else x.contiguous()


def _with_unit_step(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.contiguous()


def _columns(places: Places, *shape: int) -> list[Tensor | None]:
    columns = places.ranks, places.positions, places.segments
    return [None if column is None else column.long().expand(shape).contiguous() for column in columns]
