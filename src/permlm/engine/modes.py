"""The two ways in which a network runs: to answer, and to be trained."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from threading import Event
from typing import Any

import torch
from torch import nn

from permlm.engine.model import Model
from permlm.errors import CancelledError
from permlm.kernels.cpu import native
from permlm.kernels.cpu.dropout import without_dropout
from permlm.kernels.precision import answering_in

_CANCELLING = ContextVar[tuple[Event, ...]]("cancelling", default=())


@contextmanager
def cancel_on(event: Event) -> Iterator[None]:
    """Let another thread cancel the calls in this block. They raise `CancelledError` before their next pass.

    Args:
        event: A `threading.Event`. Setting it cancels.

    Example:
        >>> import threading
        >>> stop = threading.Event()
        >>> stop.set()
        >>> with permlm.cancel_on(stop):
        ...     lm.generate("The cat")
        Traceback (most recent call last):
        permlm.errors.CancelledError: the call was cancelled
    """
    token = _CANCELLING.set((*_CANCELLING.get(), event))
    try:
        yield
    finally:
        _CANCELLING.reset(token)


@contextmanager
def answering(model: Model) -> Iterator[None]:
    """One pass with no gradients and no dropout, in the model's precision.

    All of that holds for this thread alone. Clone a tensor that is made here before a user gets it.
    """
    CancelledError.require(not any(event.is_set() for event in _CANCELLING.get()), "the call was cancelled")
    # The compiled kernels read bf16 weights themselves, and keep the states in float32.
    is_native = model.dtype != torch.float16 and native.is_built() and model.network.device.type == "cpu"
    autocast = nullcontext() if is_native and not model.in_training else model.autocast()
    precision = answering_in(torch.float32 if model.in_training else model.dtype)
    model.read()
    # A sharded run keeps the buffers that it gathers weights into, and trains with them afterwards.
    no_gradients = torch.no_grad() if model.in_training else torch.inference_mode()
    with no_gradients, without_dropout(model.network, model.head), precision, autocast:
        yield


def training(model: Model) -> AbstractContextManager[Any]:
    """For a forward pass with gradients. int8 rounds only the products with frozen weights."""
    return answering_in(torch.int8) if model.dtype == torch.int8 else model.autocast()


def cast_frozen_layers(model: Model) -> None:
    """Autocast would cast these matrices again at every call. They are never saved, so once is enough."""
    for module in model.network.modules():
        if isinstance(module, nn.Linear) and not module.weight.requires_grad and model.dtype != torch.int8:
            module.weight = nn.Parameter(module.weight.to(model.dtype), requires_grad=False)
