"""Attention through PyTorch's fused kernel, with the mask and the relative terms as its bias."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.kernels.operands import Terms, once_per_layout, other_segment
from permlm.model.attention import AttentionLayout, gate_scores, sinusoid_index
from permlm.model.ranks import distances


def attend_fused(terms: Terms, layout: AttentionLayout, rate: float, right_gate_N: Tensor | None) -> Tensor:
    """No branch depends on a tensor's values, so the CPU never waits for the GPU."""
    bias_BNQK, n_heads = _blocked(layout, terms.value.dtype), terms.content_query.shape[1]
    if terms.position_query is not None and terms.distance_key is not None:
        position_BNQR = torch.einsum("bnqh,nrh->bnqr", terms.position_query, terms.distance_key)
        index_B1QK, other_B1QK = _relations(layout, terms.value.dtype)
        bias_BNQK = bias_BNQK + _pick(position_BNQR, index_B1QK.expand(-1, n_heads, -1, -1))
        if terms.segment_score is not None and other_B1QK is not None:
            bias_BNQK = bias_BNQK.addcmul_(terms.segment_score[..., None], other_B1QK)
    if right_gate_N is not None:
        bias_BNQK = bias_BNQK + gate_scores(right_gate_N.to(bias_BNQK.dtype), layout)
    return F.scaled_dot_product_attention(terms.content_query, terms.key, terms.value, bias_BNQK, rate, scale=1.0)


@once_per_layout
def _blocked(layout: AttentionLayout, dtype: torch.dtype) -> Tensor:
    """Finite, so that a query with nothing to see gives no NaN before its result is zeroed."""
    return (~layout.visible()).to(dtype) * (torch.finfo(dtype).min / 2)


@once_per_layout
def _relations(layout: AttentionLayout, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    index_B1QK = sinusoid_index(distances(layout.queries, layout.keys), layout.max_distance)[:, None]
    other_B1QK = other_segment(layout.queries, layout.keys)
    return index_B1QK, None if other_B1QK is None else other_B1QK.to(dtype)


def _pick(position_BNQR: Tensor, index_BNQK: Tensor) -> Tensor:
    """`gather` keeps its input for the backward pass, though it needs only the shape."""
    if not position_BNQR.requires_grad or torch.compiler.is_compiling():
        return position_BNQR.gather(3, index_BNQK)
    return _Pick.apply(position_BNQR, index_BNQK)


class _Pick(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, position_BNQR: Tensor, index_BNQK: Tensor) -> Tensor:
        ctx.save_for_backward(index_BNQK)
        ctx.layout = position_BNQR.shape, position_BNQR.stride()
        return position_BNQR.gather(3, index_BNQK)

    @staticmethod
    def backward(ctx: Any, grad_BNQK: Tensor) -> tuple[Tensor, None]:
        (index_BNQK,) = ctx.saved_tensors
        return grad_BNQK.new_empty_strided(*ctx.layout).zero_().scatter_add_(3, index_BNQK, grad_BNQK), None
