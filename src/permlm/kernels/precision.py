"""The precision of inference, and of the frozen weights in int8 training.

Each matrix is rounded once, into a copy. In a model that was loaded to answer, the matrix itself stays in its file.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from permlm.lazy import LazyTensor, loaded

T = TypeVar("T")

_IN_USE: ContextVar[torch.dtype | None] = ContextVar("precision", default=None)
_COPIES = WeakIdKeyDictionary()


def in_use() -> torch.dtype | None:
    """None if no precision is set, as when a user calls `lm.network` directly."""
    return None if torch.compiler.is_compiling() else _IN_USE.get()


@contextmanager
def answering_in(dtype: torch.dtype | None) -> Iterator[None]:
    token = _IN_USE.set(dtype)
    try:
        yield
    finally:
        _IN_USE.reset(token)


def rounded_once(weight: Tensor, rounding: Callable[[Tensor], T]) -> T:
    """Cached until the weight's version changes. `.data` and fused optimisers leave it as is; see `forget_copies`."""
    is_lazy, copies = type(weight) is LazyTensor, _COPIES.setdefault(weight, {})
    state = None if is_lazy else (weight.data_ptr(), 0 if weight.is_inference() else weight._version)
    if rounding not in copies or copies[rounding][0] != state:
        copies[rounding] = state, rounding(loaded(weight).detach())
    return copies[rounding][1]


def forget_copies(weight: Tensor) -> None:
    """Drop the rounded copies of a weight that is about to be trained."""
    _COPIES.pop(weight, None)


def forget_copies_if_training(weight: Tensor) -> None:
    """Gradients with no precision set mean a training loop, which may be the user's own."""
    if in_use() is None and torch.is_grad_enabled() and not torch.compiler.is_compiling():
        forget_copies(weight)
