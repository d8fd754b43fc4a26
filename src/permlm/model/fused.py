"""`attend_plain` for GPUs: PyTorch's fused attention, with the relative terms as its bias."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.model.sight import Sight, Terms


def attend_fused(terms: Terms, sight: Sight, rate: float) -> Tensor:
    whole = sight.whole(terms.value.dtype)
    bias_BNQK = whole.blocked
    assert bias_BNQK is not None and whole.band_index is not None
    if terms.position_query is not None and terms.distance_key is not None:
        position_BNQR = torch.einsum("bnqh,nrh->bnqr", terms.position_query, terms.distance_key)
        bias_BNQK = bias_BNQK + _pick(position_BNQR, whole.band_index.expand(-1, sight.n_heads, -1, -1))
    if terms.segment_score is not None and whole.other_segment is not None:
        bias_BNQK = bias_BNQK.addcmul_(terms.segment_score[..., None], whole.other_segment)
    return F.scaled_dot_product_attention(terms.content_query, terms.key, terms.value, bias_BNQK, rate, scale=1.0)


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
