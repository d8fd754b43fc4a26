"""Muon: momentum whose every update is made nearly orthogonal, so that all directions of a matrix learn alike.

torch.optim.Muon does this in bfloat16, which is slow on most CPUs and too coarse for runs on different numbers of
processes to agree. This one stays in float32.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of a stack of wide matrices towards 1, by five Newton-Schulz steps."""
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], momentum: float = 0.95) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for (n_out, n_in), weights in by_shape.items():
                updates = torch.stack([self._nesterov(weight, group["momentum"]) for weight in weights])
                updates = orthogonalise(updates.mT).mT if n_out > n_in else orthogonalise(updates)
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"])
                    weight.add_(update, alpha=-group["lr"] * max(1, n_out / n_in) ** 0.5)

    def _nesterov(self, weight: Tensor, momentum: float) -> Tensor:
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - momentum), momentum)
