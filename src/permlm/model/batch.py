"""The network's input: rows of tokens with their ranks, and the padding that gives rows one length."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from permlm.errors import SettingsError
from permlm.model.ranks import HIDDEN, TokenIndex

_Rows = Sequence[Sequence[int] | np.ndarray]


@dataclass(frozen=True)
class Batch:
    """Rows of tokens, and who may see whom. Only `tokens` is needed; the defaults describe plain encoding.

    Tensors may be of any integer type, and one row may stand for all rows.

    Args:
        tokens: [B, T] ids.
        ranks: [B, T] numbers, of which only the order counts, so they may be fractions. A token sees those of no
            higher rank, and a target's query those of lower rank. By default every token sees every other,
            or in a decoder such as GPT-2, those on its left.
        targets: [B, P] indices along T at which the query stream runs.
        positions: [B, T], in the text. By default 0, 1, 2, … from the first real token.
        segments: [B, T]. Without them, relative attention has no segment term.
        real: [B, T], False or 0 at padding, which may be on either side.
        backwards: [B], True for a row of reversed text, whose distances are negated.
        reuse_len: Only the tokens at positions below this become memory. By default all do.

    Example:
        >>> tokens, ranks = torch.tensor([[11, 12, 13, 14]]), torch.tensor([[0, 2, 0, 1]])
        >>> lm.network(permlm.Batch(tokens, ranks, targets=torch.tensor([[3, 1]]))).query.shape
        torch.Size([1, 2, 128])
    """

    tokens: Tensor
    ranks: Tensor | None = None
    targets: Tensor | None = None
    positions: Tensor | None = None
    segments: Tensor | None = None
    real: Tensor | None = None
    backwards: Tensor | None = None
    reuse_len: int | None = None

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        return self._map(lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def rows(self, rows: slice) -> Self:
        return self._map(lambda tensor: tensor[rows])

    def _map(self, change: Callable[[Tensor], Tensor]) -> Self:
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {name: change(value) for name, value in values.items() if isinstance(value, Tensor)}
        return replace(self, **changed)

    def standardised(self, causal: bool = False) -> Self:
        """In int64 and bool, with every tensor at its full shape. `causal` ranks default to the positions."""
        if self.tokens.ndim != 2:
            raise SettingsError(f"Batch.tokens must have the shape [rows, tokens], not {[*self.tokens.shape]}")
        rows, length = self.tokens.shape
        changed: dict[str, Any] = {}
        for name, convert in _CONVERSIONS.items():
            if (tensor := getattr(self, name)) is not None:
                shape = {"targets": (rows, *tensor.shape[-1:]), "backwards": (rows,)}.get(name, (rows, length))
                sizes = zip(tensor.shape[::-1], shape[::-1], strict=False)
                if not 0 < tensor.ndim <= len(shape) or any(size != full and size != 1 for size, full in sizes):
                    raise SettingsError(f"Batch.{name} has the shape {[*tensor.shape]}, and needs {[*shape]}")
                changed[name] = convert(tensor, name).expand(shape)
        batch = replace(self, **changed)
        return replace(batch, ranks=batch.text_positions()) if causal and batch.ranks is None else batch

    def text_positions(self) -> Tensor:
        if self.positions is not None:
            return self.positions
        index_BT = torch.arange(self.tokens.shape[1], device=self.tokens.device).expand_as(self.tokens)
        if self.real is None:
            return index_BT
        return index_BT - (self.real.long().cumsum(1) == 0).sum(1, keepdim=True)

    def span(self) -> int:
        """How many positions the rows cover, counting from 0 or below."""
        if self.positions is None:
            return self.tokens.shape[1]
        return int(self.positions.max() - self.positions.min().clamp(max=0)) + 1

    def directed(self, positions_BT: Tensor) -> Tensor:
        """Negating a row's positions negates its distances."""
        return positions_BT if self.backwards is None else positions_BT.where(~self.backwards[:, None], -positions_BT)

    def index(self) -> TokenIndex:
        """The ranks, positions and segments of a standardised batch. Padding gets the rank `HIDDEN`."""
        ranks_BT = torch.zeros_like(self.tokens) if self.ranks is None else self.ranks
        if self.real is not None:
            ranks_BT = ranks_BT.masked_fill(~self.real, HIDDEN)
        return TokenIndex(ranks_BT, self.directed(self.text_positions()), self.segments)


def _integers(tensor: Tensor, name: str) -> Tensor:
    if tensor.is_floating_point():
        SettingsError.require(torch.equal(tensor, tensor.round()), f"Batch.{name} must hold whole numbers")
    return tensor.long()


def _ranks(tensor: Tensor, name: str) -> Tensor:
    """A fractional rank becomes the number of lower ranks in its row, which keeps both the order and the ties."""
    if not tensor.is_floating_point():
        return tensor.long()
    SettingsError.require(not tensor.isnan().any(), f"Batch.{name} holds NaN, which has no place in an order")
    tensor = tensor.detach().contiguous()
    return torch.searchsorted(tensor.sort().values, tensor)


def _mask(tensor: Tensor, name: str) -> Tensor:
    return tensor.bool()


_CONVERSIONS = dict.fromkeys(["tokens", "targets", "positions", "segments"], _integers)
_CONVERSIONS |= {"ranks": _ranks, "real": _mask, "backwards": _mask}


def with_placeholders(batch: Batch, mask_id: int) -> Batch:
    """For a masked model: give each hidden token a mask token of rank 0 at its position, as MPNet does.

    The first target is then predicted exactly as the masked model would predict it. Only gaps with context after them
    get placeholders. In open-ended text they would tell its length, so a prefix's score would depend on what follows.
    """
    batch = batch.standardised()
    index = batch.index()
    real_BT = torch.ones_like(index.ranks, dtype=torch.bool) if batch.real is None else batch.real
    last_known_B1 = index.positions.masked_fill(index.ranks != 0, -1).amax(1, keepdim=True)
    in_gap_BT = real_BT & (index.ranks > 0) & (index.positions < last_known_B1)
    if not (most := int(in_gap_BT.sum(1).max())):
        return batch
    chosen_BP = in_gap_BT.long().argsort(dim=1, descending=True, stable=True)[:, :most]
    whole = index.then(replace(index.take(chosen_BP), ranks=torch.zeros_like(chosen_BP)))
    tokens_BT = torch.cat([batch.tokens, torch.full_like(chosen_BP, mask_id)], 1)
    real_BT = torch.cat([real_BT, in_gap_BT.gather(1, chosen_BP)], 1)
    return Batch(tokens_BT, whole.ranks, batch.targets, whole.positions, whole.segments, real_BT)


def pad(rows: _Rows) -> Tensor:
    """Stack the rows, filling up on the right with 0."""
    padded = np.zeros((len(rows), max(map(len, rows))), dtype=np.int64)
    for target, row in zip(padded, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(padded)


def pad_targets(rows: _Rows) -> Tensor:
    """Pad by repeating each row's targets. Padding with 0 would make a masked model mask the row's first token."""
    most = max(1, *map(len, rows))
    return pad([row if len(row) == most else np.resize(row, most) for row in rows])


def padding_mask(rows: _Rows) -> Tensor:
    """True where `pad(rows)` holds an entry of a row."""
    lengths_B = torch.tensor([len(row) for row in rows])
    return torch.arange(int(lengths_B.max())) < lengths_B[:, None]
