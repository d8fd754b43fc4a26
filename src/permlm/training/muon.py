"""Muon: momentum whose every update is made nearly orthogonal, so that all directions of a matrix learn alike.

torch.optim.Muon does this in bfloat16, which is slow on most CPUs and too coarse for runs on different numbers of
processes to agree. This one uses bfloat16 only for a run in half precision on a GPU.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of a stack of wide matrices towards 1, by five Newton-Schulz steps."""
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], dtype: torch.dtype = torch.float32) -> None:
        super().__init__(groups, {"momentum": MOMENTUM})
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for (n_out, n_in), weights in by_shape.items():
                updates = torch.stack(self._nesterov(weights, group["momentum"])).to(self.dtype)
                updates = orthogonalise(updates.mT).mT if n_out > n_in else orthogonalise(updates)
                rate = group["lr"] * max(1, n_out / n_in) ** 0.5
                torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
                torch._foreach_add_(weights, updates.to(weights[0].dtype).contiguous().unbind(), alpha=-rate)

    def _nesterov(self, weights: list[Tensor], momentum: float) -> tuple[Tensor, ...]:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight]["momentum"] = torch.zeros_like(weight)
        grads: list[Any] = [weight.grad for weight in weights]
        averages = [self.state[weight]["momentum"] for weight in weights]
        torch._foreach_lerp_(averages, grads, 1 - momentum)
        return torch._foreach_lerp(grads, averages, momentum)
