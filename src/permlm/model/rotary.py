"""Rotary positions (Su et al. 2021): q and k turn with their positions, so that q·k depends on their distance."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from permlm.errors import SettingsError


@dataclass(frozen=True)
class RotaryScaling:
    """Slower turning, for texts that are longer than those of the first pretraining.

    "linear" slows every pair of features. The other kinds spare the fast pairs, which tell near positions apart.
    """

    kind: Literal["linear", "llama3", "yarn"]
    factor: float
    first_length: int = 1  # of those texts
    few_turns: float = 1.0  # a pair that made fewer in that length is slowed by the whole factor
    many_turns: float = 32.0  # and one that made more is not slowed
    whole_pairs: bool = True  # yarn: the slope between the two starts and ends at a pair
    gain: float = 1.0  # yarn: it multiplies q and k

    def __post_init__(self) -> None:
        SettingsError.require(self.kind in ("linear", "llama3", "yarn"), f"unknown rotary scaling {self.kind!r}")
        numbers = self.factor, self.first_length, self.few_turns, self.many_turns - self.few_turns, self.gain
        SettingsError.require(all(0 < x < math.inf for x in numbers), f"this rotary scaling is impossible: {self}")

    def slowed(self, frequencies_F: Tensor, base: float) -> Tensor:
        if self.kind == "linear":
            return frequencies_F / self.factor
        if self.kind == "llama3":  # the slope is even in the turns
            turns_F = self.first_length * frequencies_F / math.tau
            share_F = (self.many_turns - turns_F) / (self.many_turns - self.few_turns)
        else:  # or in their logarithm, which is the number of the pair
            count, ends = len(frequencies_F), (self.many_turns, self.few_turns)
            first, last = (count * math.log(self.first_length / (math.tau * turns), base) for turns in ends)
            first, last = (math.floor(first), math.ceil(last)) if self.whole_pairs else (first, last)
            first, last = max(first, 0), min(last, 2 * count - 1)
            share_F = (torch.arange(count, device=frequencies_F.device) - first) / (last - first or 0.001)
        return frequencies_F.lerp(frequencies_F / self.factor, share_F.clamp(0, 1))


def rotation(positions_BT: Tensor, head_width: int, base: float, scaling: RotaryScaling | None) -> Tensor:
    """[2, B, 1, T, H]: the cosines and the sines. Feature i is paired with feature i + H/2."""
    frequencies_F = 1 / base ** (torch.arange(0, head_width, 2, device=positions_BT.device).float() / head_width)
    angles = positions_BT[:, None, :, None].float() * (
        scaling.slowed(frequencies_F, base) if scaling else frequencies_F
    )
    cosines, sines = angles.cos(), angles.sin()
    turns = torch.stack([torch.cat([cosines, cosines], -1), torch.cat([-sines, sines], -1)])
    return turns * scaling.gain if scaling else turns


def rotate(x_BNTH: Tensor, rotation: Tensor | None) -> Tensor:
    if rotation is None:
        return x_BNTH
    first, second = x_BNTH.chunk(2, -1)
    return (x_BNTH * rotation[0] + torch.cat([second, first], -1) * rotation[1]).to(x_BNTH.dtype)
