"""What --precision int8 computes. Each block of 64 numbers in a row is rounded to whole multiples of its own scale.

One scale for a whole tensor would let a later token change how an earlier one is rounded, which leaks targets and
ties a result to its batch.

Pretrained models have a few huge inputs, which would magnify the rounding of the weights that they meet. As in
LLM.int8() (Dettmers et al. 2022), those are multiplied in float32. Here they are found in each token separately.
"""

import torch.nn.functional as F
from torch import Tensor

from permlm.kernels.precision import rounded_once

BLOCK = 64
OUTLIER_RATIO = 64  # an outlier is this many times the mean absolute value of its token's inputs
INPUT_LEVELS = 127
WEIGHT_LEVELS = 63  # AVX2 adds two products in 16 bits, which a full byte of weight would overflow


def quantised(x: Tensor, n_levels: int) -> tuple[Tensor, Tensor]:
    """[..., blocks, 64] whole numbers from -n_levels to n_levels, and [..., blocks, 1] scales."""
    blocks = F.pad(x, (0, -x.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    peaks = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30)
    return (blocks * peaks.new_tensor(n_levels).div(peaks)).round_(), peaks / n_levels


def rounded(x: Tensor, n_levels: int) -> Tensor:
    levels, scales = quantised(x, n_levels)
    return (levels * scales).flatten(-2)[..., : x.shape[-1]].contiguous()


def rounded_weight(weight: Tensor) -> Tensor:
    return rounded(weight, WEIGHT_LEVELS)


def linear_in_int8(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The plain form, in float32's arithmetic."""
    outliers = x * (x.abs() > OUTLIER_RATIO * x.abs().mean(-1, keepdim=True))
    usual = F.linear(rounded(x - outliers, INPUT_LEVELS), rounded_once(weight, rounded_weight), bias)
    return usual + F.linear(outliers, weight) if outliers.any() else usual
