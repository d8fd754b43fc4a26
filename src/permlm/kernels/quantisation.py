"""Weights in int8. Each block of 64 numbers in a row is rounded to whole multiples of its own scale.

The compiled kernels round the inputs too, as `native/quantised.c` tells. Here is the product without them.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCK = 64
LEVELS = 127
ROWS_AT_ONCE = 1024  # of a matrix: few enough to stay in the processor's cache
_FEW_INPUTS = 8


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[rows, blocks, 64] whole numbers from -127 to 127, and [rows, blocks, 1] scales."""
    blocks = F.pad(weight, (0, -weight.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return (blocks * peaks.new_tensor(LEVELS).div(peaks)).round_(), peaks / LEVELS


class Int8Matrix(NamedTuple):
    levels: Tensor  # [blocks, outputs, 64] bytes
    scales: Tensor  # [blocks, outputs, 1]


def int8_matrix(weight: Tensor) -> Int8Matrix:
    parts = [
        (levels.to(torch.int8).transpose(0, 1), scales.transpose(0, 1))
        for levels, scales in map(quantised, weight.split(ROWS_AT_ONCE))
    ]
    return Int8Matrix(*(torch.cat(own, 1).contiguous() for own in zip(*parts, strict=True)))


def linear_in_int8(x: Tensor, matrix: Int8Matrix, bias: Tensor | None) -> Tensor:
    rows = F.pad(x.reshape(-1, x.shape[-1]), (0, -x.shape[-1] % BLOCK))
    result = (_by_blocks if x.is_cpu and 0 < len(rows) <= _FEW_INPUTS else _by_slices)(rows, matrix)
    if x.ndim != 2:  # autograd would not let an adapter add to a view
        result = result.view(*x.shape[:-1], result.shape[1])
    return result if bias is None else result.add_(bias)


def _by_blocks(x: Tensor, matrix: Int8Matrix) -> Tensor:
    """PyTorch's int8 product reads the bytes as they are. It knows no blocks, and is fast only with few bf16 inputs."""
    blocks = x.bfloat16().unflatten(1, (-1, BLOCK)).transpose(0, 1).contiguous()
    ones = blocks.new_ones(matrix.levels.shape[1])
    sums = [torch._weight_int8pack_mm(*block, ones) for block in zip(blocks, matrix.levels, strict=True)]
    return (torch.stack(sums) * matrix.scales.mT).sum(0)


def _by_slices(x: Tensor, matrix: Int8Matrix) -> Tensor:
    """With many inputs it pays to turn a slice of the matrix back into float32."""
    slices = zip(*(part.transpose(0, 1).split(ROWS_AT_ONCE) for part in matrix), strict=True)
    return torch.cat([F.linear(x, levels.contiguous().float().mul_(scales).flatten(1)) for levels, scales in slices], 1)
