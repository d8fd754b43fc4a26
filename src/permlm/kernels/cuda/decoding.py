"""Decoding with tensors of fixed shapes, so that a step can be replayed as a graph.

Each step attends to the cache's whole capacity. The slots that are not filled yet rank above everything.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.kernels.cuda.graphs import Replayed
from permlm.model.cache import KeyValues, Past
from permlm.model.decoding import CachedDecoder, Decoder
from permlm.model.ranks import HIDDEN, TokenIndex

FEWEST_STEPS = 12  # for a graph to pay off: recording and checking it cost about four steps


@dataclass
class _Slots(KeyValues):
    slot: Tensor | None = None

    def append_keys(self, key_BNTH: Tensor, value_BNTH: Tensor) -> KeyValues:
        key_BNKH, value_BNKH = (
            self.key.index_copy_(2, self.slot, key_BNTH),
            self.value.index_copy_(2, self.slot, value_BNTH),
        )
        return KeyValues(self.distance_key, key_BNKH, value_BNKH)


@dataclass(frozen=True)
class _FixedPast(Past):
    """Writes each step into fixed buffers. `tokens` has a slot for every key; networks with memory never read it."""

    def keys_with(self, content: TokenIndex) -> TokenIndex:
        assert self.index is not None
        return TokenIndex(
            self._put(self.index.ranks, content.ranks), self._put(self.index.positions, content.positions)
        )

    def tokens_with(self, tokens_BT: Tensor) -> Tensor:
        assert self.tokens is not None
        return self._put(self.tokens, tokens_BT)

    def _put(self, columns_BK: Tensor, new_B1: Tensor) -> Tensor:
        return columns_BK.index_copy_(1, self.layers[0].slot, new_B1)  # type: ignore[attr-defined]


class ReplayedDecoder(Decoder):
    """Takes over from a `CachedDecoder` that has read the known tokens, and runs each step as a CUDA graph."""

    def __init__(self, start: CachedDecoder) -> None:
        self.network, self.step = start.network, 0
        self.targets_BP, self.states_BPD = start.targets_BP, start.states_BPD
        self.with_query, self.first_rank, self.max_distance = (
            start.with_query,
            start.first_rank,
            start.past.max_distance,
        )
        assert start.past.index is not None and start.past.tokens is not None
        index, self.n_known = start.past.index, start.cache[0].length
        spare, tokens_BT = start.cache[0].capacity - self.n_known, start.past.tokens
        self.distance_keys = [layer.distance_key for layer in start.cache]
        self.buffers = [F.pad(index.ranks, (0, spare), value=HIDDEN + 1), F.pad(index.positions, (0, spare))]
        self.buffers.append(F.pad(tokens_BT, (self.n_known - tokens_BT.shape[1], spare)))
        for buffer in (x for layer in start.cache for x in (layer.key, layer.value)):
            buffer[:, :, self.n_known :] = 0
            self.buffers.append(buffer)
        self.replayed = Replayed("a decoding step", self._step)

    def select(self, rows_B: Tensor) -> None:
        if len(rows_B) == len(self.targets_BP):
            for buffer in self.buffers:
                buffer.copy_(buffer[rows_B])
        else:
            self.buffers = [buffer[rows_B] for buffer in self.buffers]
            self.replayed.graphs.clear()  # they point to the old buffers
        super().select(rows_B)

    def advance(self, tokens_B: Tensor) -> None:
        step_1 = torch.full([1], self.step, device=tokens_B.device)
        [states_B1D] = self.replayed(tokens_B[:, None], self.targets_BP[:, self.step : self.step + 2], step_1)
        self.states_BPD = states_B1D.clone()
        self.step += 1

    def _step(self, tokens_B1: Tensor, positions_B2: Tensor, step_1: Tensor) -> list[Tensor]:
        ranks_BK, positions_BK, tokens_BK, *cached = self.buffers
        parts = zip(self.distance_keys, cached[::2], cached[1::2], strict=True)
        slot_1, ranks_B1 = step_1 + self.n_known, (step_1 + self.first_rank).expand_as(tokens_B1)
        past = _FixedPast(
            [_Slots(*part, slot_1) for part in parts], TokenIndex(ranks_BK, positions_BK), self.max_distance, tokens_BK
        )
        query = TokenIndex(ranks_B1 + 1, positions_B2[:, 1:]) if self.with_query else None
        output = self.network.streams(tokens_B1, TokenIndex(ranks_B1, positions_B2[:, :1]), query, past)
        states_B1D = output.query if self.with_query else output.content
        assert states_B1D is not None
        return [states_B1D]
