"""Relative positions: the sinusoids R, and where a distance is found among them."""

import torch
from torch import Tensor


def sinusoids(max_distance: int, width: int, device: torch.device) -> Tensor:
    """R for the distances +max_distance, …, 0, …, -max_distance."""
    distances_R = (max_distance - torch.arange(2 * max_distance + 1, device=device)).float()
    frequencies = 1 / 10_000 ** (torch.arange(0, width, 2, device=device).float() / width)
    angles = distances_R[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos()], dim=1)


def sinusoid_index(distance: Tensor, max_distance: int) -> Tensor:
    """The row of R for each distance. A longer one counts as the longest, which is all that `clamp_len` does."""
    return max_distance - distance.clamp(-max_distance, max_distance)
