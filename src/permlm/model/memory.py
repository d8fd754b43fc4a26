"""Transformer-XL's memory: each layer's inputs from earlier text, detached."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from permlm.errors import UnsupportedError
from permlm.model.batch import Batch
from permlm.model.config import NetworkConfig
from permlm.model.ranks import HIDDEN, TokenIndex


@dataclass(frozen=True)
class Memory:
    """A fixed number of slots for each row. The real ones are at the right, the newest last."""

    states: Tensor  # [L, B, M, D]
    real: Tensor  # [B, M]

    @classmethod
    def empty(cls, config: NetworkConfig, rows: int, length: int, device: torch.device | str | None = None) -> Self:
        """A memory that holds nothing yet.

        Args:
            config: `lm.network.config`.
            rows: As many as each batch has.
            length: The most tokens that a row remembers.
            device: That of the network. By default, PyTorch's default device.

        Example:
            >>> memory = permlm.Memory.empty(lm.network.config, rows=1, length=4)
            >>> lm.network(permlm.Batch(torch.tensor([[11, 12, 13]])), memory).memory.real
            tensor([[False,  True,  True,  True]])
        """
        message = f"memory needs relative positions, and this network has {config.positions} ones"
        UnsupportedError.require(config.supports_memory, message)
        states = torch.zeros(config.n_layers, rows, length, config.width, device=device)
        return cls(states, torch.zeros(rows, length, dtype=torch.bool, device=device))

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        """The rows of all parts, one after another."""
        if len(parts) == 1:
            return parts[0]
        return cls(torch.cat([part.states for part in parts], 1), torch.cat([part.real for part in parts]))

    def __len__(self) -> int:
        return self.real.shape[1]

    def reset(self, rows_B: Tensor) -> Self:
        """A memory in which some rows have forgotten everything.

        Args:
            rows_B: True, or 1, for each row that starts a new text.

        Example:
            >>> memory = permlm.Memory.empty(lm.network.config, rows=2, length=4)
            >>> memory = lm.network(permlm.Batch(torch.full((2, 4), 11)), memory).memory
            >>> memory.reset(torch.tensor([True, False])).real.sum(1)
            tensor([0, 4])
        """
        return type(self)(self.states, self.real & ~rows_B.bool()[:, None])

    def index(self, batch: Batch) -> TokenIndex:
        # Memory ranks lowest, so every token sees it. An empty slot ranks above even padding, so no token does.
        ranks_BM = torch.where(self.real, -HIDDEN, HIDDEN + 1)
        positions_BM = torch.arange(-len(self), 0, device=self.real.device).expand_as(self.real)
        return TokenIndex(ranks_BM, batch.directed(positions_BM))

    def advance(self, inputs: Sequence[Tensor], batch: Batch) -> Self:
        """The next memory: this one, and then each layer's inputs at the batch's real tokens, in text order."""
        positions_BT = batch.text_positions()
        kept_BT = batch.index().ranks < HIDDEN
        if batch.reuse_len is not None:
            kept_BT = kept_BT & (positions_BT < batch.reuse_len)
        real_BK = torch.cat([self.real, kept_BT], 1)
        earlier_BM = torch.arange(-len(self), 0, device=self.real.device).expand_as(self.real)
        age_BK = torch.cat([earlier_BM, positions_BT], 1).masked_fill(~real_BK, -HIDDEN)
        newest_BM = age_BK.argsort(dim=1, stable=True)[:, positions_BT.shape[1] :]
        rows_B1 = torch.arange(len(real_BK), device=real_BK.device)[:, None]
        inputs_LBTD = torch.stack([x_BQD[:, : positions_BT.shape[1]].detach() for x_BQD in inputs])
        states_LBKD = torch.cat([self.states, inputs_LBTD.to(self.states.dtype)], 2)
        return type(self)(states_LBKD[:, rows_B1, newest_BM], real_BK.gather(1, newest_BM))
