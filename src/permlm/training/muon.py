"""Muon: momentum whose every update is made nearly orthogonal, so that all directions of a matrix learn alike.

torch.optim.Muon does this in bfloat16, which is slow on most CPUs and too coarse for runs on different numbers of
processes to agree. This one uses bfloat16 only for a run in half precision on a GPU.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard

MOMENTUM = 0.9


def orthogonalise(x: Tensor) -> Tensor:
    """Push the singular values of a stack of matrices towards 1, by five Newton-Schulz steps."""
    if isinstance(x, DTensor):
        return torch.cat([_shared_out(some) for some in x.split(x.device_mesh.size(-1))])
    if x.shape[1] > x.shape[2]:
        return orthogonalise(x.mT).mT
    x = x / (x.norm(dim=(-2, -1), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315), x, beta=3.4445)
    return x


def _shared_out(x: DTensor) -> DTensor:
    """Each process has some rows of every matrix. It gets one whole matrix to work on, and then its rows back."""
    everywhere = [Replicate()] * x.device_mesh.ndim
    own = x.redistribute(placements=everywhere).redistribute(placements=[*everywhere[1:], Shard(0)])
    own.to_local().copy_(orthogonalise(own.to_local()))
    return own.redistribute(placements=everywhere).redistribute(placements=x.placements)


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
                updates = orthogonalise(torch.stack(self._nesterov(weights, group["momentum"])).to(self.dtype))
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
