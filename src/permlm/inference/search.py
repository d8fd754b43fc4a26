"""The one search for fillings: gap by gap and token by token from the left, keeping the best or drawing at random."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from permlm.engine.engine import Engine
from permlm.engine.requests import Choice, DecodeRequest, DecodeState
from permlm.inference.constraints import Constraints
from permlm.inference.gap_groups import GapGroup

Parts = tuple[tuple[int, ...], ...]  # the tokens of each gap


@dataclass(frozen=True)
class Proposal:
    parts: Parts
    log_prob: float = 0.0
    log_weight: float = 0.0  # of a drawn one: the probability that the constraints left, multiplied over its steps
    placement: int = 0


@dataclass(frozen=True)
class _Step:
    """A place to fill. A decoder also steps through the known tokens between two gaps."""

    part: int
    length: int
    known: int | None = None


@dataclass
class Search:
    """For one group of gaps, at one length each. The engine runs its `requests`, and it then has its `proposals`."""

    engine: Engine
    constraints: Constraints
    group: GapGroup
    lengths: Sequence[int]
    width: int  # how many proposals to keep, or to draw
    rng: np.random.Generator | None = None  # None for a beam search
    temperature: float = 1.0
    shorter: Sequence[int] = ()  # lengths to propose on the way, for a decoder, which cannot see where a gap ends

    def __post_init__(self) -> None:
        self._placements = placements = self.constraints.placements(self.group.gaps, self.lengths)
        empty = Proposal(((),) * len(self.lengths))
        if self.rng is None or not placements:
            self._rows = [replace(empty, placement=placement) for placement in range(len(placements))]
        else:
            draws = self.rng.integers(len(placements), size=self.width).tolist()
            self._rows = [replace(empty, placement=drawn, log_weight=math.log(len(placements))) for drawn in draws]
        start, self._steps = self._start()
        self.requests = [DecodeRequest(start, self._choose, max(self.width, 2 * len(placements)))] if placements else []
        self.proposals: list[Proposal] = []

    def _choose(self, number: int, logits_BV: Tensor) -> Choice:
        """At first the engine has one row, which all of ours go on from."""
        rows, step = self._rows, self._steps[number]
        log_probs_BV = logits_BV.log_softmax(1).expand(len(rows), -1)
        if (length := len(rows[0].parts[step.part]) + 1) in self.shorter:
            self.proposals += self._extend(rows, log_probs_BV, replace(step, length=length))[0]
        self._rows, chosen, tokens = self._extend(rows, log_probs_BV, step)
        if step is self._steps[-1]:
            self.proposals += map(self._counted_once, self._rows)
        return Choice(chosen if number else [0] * len(chosen), tokens)

    def _start(self) -> tuple[DecodeState, list[_Step]]:
        lengths = self.lengths
        request = self.group.request([[0] * length for length in lengths])
        order = request.order.tolist()
        steps = dict(zip(order, (_Step(part, n) for part, n in enumerate(lengths) for _ in range(n)), strict=True))
        known = np.setdiff1d(np.arange(len(request.ids)), order).tolist()
        if not self.engine.abilities.fills_gaps:
            known, order = list(range(order[0])), list(range(order[0], order[-1] + 1))
        state = DecodeState(request.ids[known].tolist(), known, [0] * len(known), order)
        return state, [steps.get(place) or _Step(0, 0, int(request.ids[place])) for place in order]

    def _extend(
        self, rows: list[Proposal], log_probs_BV: Tensor, step: _Step
    ) -> tuple[list[Proposal], list[int], list[int]]:
        """The rows after one more token, the row that each came from, and those tokens."""
        allowed_BV = torch.from_numpy(np.stack(list(self._allowed(rows, step)))).to(log_probs_BV.device)
        chosen, tokens, log_weights = (self._best if self.rng is None else self._draw)(rows, log_probs_BV, allowed_BV)
        extended = []
        log_probs = log_probs_BV[chosen, tokens].tolist()
        for row, token, log_prob, log_weight in zip(
            map(rows.__getitem__, chosen), tokens, log_probs, log_weights, strict=True
        ):
            parts = [
                (*ids, token) if part == step.part and step.known is None else ids for part, ids in enumerate(row.parts)
            ]
            extended.append(Proposal(tuple(parts), row.log_prob + log_prob, row.log_weight + log_weight, row.placement))
        return extended, chosen, tokens

    def _allowed(self, rows: list[Proposal], step: _Step) -> Iterator[np.ndarray]:
        gap, size = self.group.gaps[step.part], self.engine.abilities.vocab_size
        for row in rows:
            written, allowed_V = row.parts[step.part], np.zeros(size, dtype=bool)
            if step.known is not None:
                allowed_V[step.known] = True
            else:
                fitting_V = self.constraints.allowed(gap, written, step.length)
                which = self._placements[row.placement].get((gap, len(written)), slice(len(fitting_V)))
                allowed_V[which] = fitting_V[which] & self.engine.ordinary_V[which]
            yield allowed_V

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
        n_ways = sum(placement.items() <= tokens.items() for placement in self._placements)
        return replace(row, log_weight=row.log_weight - math.log(n_ways))
