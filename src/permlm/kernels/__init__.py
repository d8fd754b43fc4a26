"""Fast forms of the mathematics, put into a network from outside.

Each has the signature of the plain method that it replaces, and calls that method for whatever it cannot take. The
modules keep their types, weights and hooks, so tools that look for an `nn.Linear` still find one.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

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
    nn.Embedding: {"forward": vocabulary.embed},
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


def rounded_forms(network: Network, dtype: torch.dtype) -> dict[Tensor, list[Callable[[Tensor], Any]]]:
    """The matrices that answering in `dtype` reads only as rounded copies, each with the roundings that make those."""
    for_products, head = linear.roundings(dtype, network.device), network.head
    forms = {x.weight: [vocabulary.TABLES[dtype]] for x in network.modules() if type(x) is nn.Embedding}
    if head is not None and head.output is None:
        forms[network.embeddings.tokens.weight] += for_products
    for name, module in network.named_modules():
        if type(module) is nn.Linear and not name.endswith(".distance"):  # whose keys are kept in float32
            forms[module.weight] = for_products
    return forms
