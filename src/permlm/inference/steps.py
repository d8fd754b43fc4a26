"""Choosing tokens one at a time, in any order, for many rows at once. `fill` and `generate` are built on this."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.formats.model import Model
from permlm.inference.questions import BATCH_TOKENS, distributions
from permlm.model.batch import Batch, filled, pad
from permlm.model.memory import Memory
from permlm.model.ranks import Places


@dataclass(frozen=True)
class Canvas:
    """The tokens that are known, each at its position. Any position not listed here is a hidden gap."""

    tokens: Sequence[int]
    positions: Sequence[int]
    ranks: Sequence[int]
    targets: Sequence[int]  # the positions to fill, in order; as many in every row


class Steps(ABC):
    """`log_probs` is [B, V], for each row's next target. Use it inside `model.evaluating()`."""

    log_probs: Tensor

    @abstractmethod
    def advance(self, tokens_B: Tensor, parents_B: Tensor | None = None) -> None:
        """Put tokens at the current targets, and go on to the next. Row b continues the row `parents[b]`."""


def begin(model: Model, canvases: Sequence[Canvas], memory: Memory | None = None) -> Steps:
    return (_Masked if model.pretraining.objective == "mlm" else _Cached)(model, canvases, memory)


class _Cached(Steps):
    """Tokens are fed in their order with their own positions, so each step runs one token and one query."""

    def __init__(self, model: Model, canvases: Sequence[Canvas], memory: Memory | None) -> None:
        self.model, self.step, network = model, 0, model.network
        self.causal = model.pretraining.objective == "clm"
        known = [canvas.tokens for canvas in canvases]
        ranks = [canvas.positions if self.causal else canvas.ranks for canvas in canvases]
        # One more slot of padding, so that even a row with no context has a key to look past.
        tokens, ranks_BT, positions = (
            F.pad(pad(rows), (0, 1)) for rows in (known, ranks, [c.positions for c in canvases])
        )
        batch = Batch(tokens, ranks_BT, positions=positions, real=F.pad(filled(known), (0, 1))).to(network.device)
        self.targets_BP = pad([canvas.targets for canvas in canvases]).to(network.device)
        self.rank = int(ranks_BT.max()) + 1
        span = max(int(positions.max()), int(self.targets_BP.max())) + 1 + (0 if memory is None else len(memory))
        self.cache = network.open_cache(span, batch, memory)
        self._feed(batch.tokens, batch.places(), [len(row) for row in known])

    def advance(self, tokens_B: Tensor, parents_B: Tensor | None = None) -> None:
        if parents_B is not None:
            self.cache, self.targets_BP = self.cache.rows(parents_B), self.targets_BP[parents_B]
        filled_now = self._target()
        self.step += 1
        self._feed(tokens_B[:, None], filled_now, [1] * len(tokens_B))

    def _target(self) -> Places:
        positions_B1 = self.targets_BP[:, self.step, None]
        return Places(torch.full_like(positions_B1, self.rank + self.step), positions_B1)

    def _feed(self, tokens_BT: Tensor, places: Places, lengths: list[int]) -> None:
        query = None if self.causal else self._target()
        output, self.cache = self.model.network.extend(self.cache, tokens_BT, places, query)
        if output.query is not None:
            states_BD = output.query[:, 0]
        else:
            assert output.content is not None
            states_BD = F.pad(output.content, (0, 0, 1, 0))[range(len(lengths)), lengths]
        self.log_probs = distributions(self.model, states_BD)


class _Masked(Steps):
    """A masked model has no order to cache: every step reads the whole text again, with masks in the gaps."""

    def __init__(self, model: Model, canvases: Sequence[Canvas], memory: Memory | None) -> None:
        assert memory is None
        self.model, self.step, device = model, 0, model.network.device
        rows = []
        for canvas in canvases:
            rows.append(np.full(max([*canvas.positions, *canvas.targets]) + 1, model.tokenizer.special.mask))
            rows[-1][list(canvas.positions)] = canvas.tokens
        self.tokens_BT, self.real_BT = pad(rows).to(device), filled(rows).to(device)
        self.targets_BP = pad([canvas.targets for canvas in canvases]).to(device)
        self._read()

    def advance(self, tokens_B: Tensor, parents_B: Tensor | None = None) -> None:
        if parents_B is not None:
            self.tokens_BT, self.real_BT = self.tokens_BT[parents_B], self.real_BT[parents_B]
            self.targets_BP = self.targets_BP[parents_B]
        self.tokens_BT = self.tokens_BT.scatter(1, self.targets_BP[:, self.step, None], tokens_B[:, None])
        self.step += 1
        self._read()

    def _read(self) -> None:
        size, states = max(1, BATCH_TOKENS // self.tokens_BT.shape[1]), []
        parts = (x.split(size) for x in (self.tokens_BT, self.real_BT, self.targets_BP[:, self.step]))
        for tokens_BT, real_BT, target_B in zip(*parts, strict=True):
            states.append(self.model.network(Batch(tokens_BT, real=real_BT)).content[range(len(target_B)), target_B])
        self.log_probs = distributions(self.model, torch.cat(states))


def ordinary_tokens(model: Model) -> Tensor:
    """[V]: True for the tokens that stand for text. The embedding may have rows that no token uses."""
    ordinary_V = torch.zeros(model.network.config.vocab_size, dtype=torch.bool)
    ordinary_V[: model.tokenizer.vocab_size] = True
    ordinary_V[list(model.tokenizer.special.all)] = False
    return ordinary_V.to(model.network.device)
