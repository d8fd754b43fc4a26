"""The precision in which a model answers questions, or in which its frozen weights serve training.

Its weights stay float32, and each is rounded once, into a copy.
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
    """None where a caller runs the network itself."""
    return None if torch.compiler.is_compiling() else _IN_USE.get()


@contextmanager
def answering_in(dtype: torch.dtype | None) -> Iterator[None]:
    token = _IN_USE.set(dtype)
    try:
        yield
    finally:
        _IN_USE.reset(token)


def rounded_once(weight: Tensor, rounding: Callable[[Tensor], Tensor]) -> Tensor:
    """PyTorch does not count a change through `.data` or by a fused optimiser; see `forget_copies`."""
    state, copies = (weight.data_ptr(), 0 if weight.is_inference() else weight._version), _COPIES.setdefault(weight, {})
    if rounding not in copies or copies[rounding][0] != state:
        copies[rounding] = state, rounding(weight.detach())
    return copies[rounding][1]


def forget_copies(weight: Tensor) -> None:
    """For a weight that is about to be trained."""
    _COPIES.pop(weight, None)
