"""What the network takes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from permlm.model.ranks import HIDDEN, Places


@dataclass(frozen=True)
class Batch:
    """Rows of tokens, and who may see whom. Only `tokens` is needed; the defaults describe plain encoding."""

    tokens: Tensor  # [B, T]
    ranks: Tensor | None = None  # [B, T], from 0 up; by default all 0, so that every token sees every other
    targets: Tensor | None = None  # [B, P], indices along T at which the query stream runs
    positions: Tensor | None = None  # [B, T], in the text; by default 0, 1, 2, … from the first real token
    segments: Tensor | None = None  # [B, T]; without them attention has no segment term
    real: Tensor | None = None  # [B, T], False at padding, which may be on either side
    backwards: Tensor | None = None  # [B], True for a row of reversed text, whose distances are negated
    reuse_len: int | None = None  # only the tokens at positions below this become memory; by default all

    def to(self, device: torch.device | str) -> Self:
        return self._map(lambda tensor: send(tensor, device))

    def rows(self, rows: slice) -> Self:
        return self._map(lambda tensor: tensor[rows])

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {name: change(value) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **changed)

    def text_positions(self) -> Tensor:
        if self.positions is not None:
            return self.positions
        index_BT = torch.arange(self.tokens.shape[1], device=self.tokens.device).expand_as(self.tokens)
        if self.real is None:
            return index_BT
        return index_BT - (self.real.long().cumsum(1) == 0).sum(1, keepdim=True)

    def directed(self, positions_BT: Tensor) -> Tensor:
        """Negating a row's positions negates its distances."""
        return positions_BT if self.backwards is None else positions_BT.where(~self.backwards[:, None], -positions_BT)

    def places(self) -> Places:
        ranks_BT = torch.zeros_like(self.tokens) if self.ranks is None else self.ranks
        if self.real is not None:
            ranks_BT = ranks_BT.masked_fill(~self.real, HIDDEN)
        # One row of ranks, positions or segments may stand for all.
        segments_BT = None if self.segments is None else self.segments.expand_as(self.tokens)
        positions_BT = self.directed(self.text_positions()).expand_as(self.tokens)
        return Places(ranks_BT.expand_as(self.tokens), positions_BT, segments_BT)


def send(tensor: Tensor, device: torch.device | str) -> Tensor:
    """`tensor.to(device)`, without waiting for a GPU to finish its earlier work."""
    return tensor.to(device, non_blocking=torch.device(device).type == "cuda" and not tensor.is_pinned())


def pad(rows: Sequence[Sequence[int] | np.ndarray], value: int = 0) -> Tensor:
    """Stack rows of unequal length, filling up on the right."""
    padded = np.full((len(rows), max(map(len, rows))), value, dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def filled(rows: Sequence[Sequence[int] | np.ndarray]) -> Tensor:
    """True where `pad(rows)` holds an entry of a row."""
    lengths_B = torch.tensor([len(row) for row in rows])
    return torch.arange(int(lengths_B.max())) < lengths_B[:, None]
