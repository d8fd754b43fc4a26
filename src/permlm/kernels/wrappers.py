"""Compiling and activation checkpointing, wrapped around each layer for as long as training lasts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from permlm.kernels import apply_kernels, remove_kernels
from permlm.kernels.cpu.dropout import is_training
from permlm.kernels.cuda.attention import checked_attention
from permlm.kernels.precision import answering_in, in_use
from permlm.model.network import Layer, Network


@contextmanager
def wrapped_layers(network: Network, dtype: torch.dtype, *, compile: bool, recompute: bool) -> Iterator[None]:
    """The network must have had `apply_kernels`, and gets those kernels back at the end."""
    layers = list(network.layers) if compile or recompute else []
    attend = checked_attention(network, dtype) if compile else None
    try:
        for layer in layers:
            forward = _compiled(layer, attend) if attend else layer.forward
            layer.forward = partial(_recomputed, layer, forward) if recompute else forward
        yield
    finally:
        for layer in layers:
            apply_kernels(layer)


def _compiled(layer: Layer, attend: Callable[..., Any]) -> Callable[..., Any]:
    """Our kernels are removed: the compiler fuses the plain code, and overrides would make it recompile each layer."""
    remove_kernels(layer)
    vars(layer.attention)["attend"] = MethodType(attend, layer.attention)
    return torch.compile(layer.forward)


def _recomputed(layer: Layer, forward: Callable[..., Any], *args: Any) -> Any:
    if not is_training(layer):
        return forward(*args)
    # PyTorch restores autocast for the second run, but knows nothing of int8.
    return checkpoint(forward, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), answering_in(in_use())))
