"""The three ways to predict targets with one network: permutation, left-to-right and masked modelling."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.errors import UnsupportedError
from permlm.model.batch import Batch, pad, padding_mask, with_placeholders
from permlm.model.decoding import CachedDecoder, Decoder, DecodeState
from permlm.model.memory import Memory
from permlm.model.network import Network
from permlm.model.ranks import ranks_of

_PASS_TOKENS = 2048  # that decoding puts through the network at once


@dataclass
class Sample:
    """Training rows of one length, with targets and an order drawn for them. Each array is [rows, tokens]."""

    tokens: np.ndarray
    is_text: np.ndarray  # False at added separators, such as <sep> and <cls>
    is_target: np.ndarray
    ranks: np.ndarray
    seeds: list[tuple[int, ...]]  # for each row
    reuse_len: int = 0  # so many tokens become memory, and must rank below all the others

    def generators(self) -> list[np.random.Generator]:
        """One for each row. Its numbers do not depend on how a step is split among processes and micro-batches."""
        return [np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[0])) for seed in self.seeds]


class Objective(ABC):
    """How training rows are posed, what can be scored, and how to decode. An order lists the targets' indices."""

    name: ClassVar[str]  # under which a model is stored
    sees_right: ClassVar[bool] = True  # of a target
    autoregressive: ClassVar[bool] = True  # one pass scores a whole order, so a cache and memory work
    predicts_every_token: ClassVar[bool] = False  # of a training window
    uses_query_stream: ClassVar[bool] = False
    shift: ClassVar[int] = 0  # a target is predicted from the token so many places before it
    predicts_from: ClassVar[str]  # in words, for `explain`

    @abstractmethod
    def ranks(self, length: int, order: np.ndarray) -> np.ndarray: ...

    def pose(self, sample: Sample) -> Sample:
        """The rows as they are trained on. The labels are the tokens as they were before this call."""
        return sample

    def loss(self, network: Network, states_BPD: Tensor, labels_BP: Tensor, counted_BP: Tensor) -> Tensor:
        """Summed over the targets. `counted_BP` is False in the slots that only fill up a row."""
        return network.loss(states_BPD, labels_BP, counted_BP)

    @abstractmethod
    def target_states(
        self, network: Network, batch: Batch, mask_id: int, memory: Memory | None = None
    ) -> tuple[Tensor, Memory | None]:
        """From clean tokens with their ranks and targets, the state that predicts each target; and the next memory."""

    def can_score(self, length: int, order: np.ndarray) -> bool:
        return self.sees_right or np.array_equal(order, np.arange(length - len(order), length))

    def passes(self, ids: np.ndarray, order: np.ndarray, mask_id: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The ids and targets of each pass through the network that scoring an order takes."""
        yield ids, order

    @abstractmethod
    def decoder(self, network: Network, rows: list[DecodeState], mask_id: int, memory: Memory | None) -> Decoder: ...


class Plm(Objective):
    """Permutation modelling: each target given the context, and the targets before it in the order."""

    name = "plm"
    uses_query_stream = True
    predicts_from = "a target's query stream"

    def ranks(self, length: int, order: np.ndarray) -> np.ndarray:
        return ranks_of(length, order)

    def target_states(
        self, network: Network, batch: Batch, mask_id: int, memory: Memory | None = None
    ) -> tuple[Tensor, Memory | None]:
        # The input stays clean; the query stream keeps each target from its own token.
        output = network(with_placeholders(batch, mask_id) if network.config.placeholders else batch, memory)
        return output.query, output.memory

    def decoder(self, network: Network, rows: list[DecodeState], mask_id: int, memory: Memory | None) -> Decoder:
        rows = [row.with_placeholders(mask_id) for row in rows] if network.config.placeholders else rows
        return CachedDecoder(network, rows, memory, with_query=True)


class Clm(Objective):
    """Left-to-right modelling: every token given all that stand before it."""

    name = "clm"
    sees_right = False
    predicts_every_token = True
    shift = 1
    predicts_from = "the state of the token before the target"

    def ranks(self, length: int, order: np.ndarray) -> np.ndarray:
        return np.arange(length)

    def pose(self, sample: Sample) -> Sample:
        ranks_T = np.arange(sample.tokens.shape[1])
        return replace(sample, is_target=sample.is_text.copy(), ranks=np.tile(ranks_T, (len(sample.tokens), 1)))

    def target_states(
        self, network: Network, batch: Batch, mask_id: int, memory: Memory | None = None
    ) -> tuple[Tensor, Memory | None]:
        targets_BP = batch.targets
        assert targets_BP is not None
        if memory is None and batch.real is not None:  # a row's last token predicts nothing, so it counts as padding
            batch = replace(batch, real=batch.real & F.pad(batch.real[:, 1:], (0, 1)))
        output = network(replace(batch, targets=None), memory)
        # The first token has none before it, which leaves it the output bias.
        states_BTD = F.pad(output.content[:, :-1], (0, 0, 1, 0))
        return states_BTD.take_along_dim(targets_BP[:, :, None], 1), output.memory

    def decoder(self, network: Network, rows: list[DecodeState], mask_id: int, memory: Memory | None) -> Decoder:
        return CachedDecoder(network, [replace(row, ranks=row.positions) for row in rows], memory, with_query=False)


class Mlm(Objective):
    """Masked modelling: the targets are taken out of the input, so they learn nothing of each other."""

    name = "mlm"
    autoregressive = False
    predicts_from = "a pass of its own, in which the target and all later ones are mask tokens"

    def ranks(self, length: int, order: np.ndarray) -> np.ndarray:
        return ranks_of(length, [])

    def pose(self, sample: Sample) -> Sample:
        ranks_T = ranks_of(sample.tokens.shape[1], [], sample.reuse_len)
        return replace(sample, ranks=np.tile(ranks_T, (len(sample.tokens), 1)))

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
        parts = (x.split(size) for x in (self.tokens_BT, self.real_BT, self._asked()))
        for tokens_BT, real_BT, targets_BP in zip(*parts, strict=True):
            states_BTD = self.network(Batch(tokens_BT, real=real_BT)).content
            states.append(states_BTD.take_along_dim(targets_BP[:, :, None], 1))
        self.states_BPD = torch.cat(states)


OBJECTIVES = {objective.name: objective for objective in (Plm(), Clm(), Mlm())}


def objective_named(name: str) -> Objective:
    UnsupportedError.require(name in OBJECTIVES, f"unknown objective {name!r}")
    return OBJECTIVES[name]
