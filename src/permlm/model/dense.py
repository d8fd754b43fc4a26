"""A linear layer that picks the faster form of its product."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = 256


def dense(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`. With few rows, as in generation, a CPU computes W xᵀ up to twice as fast as x Wᵀ."""
    if x.device.type != "cpu" or torch.compiler.is_compiling() or not 1 < x.shape[:-1].numel() <= FEW_ROWS:
        return F.linear(x, weight, bias)
    columns = x.reshape(-1, x.shape[-1]).T
    product = weight @ columns if bias is None else torch.addmm(bias[:, None], weight, columns)
    return product.T.contiguous().view(*x.shape[:-1], -1)


class Dense(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return dense(input, self.weight, self.bias)
