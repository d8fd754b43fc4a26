"""A linear layer, with its activation if it has one, that picks the fastest form of its product."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from permlm.model import native

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}
FEW_ROWS = 256


def dense(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None = None) -> Tensor:
    if native.can_take(x, weight, bias):
        return native.linear(x, weight, bias, activation)
    result = _linear(x, weight, bias)
    return result if activation is None else ACTIVATIONS[activation](result)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. With few rows, as in generation, a CPU computes W xᵀ up to twice as fast as x Wᵀ."""
    if not x.is_cpu or torch.compiler.is_compiling() or not 0 < (n_rows := x.shape[:-1].numel()) <= FEW_ROWS:
        return F.linear(x, weight, bias)
    n_out, n_in = weight.shape
    if n_rows == 1:  # one vector would get one thread, so each thread is given a part of W
        parts = math.gcd(n_out, torch.get_num_threads())
        result = torch.bmm(weight.reshape(parts, -1, n_in), x.reshape(1, 1, n_in).expand(parts, 1, n_in).mT)
    elif n_rows > 4 and n_rows % 8:  # the routine takes eight at a time, and is slow with any that are left over
        result = torch.mm(weight, F.pad(x.reshape(n_rows, n_in), (0, 0, 0, -n_rows % 8)).T).T[:n_rows].contiguous()
    else:
        result = torch.mm(weight, x.reshape(n_rows, n_in).T).T.contiguous()
    result = result.view(*x.shape[:-1], n_out)
    return result if bias is None else result.add_(bias)


class Dense(nn.Linear):
    def __init__(self, n_in: int, n_out: int, bias: bool = True, activation: str | None = None) -> None:
        super().__init__(n_in, n_out, bias)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return dense(input, self.weight, self.bias, self.activation)
