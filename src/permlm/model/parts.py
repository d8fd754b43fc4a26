"""The norms and activations that a configuration can name."""

from collections.abc import Callable
from functools import partial

from torch import Tensor, nn

from permlm.model.config import NetworkConfig

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "gelu_tanh": partial(nn.GELU, approximate="tanh"),
    "silu": nn.SiLU,
}


def make_norm(config: NetworkConfig, width: int | None = None, *, wanted: bool = True) -> nn.Module:
    if not wanted:
        return nn.Identity()
    if config.norm == "rms":
        return nn.RMSNorm(width or config.width, config.norm_eps)
    return nn.LayerNorm(width or config.width, config.norm_eps, bias=config.norm_bias)


class Transform(nn.Module):
    """What the BERT family puts between its last layer and an output, if `wanted`."""

    def __init__(self, config: NetworkConfig, wanted: bool) -> None:
        super().__init__()
        self.transforms = wanted
        if wanted:
            self.transform = nn.Linear(config.width, config.width, bias=config.head_transform_bias)
            self.activation, self.norm = ACTIVATIONS[config.activation](), make_norm(config)

    def features(self, states: Tensor) -> Tensor:
        return self.norm(self.activation(self.transform(states))) if self.transforms else states
