"""Replacing one method of one module, and telling whether a kernel may skip calling a module."""

import weakref
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn
from torch.nn.modules import module as torch_modules

Kernel = Callable[..., Any]  # takes the module, and then the method's arguments


class Override:
    """A bound method that does not keep its module alive, so that a network's memory is freed as soon as it goes."""

    def __init__(self, kernel: Kernel, module: nn.Module) -> None:
        self.kernel, self.module = kernel, weakref.ref(module)

    @property
    def __code__(self) -> CodeType:
        """torch.export reads this attribute of a module's `forward`."""
        return self.kernel.__code__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.kernel(self.module(), *args, **kwargs)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """In a copy of a network, it is bound to the copy."""
        return type(self), (self.kernel, self.module())


def override(module: nn.Module, name: str, kernel: Kernel) -> None:
    setattr(module, name, Override(kernel, module))


def restore(module: nn.Module, name: str) -> None:
    vars(module).pop(name, None)


def is_untouched(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether a kernel may do the module's work without calling it: no one has hooked, wrapped or replaced it."""
    return (
        type(module) is kind
        and isinstance(vars(module).get("forward"), Override | None)
        and not (module._forward_hooks or module._forward_pre_hooks)
        and not (module._backward_hooks or module._backward_pre_hooks)
        and not (torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks)
    )


def activation_name(activation: nn.Module) -> str | None:
    if is_untouched(activation, nn.GELU):
        return "gelu_tanh" if activation.approximate == "tanh" else "gelu"
    return "relu" if is_untouched(activation, nn.ReLU) else "silu" if is_untouched(activation, nn.SiLU) else None
