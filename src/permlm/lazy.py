"""Weights that stay in their file until they are needed, so that a model can be loaded one matrix at a time.

A `LazyTensor` has a shape but no numbers. Its views, copies and merged adapters are lazy too, so the code that converts
a checkpoint need not know of it. Any other operation reads it, and keeps nothing.
"""

from collections.abc import Callable, Iterable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

_CASTS = {Tensor.to, Tensor.float, Tensor.cpu}
_RESHAPINGS = {Tensor.T.__get__, Tensor.chunk, Tensor.clone, Tensor.contiguous, Tensor.flatten, Tensor.narrow}  # type: ignore[attr-defined]
_RESHAPINGS |= {Tensor.permute, Tensor.reshape, Tensor.__getitem__}


class LazyTensor(Tensor):
    like: Tensor  # on the meta device
    read: Callable[[], Tensor]

    def __new__(cls, like: Tensor, read: Callable[[], Tensor], device: torch.device | str = "cpu") -> "LazyTensor":
        with torch.inference_mode(False):
            self: Any = cls._make_wrapper_subclass(cls, like.shape, like.stride(), dtype=like.dtype, device=device)  # type: ignore[arg-type]
        self.like, self.read = like, read
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            result = first._deferred(func, args[1:], kwargs) if isinstance(first, LazyTensor) else None
            return func(*args, **kwargs) if result is None else result

    def _deferred(self, func: Any, args: Any, kwargs: Any) -> Any:
        """None if the operation cannot wait."""

        def work() -> Any:
            return func(self.read(), *map(loaded, args), **kwargs)

        if func is Tensor.is_set_to:
            return self.read is getattr(args[0], "read", None)
        if func is Tensor.detach:
            return LazyTensor(self.like, self.read, self.device)
        if func in (torch.addmm, Tensor.addmm):
            return LazyTensor(self.like.contiguous(), work, self.device)
        if func in _CASTS:
            cast = func(empty := torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)
            return self if cast is empty else LazyTensor(self.like.to(cast.dtype), work, cast.device)
        if func not in _RESHAPINGS or any(isinstance(arg, Tensor | list) for arg in args):
            return None
        if (like := func(self.like, *args, **kwargs)) is self.like:
            return self
        return LazyTensor(like, work, self.device) if isinstance(like, Tensor) else _parts(like, work, self.device)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Whatever needs the numbers ends up here."""
        is_changed = func._schema.is_mutable and isinstance(args[0], LazyTensor)
        assert not is_changed, "a lazy weight must be loaded before it is changed"
        return func(*tree_map(loaded, args), **kwargs or {})


def _parts(likes: list[Tensor], work: Callable[[], list[Tensor]], device: torch.device) -> list[Tensor]:
    """Of a matrix that is split. Reading one part reads them all, so the others wait until they are asked for."""
    waiting: dict[int, Tensor] = {}

    def read(index: int) -> Tensor:
        if index not in waiting:
            waiting.update(enumerate(work()))
        return waiting.pop(index)

    return [LazyTensor(like, partial(read, index), device) for index, like in enumerate(likes)]


def loaded(tensor: Any) -> Any:
    """The numbers of a lazy tensor, read now. Anything else is given back as it is."""
    return tensor.read() if isinstance(tensor, LazyTensor) else tensor


def load_weights(*modules: nn.Module, but: Iterable[Tensor] = ()) -> None:
    """Make the modules' weights ordinary ones. Those that several modules share are read once, and stay shared."""
    read_once, kept = cache(lambda read: read()), set(but)
    for module in modules:
        for owner, name, weight in _weights(module):
            if isinstance(weight, LazyTensor) and weight not in kept:
                with torch.inference_mode(False):
                    setattr(owner, name, nn.Parameter(read_once(weight.read), weight.requires_grad))


def move_weights(module: nn.Module, device: torch.device) -> None:
    """As `module.to(device)`. A lazy weight will go there when it is read."""
    for owner, name, weight in _weights(module):
        if (moved := weight.to(device)) is not weight:
            setattr(owner, name, nn.Parameter(moved.detach(), weight.requires_grad))


def has_lazy_weights(module: nn.Module) -> bool:
    return any(isinstance(weight, LazyTensor) for weight in module.parameters())


def _weights(module: nn.Module) -> list[tuple[nn.Module, str, Tensor]]:
    return [(owner, *own) for owner in module.modules() for own in owner.named_parameters(recurse=False)]
