"""Bounding each token's share of a gradient.

In ModernBERT, one token in a hundred can carry half of a batch's squared gradient. Clipping the whole gradient would
only make it shorter, and leave its direction to those few.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from permlm.model.network import Network


def clipped(grad_BQD: Tensor, ratio: float) -> Tensor:
    """Each text has its own limit, so micro-batches change nothing. States that no target reads do not count."""
    norms_BQ1 = grad_BQD.norm(dim=-1, keepdim=True)
    limits_B11 = ratio * norms_BQ1.where(norms_BQ1 > 0, torch.nan).nanquantile(0.5, dim=1, keepdim=True)
    return grad_BQD * torch.where(norms_BQ1 > limits_B11, limits_B11 / norms_BQ1, 1)


def _by_stream(n_content: int, ratio: float, grad_BQD: Tensor) -> Tensor:
    """Near the top, the query stream's gradients are all far larger than the content stream's."""
    return torch.cat([clipped(stream, ratio) for stream in grad_BQD.tensor_split([n_content], 1) if stream.numel()], 1)


@contextmanager
def clipping_tokens(network: Network, ratio: float | None) -> Iterator[None]:
    """Around a forward pass. Its backward pass then clips the gradient of every layer's output."""

    def hook(_layer: Any, args: Any, output: tuple[Tensor, Tensor | None]) -> None:
        *_, layout = args
        if ratio and output[0].requires_grad:
            output[0].register_hook(partial(_by_stream, layout.n_content, ratio))

    with ExitStack() as hooks:
        for layer in network.layers if ratio else []:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield
