"""The weights that a new network starts with."""

from torch import nn


def initialise(module: nn.Module) -> None:
    """As in XLNet and BERT: small normal weights, zero biases, and norms that change nothing."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif name.endswith("norm.weight"):
            nn.init.ones_(parameter)
        else:
            nn.init.normal_(parameter, std=0.02)
