"""The precision of inference, and of the frozen weights in int8 training.

The model's weights stay float32. Each is rounded once, into a cached copy.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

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


def rounded_once(weight: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """Cached until the weight's version changes. `.data` and fused optimisers leave it as is; see `forget_copies`."""
    state, copies = (weight.data_ptr(), 0 if weight.is_inference() else weight._version), _COPIES.setdefault(weight, {})
    if rounding not in copies or copies[rounding][0] != state:
        copies[rounding] = state, rounding(weight.detach())
    return copies[rounding][1]


def forget_copies(weight: Tensor) -> None:
    """Drop the rounded copies of a weight that is about to be trained."""
    _COPIES.pop(weight, None)
