"""Comparing the fillings that have been proposed for a group of gaps. Their lengths may differ."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest
from permlm.inference.gap_groups import GapGroup
from permlm.inference.search import Parts, Proposal
from permlm.notebook import Shown

Ranking = Literal["total", "mean", "text", "posterior"]

_WITNESSES, _WITNESSED_TOKENS = 3, 8  # fillings of each length, and tokens after them, that tell how likely it is


@dataclass(frozen=True)
class Filling(Shown):
    text: str
    fills: list[str]  # one for each gap
    log_prob: float  # of all the gaps' tokens together; under the ranking "text", of the whole text
    ids: list[int]  # `log_probs(ids, targets)` gives that log_prob
    targets: list[int]


class Ranked(NamedTuple):
    filling: Filling = Filling("", [], 0.0, [], [])  # with no text yet
    shift: float = 0.0  # added to its log-probability for the ranking

    def then(self, later: "Ranked") -> "Ranked":
        """With the filling of a later group of gaps."""
        one, other = self.filling, later.filling
        targets = one.targets + [len(one.ids) + target for target in other.targets]
        filling = Filling("", one.fills + other.fills, one.log_prob + other.log_prob, one.ids + other.ids, targets)
        return Ranked(filling, self.shift + later.shift)


def cost_under(rank: Ranking) -> Callable[[Ranked], float]:
    """What to sort by, for the best first."""
    if rank == "mean":
        return lambda ranked: -ranked.filling.log_prob / len(ranked.filling.targets)
    return lambda ranked: -ranked.filling.log_prob - ranked.shift


class Contest:
    """The proposals for one group of gaps. Once `judge` has scored its `requests`, it can rank them."""

    def __init__(
        self, group: GapGroup, rank: Ranking, proposals: list[Proposal], fills: list[list[str]], is_scored: bool = True
    ) -> None:
        """`fills` spells each proposal. Those from a search come with their log-probabilities."""
        self.group, self.rank, self.proposals, self.fills = group, rank, proposals, fills
        self._request = group.text_request if rank == "text" else group.request
        self._needs_scores = rank == "text" or not is_scored
        self._witnesses = likeliest_of_each_length({x.parts: x for x in proposals}.values(), _WITNESSES)
        self.requests: dict[Parts, ScoringRequest] = {}
        self.totals: dict[Parts, float] = {}
        if self._needs_scores:
            self.requests = {x.parts: self._request(x.parts) for x in proposals}
        elif rank == "posterior":
            self.requests = {
                x.parts: group.text_request(x.parts, _WITNESSED_TOKENS) for alike in self._witnesses for x in alike
            }

    def ranked(self) -> list[Ranked]:
        """One for each proposal, in their order."""
        shifts, found = self._length_log_probs() if self.rank == "posterior" else {}, []
        for proposal, fills in zip(self.proposals, self.fills, strict=True):
            request = self._request(proposal.parts)
            log_prob = self.totals[proposal.parts] if self._needs_scores else proposal.log_prob
            filling = Filling("", fills, log_prob, request.ids.tolist(), request.order.tolist())
            found.append(Ranked(filling, shifts.get(_lengths(proposal), 0.0)))
        return found

    def _length_log_probs(self) -> dict[tuple[int, ...], float]:
        """log p(lengths, context), up to a constant.

        For any filling, p(text) = p(filling | lengths, context) × p(lengths, context). So the likeliest fillings of
        each length, scored both ways, tell the second factor.
        """
        total = np.logaddexp.reduce
        return {
            _lengths(alike[0]): float(total([self.totals[x.parts] for x in alike]) - total([x.log_prob for x in alike]))
            for alike in self._witnesses
        }


def judge(engine: Engine, contests: Sequence[Contest]) -> None:
    totals = iter(engine.total_log_probs([x for contest in contests for x in contest.requests.values()]).tolist())
    for contest in contests:
        contest.totals = {parts: next(totals) for parts in contest.requests}


def likeliest_of_each_length(proposals: Iterable[Proposal], count: int) -> list[list[Proposal]]:
    by_lengths: dict[tuple[int, ...], list[Proposal]] = {}
    for proposal in proposals:
        by_lengths.setdefault(_lengths(proposal), []).append(proposal)
    return [sorted(alike, key=lambda x: -x.log_prob)[:count] for alike in by_lengths.values()]


def _lengths(proposal: Proposal) -> tuple[int, ...]:
    return tuple(map(len, proposal.parts))
