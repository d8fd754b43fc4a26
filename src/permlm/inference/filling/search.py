"""The one search for fillings: a token at a time in any order, keeping the best or drawing at random."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from permlm.engine.requests import Choice, DecodeRequest, DecodeState
from permlm.inference.filling.constraints import Constraints, Placement, Slot
from permlm.inference.filling.gaps import OPEN
from permlm.inference.filling.groups import GapGroup

Parts = tuple[tuple[int, ...], ...]  # the tokens of each gap
OrderName = Literal["left", "right", "random", "confident"]


class Order(NamedTuple):
    name: OrderName = "left"
    seed: int = 0

    def of(self, positions: list[int]) -> list[int]:
        """A confident order is chosen on the way, since it depends on the tokens so far."""
        if self.name == "random":
            return np.random.default_rng([self.seed, len(positions)]).permutation(positions).tolist()
        return positions[::-1] if self.name == "right" else positions


@dataclass(frozen=True)
class Proposal:
    parts: Parts
    placement: int = 0
    log_prob: float = 0.0
    log_weight: float = 0.0  # of a drawn one: the probability that the constraints left, multiplied over its steps
    steps: tuple[tuple[int, float], ...] = ()  # each token's position in the window, and its log-probability


@dataclass
class Search:
    """For one group of gaps, at one length each. The engine runs its `requests`, and it then has its `proposals`."""

    constraints: Constraints
    group: GapGroup
    lengths: Sequence[int]
    width: int  # how many proposals to keep, or to draw
    placements: list[Placement]  # each proposal has the tokens of one of these
    order: Order
    rng: np.random.Generator | None = None  # None for a beam search
    temperature: float = 1.0
    log_weight: float = 0.0  # with which each draw starts
    shorter: Sequence[int] = ()  # lengths to propose on the way, for a decoder, which cannot see where a gap ends

    def __post_init__(self) -> None:
        empty, n_placements = Proposal(tuple((OPEN,) * length for length in self.lengths)), len(self.placements)
        if self.rng is None or not n_placements:
            self._rows = [replace(empty, placement=placement) for placement in range(n_placements)]
        else:
            start = replace(empty, log_weight=self.log_weight + math.log(n_placements))
            self._rows = [
                replace(start, placement=x) for x in self.rng.integers(n_placements, size=self.width).tolist()
            ]
        self.proposals, self.requests = self._rows, list[DecodeRequest]()
        if self._rows and sum(self.lengths):
            request = self.group.request(empty.parts)
            slots = [(gap, step) for gap, n in zip(self.group.gaps, self.lengths, strict=True) for step in range(n)]
            self._ids, self._slots = request.ids, dict(zip(request.order.tolist(), slots, strict=True))
            self.proposals, self._start = [], self._first_state()
            self.requests = [DecodeRequest(self._start, self._choose, max(self.width, 2 * n_placements))]

    def _first_state(self) -> DecodeState:
        """A decoder also steps through the known tokens between two gaps."""
        known, targets = np.flatnonzero(self._ids != OPEN).tolist(), self.order.of(list(self._slots))
        if not self.group.abilities.fills_gaps:
            known, targets = list(range(targets[0])), list(range(targets[0], targets[-1] + 1))
        return DecodeState(self._ids[known].tolist(), known, [0] * len(known), targets, self.order.name == "confident")

    def _choose(self, number: int, logits_BPV: Tensor) -> Choice:
        """At first the engine has one row, which all of ours go on from."""
        rows, targets = self._rows, self._start.targets
        log_probs_BPV = logits_BPV.log_softmax(2).expand(len(rows), -1, -1)
        positions, places, log_probs_BV = [targets[number]] * len(rows), [0] * len(rows), log_probs_BPV[:, 0]
        if self._start.has_free_order:
            positions, places = map(list, zip(*map(self._surest, rows, log_probs_BPV), strict=True))
            log_probs_BV = log_probs_BPV[range(len(rows)), places]
        if number + 1 in self.shorter:
            ending = [replace(row, parts=(row.parts[0][: number + 1],)) for row in rows]
            self.proposals += self._extend(ending, positions, log_probs_BV)[0]
        self._rows, chosen, tokens = self._extend(rows, positions, log_probs_BV)
        if number + 1 == len(targets):
            self.proposals += map(self._counted_once, self._rows)
        return Choice(chosen if number else [0] * len(chosen), tokens, [places[row] for row in chosen])

    def _surest(self, row: Proposal, log_probs_PV: Tensor) -> tuple[int, int]:
        """The open position whose best token is likeliest, and its number among the open ones."""
        filled = {position for position, _ in row.steps}
        positions = [position for position in self._start.targets if position not in filled]
        allowed_PV = self._allowed([row] * len(positions), positions).to(log_probs_PV.device)
        place = int(log_probs_PV.masked_fill(~allowed_PV, -math.inf).amax(1).argmax())
        return positions[place], place

    def _extend(
        self, rows: list[Proposal], positions: list[int], log_probs_BV: Tensor
    ) -> tuple[list[Proposal], list[int], list[int]]:
        """The rows after one more token, the row that each came from, and those tokens."""
        allowed_BV = self._allowed(rows, positions).to(log_probs_BV.device)
        chosen, tokens, log_weights = (self._best if self.rng is None else self._draw)(rows, log_probs_BV, allowed_BV)
        extended, log_probs = [], log_probs_BV[chosen, tokens].tolist()
        for index, token, log_prob, log_weight in zip(chosen, tokens, log_probs, log_weights, strict=True):
            row, position = rows[index], positions[index]
            if position in self._slots:
                parts = self._with(row.parts, {self._slots[position]: token})
                row = replace(row, parts=parts, steps=(*row.steps, (position, log_prob)))
            extended.append(replace(row, log_prob=row.log_prob + log_prob, log_weight=row.log_weight + log_weight))
        return extended, chosen, tokens

    def _with(self, parts: Parts, tokens: dict[Slot, int]) -> Parts:
        changed = list(map(list, parts))
        for (gap, step), token in tokens.items():
            changed[gap - self.group.gaps.start][step] = token
        return tuple(map(tuple, changed))

    def _allowed(self, rows: list[Proposal], positions: list[int]) -> Tensor:
        allowed_BV = np.zeros((len(rows), self.group.abilities.vocab_size), dtype=bool)
        for allowed_V, row, position in zip(allowed_BV, rows, positions, strict=True):
            if position not in self._slots:
                allowed_V[self._ids[position]] = True
                continue
            (gap, step), placement = self._slots[position], self.placements[row.placement]
            tokens = self._with(row.parts, placement)[gap - self.group.gaps.start]
            fitting_V = self.constraints.allowed(gap, tokens, step)
            which = placement.get((gap, step), slice(len(fitting_V)))
            allowed_V[which] = fitting_V[which]
        return torch.from_numpy(allowed_BV)

    def _best(
        self, rows: list[Proposal], log_probs_BV: Tensor, allowed_BV: Tensor
    ) -> tuple[list[int], list[int], list[float]]:
        """Each placement has its own beam, or those that put off a required word would crowd out the rest."""
        totals_BV = log_probs_BV.new_tensor([row.log_prob for row in rows])[:, None] + log_probs_BV
        totals_BV, size = totals_BV.masked_fill(~allowed_BV, -math.inf), totals_BV.shape[1]
        edges = [index for index, row in enumerate(rows) if index == 0 or row.placement != rows[index - 1].placement]
        flat: list[int] = []
        for start, stop in pairwise([*edges, len(rows)]):
            count = min(
                max(2, self.width // len(edges)) if len(edges) > 1 else self.width, int(allowed_BV[start:stop].sum())
            )
            flat += (totals_BV[start:stop].flatten().topk(count).indices + start * size).tolist()
        return [index // size for index in flat], [index % size for index in flat], [0.0] * len(flat)

    def _draw(
        self, rows: list[Proposal], log_probs_BV: Tensor, allowed_BV: Tensor
    ) -> tuple[list[int], list[int], list[float]]:
        assert self.rng is not None
        tempered_BV = (log_probs_BV / self.temperature).log_softmax(1).masked_fill(~allowed_BV, -math.inf).cpu()
        alive_B = allowed_BV.any(1).nonzero()[:, 0].cpu()
        cumulative_BV = tempered_BV[alive_B].softmax(1).double().cumsum(1)
        points_B1 = torch.from_numpy(self.rng.random((len(alive_B), 1))) * cumulative_BV[:, -1:]
        tokens_B = torch.searchsorted(cumulative_BV, points_B1, right=True)[:, 0]
        return alive_B.tolist(), tokens_B.tolist(), tempered_BV[alive_B].logsumexp(1).tolist()

    def _counted_once(self, row: Proposal) -> Proposal:
        """A filling that has a required text twice can be drawn under two placements."""
        tokens = {
            (gap, step): x for gap, ids in zip(self.group.gaps, row.parts, strict=True) for step, x in enumerate(ids)
        }
        n_ways = sum(placement.items() <= tokens.items() for placement in self.placements)
        return replace(row, log_weight=row.log_weight - math.log(n_ways))
