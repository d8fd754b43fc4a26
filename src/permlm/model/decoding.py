"""Choosing tokens one at a time, in any order, for many rows at once. `fill` and `generate` are built on this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.model.batch import Batch, pad, padding_mask
from permlm.model.cache import LayerCache, Past
from permlm.model.memory import Memory
from permlm.model.network import Network
from permlm.model.ranks import TokenIndex


@dataclass(frozen=True)
class DecodeState:
    """The tokens that are known, each at its position. Any position not listed here is a hidden gap."""

    tokens: Sequence[int]
    positions: Sequence[int]
    ranks: Sequence[int]
    targets: Sequence[int]  # the positions to fill, in order; as many in every row
    has_free_order: bool = False  # each row chooses on the way which target comes next

    def with_placeholders(self, mask_id: int) -> "DecodeState":
        """A mask token in every gap before the last known token. It stays when the gap is filled."""
        known = set(self.positions)
        gaps = [position for position in range(max(known, default=0)) if position not in known]
        tokens, ranks = [*self.tokens, *[mask_id] * len(gaps)], [*self.ranks, *[0] * len(gaps)]
        return replace(self, tokens=tokens, positions=[*self.positions, *gaps], ranks=ranks)


class Decoder(ABC):
    states_BPD: Tensor  # that predict each row's next target; in a free order, each of its open ones
    has_free_order = False

    def __init__(self, network: Network, rows: list[DecodeState]) -> None:
        self.network, self.step, self.has_free_order = network, 0, rows[0].has_free_order
        self.targets_BP = pad([row.targets for row in rows]).to(network.device)

    def select(self, rows_B: Tensor) -> None:
        """Keep, repeat or reorder rows before the next step, as a beam search does."""
        self.targets_BP = self.targets_BP[rows_B]

    def take_next(self, places_B: Tensor) -> None:
        """In a free order: move one of each row's open targets to the front of them."""
        open_BP = self.targets_BP[:, self.step :]
        is_later_BP = torch.arange(open_BP.shape[1], device=open_BP.device) != places_B[:, None]
        open_BP.copy_(open_BP.gather(1, is_later_BP.long().argsort(dim=1, stable=True)))

    def _asked(self) -> Tensor:
        """[B, P]: the positions to predict now."""
        return self.targets_BP[:, self.step : None if self.has_free_order else self.step + 1]

    @abstractmethod
    def advance(self, tokens_B: Tensor) -> None:
        """Put tokens at the current targets, and go on to the next."""


class CachedDecoder(Decoder):
    """Tokens are fed in their order with their own positions, so each step runs one token and its queries."""

    def __init__(self, network: Network, rows: list[DecodeState], memory: Memory | None, with_query: bool) -> None:
        super().__init__(network, rows)
        self.with_query, known = with_query, [row.tokens for row in rows]
        # One more column of padding, so that attention has a key even if no row has any context.
        columns = known, [row.ranks for row in rows], [row.positions for row in rows]
        tokens_BT, ranks_BT, positions_BT = (F.pad(pad(column), (0, 1)) for column in columns)
        batch = Batch(tokens_BT, ranks_BT, positions=positions_BT, real=F.pad(padding_mask(known), (0, 1)))
        batch, self.first_rank = batch.to(network.device), int(ranks_BT.max()) + 1
        past = network.past(max(int(positions_BT.max()), int(self.targets_BP.max())) + 1, batch, memory)
        capacity = (0 if memory is None else len(memory)) + tokens_BT.shape[1] + self.targets_BP.shape[1] - 1
        self.cache = [LayerCache(layer, capacity) for layer in past.layers]
        self.past = Past(self.cache, past.index, past.max_distance)
        self._feed(batch.tokens, batch.index(), [len(row) for row in known])

    def select(self, rows_B: Tensor) -> None:
        super().select(rows_B)
        for layer in self.cache:
            layer.select(rows_B)
        assert self.past.index is not None and self.past.tokens is not None
        self.past = replace(self.past, index=self.past.index[rows_B], tokens=self.past.tokens[rows_B])

    def advance(self, tokens_B: Tensor) -> None:
        chosen = self._targets()[:, :1]
        self.step += 1
        self._feed(tokens_B[:, None], chosen, [1] * len(tokens_B))

    def _targets(self) -> TokenIndex:
        positions_BP = self._asked()
        return TokenIndex(torch.full_like(positions_BP, self.first_rank + self.step), positions_BP)

    def _feed(self, tokens_BT: Tensor, index: TokenIndex, lengths: list[int]) -> None:
        output = self.network.streams(tokens_BT, index, self._targets() if self.with_query else None, self.past)
        self.past = replace(self.past, index=self.past.keys_with(index), tokens=self.past.tokens_with(tokens_BT))
        if output.query is not None:
            self.states_BPD = output.query
        else:
            assert output.content is not None
            self.states_BPD = F.pad(output.content, (0, 0, 1, 0))[range(len(lengths)), lengths, None]
