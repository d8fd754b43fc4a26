"""Dropout with masks drawn from random bytes, which on a CPU is several times faster than PyTorch's own."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from permlm.kernels.overrides import override

_IS_OFF = ContextVar("dropout is off", default=False)


@contextmanager
def without_dropout(*roots: nn.Module | None) -> Iterator[None]:
    """For this thread alone. Changing the modules' mode instead would change it for every thread that uses them."""
    for module in (module for root in roots if root and root.training for module in root.modules()):
        if type(module) is nn.Dropout and module.training and "forward" not in vars(module):
            override(module, "forward", forward)  # one that the user has added
    token = _IS_OFF.set(True)
    try:
        yield
    finally:
        _IS_OFF.reset(token)


def is_training(module: nn.Module) -> bool:
    return module.training and (torch.compiler.is_compiling() or not _IS_OFF.get())


def draw_seed() -> int:
    """A seed from PyTorch's generator, so that `torch.manual_seed` also controls NumPy's and the C kernels' masks."""
    return int(torch.randint(2**62, ()))


def draw_kept(shape: torch.Size, rate: float) -> Tensor:
    """A CPU mask of bytes: 0 with probability `rate`, else 1. `torch.manual_seed` governs it."""
    count, bits = shape.numel(), np.random.SFC64(draw_seed())
    # A byte has only 256 levels. Rounding the threshold up or down by chance keeps the probability exact.
    threshold = int(256 * rate + bits.random_raw() / 2**64)
    noise = bits.random_raw(count // 8 + 1).view(np.uint8)[:count]
    return torch.from_numpy(np.greater_equal(noise, threshold).view(np.uint8)).view(shape)


def keep(x: Tensor, kept: Tensor, scale: float) -> Tensor:
    """x ⊙ kept × scale. Written as a product, it would take three passes and make three tensors."""
    factor = kept.to(x.dtype)
    return torch.addcmul(x.new_zeros(()), x, factor, value=scale, out=factor)


def forward(self: nn.Dropout, input: Tensor) -> Tensor:
    if not is_training(self) or self.p == 0:
        return input
    if not input.is_cpu or torch.compiler.is_compiling() or self.p == 1 or self.inplace:
        return nn.Dropout.forward(self, input)
    return _Dropout.apply(input, draw_kept(input.shape, self.p), 1 / (1 - self.p))


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return keep(x, kept, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _Dropout.apply(grad, *ctx.saved_tensors, ctx.scale), None, None
