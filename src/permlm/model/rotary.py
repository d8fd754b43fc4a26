"""Rotary positions: q and k are turned by angles that grow with the position, so q·k depends on their distance."""

import torch
from torch import Tensor


def rotation(positions_BT: Tensor, head_width: int, base: float) -> Tensor:
    """[2, B, 1, T, H]: the cosines and the sines. Feature i is paired with feature i + H/2."""
    frequencies = 1 / base ** (torch.arange(0, head_width, 2, device=positions_BT.device).float() / head_width)
    angles = positions_BT[:, None, :, None].float() * frequencies
    cosines, sines = angles.cos(), angles.sin()
    return torch.stack([torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)])


def rotate(x_BNTH: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return x_BNTH
    first, second = x_BNTH.chunk(2, -1)
    return (x_BNTH * rotation[0] + torch.cat([second, first], -1) * rotation[1]).to(x_BNTH.dtype)
