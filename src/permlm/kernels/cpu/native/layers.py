"""The linear layer and the norm, for inference."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from permlm.kernels.cpu.native.library import Struct, call, exactly, with_unit_step
from permlm.kernels.precision import in_use, rounded_once
from permlm.kernels.quantisation import BLOCK, LEVELS, ROWS_AT_ONCE, quantised

ACTIVATIONS = [None, "relu", "gelu", "gelu_tanh", "silu"]  # as in activation.h
_FORMATS = [torch.float32, torch.bfloat16, torch.int8]  # as in dense.h
_LANES = 16
_TILE = 2 * _LANES  # outputs


def weights_of(weight: Tensor, bias: Tensor | None) -> Struct:
    """The struct `Weights` of dense.h, in the precision that is in use."""
    dtype = in_use() or torch.float32
    data = weight if dtype == torch.float32 else rounded_once(weight, ROUNDINGS[dtype])
    return Struct([data.contiguous(), exactly(bias, len(weight))], [*weight.shape, _FORMATS.index(dtype)])


def _half_pairs(weight: Tensor) -> Tensor:
    """The weights in bfloat16, laid out as halves.c reads them."""
    halves = F.pad(weight.bfloat16(), (0, weight.shape[1] % 2, 0, -len(weight) % _TILE))
    return halves.contiguous().view(torch.int32).unflatten(0, (-1, _LANES)).mT.contiguous()


def _integer_blocks(weight: Tensor) -> Tensor:
    """The weights in int8, as the `WeightBlock`s of quantised.c."""
    parts = []
    for rows in weight.split(ROWS_AT_ONCE):
        levels, scales = quantised(F.pad(rows, (0, 0, 0, -len(rows) % _TILE)))
        shifted = (levels + LEVELS + 1).to(torch.uint8).view(-1, _LANES, levels.shape[1], BLOCK)
        quads = shifted.view(torch.int32).permute(0, 2, 3, 1)
        parts.append(
            torch.cat([quads, scales.view(torch.int32).view(-1, _LANES, levels.shape[1], 1).permute(0, 2, 3, 1)], 2)
        )
    return torch.cat(parts)


ROUNDINGS = {torch.bfloat16: _half_pairs, torch.int8: _integer_blocks}


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    (*leading, depth), n_out = x.shape, weight.shape[0]
    if weight.shape != (n_out, depth):
        exactly(weight, n_out, depth)
    result, x_stride = x.new_empty(*leading, n_out), depth
    if not x.is_contiguous():
        x = with_unit_step(x.reshape(-1, depth))
        x_stride = x.stride(0)
    product = Struct([x, result], [x_stride, n_out, math.prod(leading), ACTIVATIONS.index(activation), False])
    call("dense", product, weights_of(weight, bias))
    return result


def norm_of(norm: Any, width: int) -> Struct:
    """The struct `Norm` of norm.c, for an nn.LayerNorm, an nn.RMSNorm, an nn.Identity or None."""
    if not isinstance(norm, nn.LayerNorm | nn.RMSNorm):
        return Struct([None, None], [width, False], [0.0])
    learned = [exactly(norm.weight, width), exactly(getattr(norm, "bias", None), width)]
    return Struct(learned, [width, isinstance(norm, nn.LayerNorm)], [norm.eps or torch.finfo().eps])


def norm_of_sum(x: Tensor, update: Tensor, norm: nn.Module) -> Tensor:
    result, width = x.new_empty(x.shape), x.shape[-1]
    operands = Struct([x.contiguous(), exactly(update, *x.shape), result], [x.numel() // width])
    call("norm_of_sum", operands, norm_of(norm, width))
    return result
