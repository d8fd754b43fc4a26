"""Masked modelling: the targets are taken out of the input, so they learn nothing of each other."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from permlm.model.batch import Batch, pad, padding_mask
from permlm.model.decoding import Decoder, DecodeState
from permlm.model.memory import Memory
from permlm.model.network import Network
from permlm.model.objectives import Objective
from permlm.model.ranks import ranks_of

_PASS_TOKENS = 2048  # that decoding puts through the network at once


class Mlm(Objective):
    autoregressive = False
    predicts_from = "a pass of its own, in which the target and all later ones are mask tokens"

    def ranks(self, length: int, order: np.ndarray, split: int = 0) -> np.ndarray:
        return ranks_of(length, [], split)

    def target_states(
        self, network: Network, batch: Batch, mask_id: int, memory: Memory | None = None
    ) -> tuple[Tensor, Memory | None]:
        assert batch.targets is not None
        output = network(replace(batch, tokens=batch.tokens.scatter(1, batch.targets, mask_id), targets=None), memory)
        return output.content.take_along_dim(batch.targets[:, :, None], 1), output.memory

    def passes(self, ids: np.ndarray, order: np.ndarray, mask_id: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """It has to be shown each answer before it can use it."""
        for step in range(len(order)):
            masked = ids.copy()
            masked[order[step:]] = mask_id
            yield masked, order[step : step + 1]

    def decoder(self, network: Network, rows: list[DecodeState], mask_id: int, memory: Memory | None) -> Decoder:
        assert memory is None
        return UnmaskingDecoder(network, rows, mask_id)


class UnmaskingDecoder(Decoder):
    """With no order to cache, every step reads the whole text again, with masks in the gaps."""

    def __init__(self, network: Network, rows: list[DecodeState], mask_id: int) -> None:
        super().__init__(network, rows)
        texts = [np.full(max([*row.positions, *row.targets]) + 1, mask_id) for row in rows]
        for text, row in zip(texts, rows, strict=True):
            text[list(row.positions)] = row.tokens
        self.tokens_BT, self.real_BT = pad(texts).to(network.device), padding_mask(texts).to(network.device)
        self._read()

    def select(self, rows_B: Tensor) -> None:
        super().select(rows_B)
        self.tokens_BT, self.real_BT = self.tokens_BT[rows_B], self.real_BT[rows_B]

    def advance(self, tokens_B: Tensor) -> None:
        self.tokens_BT = self.tokens_BT.scatter(1, self.targets_BP[:, self.step, None], tokens_B[:, None])
        self.step += 1
        self._read()

    def _read(self) -> None:
        size, states = max(1, _PASS_TOKENS // self.tokens_BT.shape[1]), []
        parts = (x.split(size) for x in (self.tokens_BT, self.real_BT, self.targets_BP[:, self.step]))
        for tokens_BT, real_BT, target_B in zip(*parts, strict=True):
            states.append(self.network(Batch(tokens_BT, real=real_BT)).content[range(len(target_B)), target_B])
        self.states_BD = torch.cat(states)
