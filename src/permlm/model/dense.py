"""A linear layer that picks the faster form of its product."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = 256


def dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. With few rows, as in generation, a CPU computes W xᵀ up to twice as fast as x Wᵀ."""
    if x.device.type != "cpu" or torch.compiler.is_compiling() or not 1 < (n_rows := x.shape[:-1].numel()) <= FEW_ROWS:
        return F.linear(x, weight, bias)
    rows = x.reshape(n_rows, -1)
    if n_rows > 4 and n_rows % 8:  # the routine takes eight at a time, and is slow with any that are left over
        product = (weight @ F.pad(rows, (0, 0, 0, -n_rows % 8)).T)[:, :n_rows]
    else:
        product = weight @ rows.T
    result = product.T.contiguous().view(*x.shape[:-1], -1)
    return result if bias is None else result.add_(bias)


class Dense(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return dense(input, self.weight, self.bias)
