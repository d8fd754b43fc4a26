"""Fast forms of the mathematics, put into a network from outside.

Each has the signature of the plain method that it replaces, and calls that method for whatever it cannot take. The
modules keep their types, weights and hooks, so tools that look for an `nn.Linear` still find one.
"""

from torch import nn

from permlm.kernels import attention
from permlm.kernels.cpu import distance_keys, dropout, linear, vocabulary
from permlm.kernels.overrides import Kernel, override, restore
from permlm.model.adapters import AdaptedLinear
from permlm.model.attention import Attention
from permlm.model.heads import SpanHead
from permlm.model.network import Layer, Network, VocabularyHead

KERNELS: dict[type[nn.Module], dict[str, Kernel]] = {
    nn.Linear: {"forward": linear.forward},
    AdaptedLinear: {"forward": linear.adapted},
    nn.Dropout: {"forward": dropout.forward},
    Attention: {"attend": attention.attend},
    Layer: {"forward": linear.layer, "feed_forward": linear.feed_forward, "add_and_norm": linear.add_and_norm},
    Network: {"distance_keys": distance_keys.distance_keys},
    VocabularyHead: {"forward": vocabulary.forward, "loss": vocabulary.loss},
    SpanHead: {"given_start": linear.given_start},
}


def apply_kernels(root: nn.Module) -> None:
    for module in root.modules():
        for name, kernel in KERNELS.get(type(module), {}).items():
            override(module, name, kernel)


def remove_kernels(root: nn.Module) -> None:
    for module in root.modules():
        for name in KERNELS.get(type(module), {}):
            restore(module, name)
