"""The feed-forward block's activations."""

from collections.abc import Callable
from functools import partial

import torch.nn.functional as F
from torch import Tensor

from permlm.model import native

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


def activate(name: str, x: Tensor) -> Tensor:
    return native.activate(name, x) if native.can_take(x) else ACTIVATIONS[name](x)
