"""Rows of unequal length as one tensor."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

Rows = Sequence[Sequence[int] | np.ndarray]


def pad(rows: Rows) -> Tensor:
    """Stack the rows, filling up on the right with 0."""
    padded = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def pad_targets(rows: Rows) -> Tensor:
    """Spare slots repeat their row's targets. A 0 there would have a masked model mask the row's first token."""
    most = max(1, *map(len, rows))
    return pad([row if len(row) == most else np.resize(row, most) for row in rows])


def padding_mask(rows: Rows) -> Tensor:
    """True where `pad(rows)` holds an entry of a row."""
    lengths_B = torch.tensor([len(row) for row in rows])
    return torch.arange(int(lengths_B.max())) < lengths_B[:, None]
