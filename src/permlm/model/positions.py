"""Relative positions: the sinusoids R, and where a distance is found among them."""

import torch
from torch import Tensor

from permlm.model.ranks import Places


def sinusoids(reach: int, width: int, device: torch.device) -> Tensor:
    """R for the distances +reach, …, 0, …, -reach."""
    distances_R = (reach - torch.arange(2 * reach + 1, device=device)).float()
    frequencies = 1 / 10_000 ** (torch.arange(0, width, 2, device=device).float() / width)
    angles = distances_R[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def distances(queries: Places, keys: Places) -> Tensor:
    return queries.positions[:, :, None] - keys.positions[:, None, :]


def sinusoid_index(distance: Tensor, reach: int) -> Tensor:
    """The row of R for each distance. One beyond the reach counts as the reach, which is all that `clamp_len` does."""
    return reach - distance.clamp(-reach, reach)
