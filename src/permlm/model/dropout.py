"""Dropout with masks drawn from 16-bit integers, which on a CPU is several times faster than PyTorch's own."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

_LEVELS = 2**16


def draw_kept(shape: torch.Size, rate: float) -> Tensor:
    """A CPU mask of bytes: 0 with probability `rate`, else 1. `torch.manual_seed` governs it."""
    count = shape.numel()
    noise = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(count // 4 + 1).view(np.uint16)[:count]
    return torch.from_numpy((noise >= round(rate * _LEVELS)).view(np.uint8)).view(shape)


def dropout(x: Tensor, rate: float) -> Tensor:
    if rate == 0:
        return x
    if x.device.type != "cpu" or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    return (x * draw_kept(x.shape, rate)).mul_(1 / (1 - rate))
