"""Compiling and activation checkpointing, wrapped around each layer for as long as training lasts."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from permlm.kernels import apply_kernels, remove_kernels
from permlm.kernels.attention import fused
from permlm.model.layer import Layer
from permlm.model.network import Network


@contextmanager
def wrapped_layers(network: Network, *, compile: bool, recompute: bool) -> Iterator[None]:
    """For a network that has its kernels."""
    layers = list(network.layers) if compile or recompute else []
    try:
        for layer in layers:
            forward = _compiled(layer) if compile else layer.forward
            layer.forward = partial(_recomputed, layer, forward) if recompute else forward
        yield
    finally:
        for layer in layers:
            apply_kernels(layer)


def _compiled(layer: Layer) -> Callable[..., Any]:
    """The compiler fuses the plain code itself. Given each layer's own overrides, it would compile each layer anew."""
    remove_kernels(layer)
    vars(layer.attention)["attend"] = MethodType(fused, layer.attention)
    return torch.compile(layer.forward)


def _recomputed(layer: Layer, forward: Callable[..., Any], *args: Any) -> Any:
    return checkpoint(forward, *args, use_reentrant=False) if layer.training else forward(*args)
