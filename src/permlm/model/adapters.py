"""Low-rank adapters (LoRA, Hu et al. 2021): a frozen matrix W acts as W + up · down."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from permlm.model.network import Network

_DOWN, _UP = ".lora_down.weight", ".lora_up.weight"


class AdaptedLinear(nn.Linear):
    """It starts equal to the layer that it is made from, and shares that layer's weights under their own names."""

    def __init__(self, base: nn.Linear, rank: int) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features, self.weight, self.bias = (
            base.in_features,
            base.out_features,
            base.weight,
            base.bias,
        )
        self.lora_down = nn.Linear(base.in_features, rank, bias=False)
        self.lora_up = nn.Linear(rank, base.out_features, bias=False)
        nn.init.normal_(self.lora_down.weight, std=base.in_features**-0.5)
        nn.init.zeros_(self.lora_up.weight)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) + self.lora_up(self.lora_down(input))


def _layers_to_adapt(network: Network) -> dict[str, nn.Linear]:
    """Every linear layer of the stack."""
    owners = network.layers.named_modules(prefix="layers")
    children = ((f"{path}.{name}", child) for path, owner in owners for name, child in owner.named_children())
    return {name: child for name, child in children if type(child) is nn.Linear}


def add_adapters(network: Network, rank: int) -> None:
    for name, layer in _layers_to_adapt(network).items():
        network.set_submodule(name, AdaptedLinear(layer, rank))


def adapter_shapes(network: Network, rank: int) -> dict[str, tuple[int, int]]:
    """Of the weights that `add_adapters` would add."""
    shapes: dict[str, tuple[int, int]] = {}
    for name, layer in _layers_to_adapt(network).items():
        shapes[f"network.{name}{_DOWN}"] = rank, layer.in_features
        shapes[f"network.{name}{_UP}"] = layer.out_features, rank
    return shapes


def is_adapter(name: str) -> bool:
    return name.endswith((_DOWN, _UP))


def factors(weights: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Each adapted layer's up and down."""
    owners = (name.removesuffix(_UP) for name in weights if name.endswith(_UP))
    return {owner: (weights[owner + _UP].float(), weights[owner + _DOWN].float()) for owner in owners}


def merged(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights of a plain network that computes the same."""
    result = {name: weight for name, weight in weights.items() if not is_adapter(name)}
    for owner, (up, down) in factors(weights).items():
        result[f"{owner}.weight"] = torch.addmm(weights[f"{owner}.weight"].float(), up, down)
    return result
