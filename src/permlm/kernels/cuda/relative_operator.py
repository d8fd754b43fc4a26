"""The Triton attention as a PyTorch operator, which autograd and torch.compile can see."""

from typing import Any

import torch
import triton
from torch import Tensor

from permlm.kernels.cuda import relative
from permlm.kernels.operands import Terms
from permlm.model.attention import AttentionLayout
from permlm.model.ranks import HIDDEN, TokenIndex

_HIDDEN_IN_32_BITS = 2**30


def attend_relative(terms: Terms, layout: AttentionLayout, rate: float) -> Tensor:
    query_BNQH, dtype = terms.content_query, terms.value.dtype
    by_segment_BNQ = torch.zeros_like(query_BNQH[..., 0]) if terms.segment_score is None else terms.segment_score
    floats = [x.to(dtype).contiguous() for x in (*terms[:5], by_segment_BNQ) if x is not None]
    seed = torch.randint(2**31, [1], device=query_BNQH.device) if rate else query_BNQH.new_zeros(1, dtype=torch.long)
    return _attend(floats, _packed(layout.queries), _packed(layout.keys), seed, rate)[0]


def _packed(index: TokenIndex) -> Tensor:
    ranks = torch.where(index.ranks > HIDDEN // 2, index.ranks - HIDDEN + _HIDDEN_IN_32_BITS, index.ranks)
    segments = torch.zeros_like(ranks) if index.segments is None else index.segments
    return torch.stack([ranks.clamp(min=-_HIDDEN_IN_32_BITS), index.positions, segments], 1).int().contiguous()


def _launcher(floats: list[Tensor], integers: list[Tensor], rate: float) -> Any:
    query_BNQH, key_BNKH, value_BNKH, position_query_BNQH, distance_key_NRH, by_segment_BNQ = floats
    (rows, heads, n_queries, width), n_keys = query_BNQH.shape, key_BNKH.shape[2]
    by_distance_BNQR = position_query_BNQH @ distance_key_NRH.mT
    operands = [x.contiguous() for x in (query_BNQH, key_BNKH, value_BNKH, by_distance_BNQR, by_segment_BNQ, *integers)]
    sizes = heads, n_queries, n_keys, distance_key_NRH.shape[1] // 2, width, max(16, triton.next_power_of_2(width))

    def launch(kernel: Any, *more: Tensor) -> None:
        by_keys = kernel is relative.backward_keys
        n_tiles = triton.cdiv(
            *((n_keys, relative.TILE_KEYS.value) if by_keys else (n_queries, relative.TILE_QUERIES.value))
        )
        with torch.cuda.device_of(query_BNQH):
            kernel[rows * heads, n_tiles](*operands, *more, rate, *sizes, rate > 0, num_stages=2)

    return launch


@torch.library.custom_op("permlm::attend", mutates_args=())
def _attend(floats: list[Tensor], queries: Tensor, keys: Tensor, seed: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    outputs = _empty_outputs(floats)
    _launcher(floats, [queries, keys, seed], rate)(relative.forward, *outputs)
    return outputs


@_attend.register_fake
def _empty_outputs(floats: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    return floats[0].new_empty(floats[0].shape), floats[0].new_empty(floats[0].shape[:3], dtype=torch.float32)


@torch.library.custom_op("permlm::attend_back", mutates_args=())
def _attend_back(
    floats: list[Tensor], integers: list[Tensor], outputs: list[Tensor], grad: Tensor, rate: float
) -> list[Tensor]:
    (result_BNQH, log_totals_BNQ), position_query_BNQH, distance_key_NRH = outputs, floats[3], floats[4]
    given = grad.contiguous(), log_totals_BNQ.contiguous(), (grad.float() * result_BNQH).sum(3).contiguous()
    query, key, value, position_query, distance_key, by_segment = grads = _empty_grads(floats)
    by_distance_BNQR = grad.new_zeros(*grad.shape[:3], distance_key_NRH.shape[1])
    launch = _launcher(floats, integers, rate)
    launch(relative.backward_keys, *given, key, value)
    launch(relative.backward_queries, *given, query, by_distance_BNQR, by_segment)
    position_query.copy_(by_distance_BNQR @ distance_key_NRH)
    distance_key.copy_((by_distance_BNQR.mT @ position_query_BNQH).sum(0))
    return grads


@_attend_back.register_fake
def _empty_grads(floats: list[Tensor], *_: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in floats]


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    floats, *integers, ctx.rate = inputs
    ctx.save_for_backward(*floats, *integers, *output)


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Any, ...]:
    saved = list(ctx.saved_tensors)
    return _attend_back(saved[:6], saved[6:9], saved[9:], grad, ctx.rate), None, None, None, None


_attend.register_autograd(_backward, setup_context=_keep)
