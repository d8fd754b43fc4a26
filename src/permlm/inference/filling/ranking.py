"""Comparing the fillings that have been proposed for a group of gaps. Their lengths may differ."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

import numpy as np

from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest
from permlm.errors import DataError
from permlm.inference.filling.constraints import Constraints
from permlm.inference.filling.groups import GapGroup
from permlm.inference.filling.search import Parts, Proposal, Search
from permlm.messages import arg
from permlm.notebook import Shown

Ranking = Literal["total", "mean", "text", "posterior"]

_WITNESSES, _WITNESSED_TOKENS = 3, 8  # fillings of each length, and tokens after them, that tell how likely it is


@dataclass(frozen=True)
class Step:
    token: str
    index: int  # in `ids`
    gap: int  # from 0. A partly readable word is one gap
    start: int  # characters of the filling's text
    end: int
    probability: float  # given the text around the gaps, and the earlier steps


@dataclass(frozen=True)
class Filling(Shown):
    text: str
    fills: list[str]  # one for each gap
    log_prob: float  # of all the gaps' tokens together; under the ranking "text", of the whole text
    ids: list[int]  # `log_probs(ids, targets)` gives that log_prob
    targets: list[int]
    share: float  # of the probability of all the fillings that were found
    order: list[int]  # the indices in `ids` of the gaps' tokens, as they were decoded
    steps: list[Step]  # one for each of those


class Ranked(NamedTuple):
    """A filling that has no text yet, and whose `fills` and steps' offsets are those of its whole gaps."""

    filling: Filling = Filling("", [], 0.0, [], [], 1.0, [], [])
    score: float = 0.0  # in nats, by which it is ranked

    def then(self, later: "Ranked") -> "Ranked":
        """With the filling of a later group of gaps."""
        one, other, shift = self.filling, later.filling, len(self.filling.ids)
        steps = one.steps + [replace(step, index=shift + step.index) for step in other.steps]
        filling = Filling(
            "",
            one.fills + other.fills,
            one.log_prob + other.log_prob,
            one.ids + other.ids,
            one.targets + [shift + target for target in other.targets],
            one.share * other.share,
            [step.index for step in steps],
            steps,
        )
        return Ranked(filling, self.score + later.score)


class Contest:
    """The proposals for one group of gaps. Once its `requests` are scored, it can rank them."""

    def __init__(self, constraints: Constraints, group: GapGroup, rank: Ranking, proposals: list[Proposal]) -> None:
        self.group, self.rank, self._surfaces = group, rank, constraints.tokenizer.surfaces
        self._spelled = {x.parts: constraints.spelled(group.gaps, x.parts) for x in proposals}
        self.proposals = [x for x in proposals if self._spelled[x.parts]]
        self._log_prior = constraints.log_prior
        limits = f" and {arg('require')} and {arg('ban')}" if constraints.require or constraints.ban else ""
        DataError.require(
            self.proposals, f"no token of this model's vocabulary fits the gap and the spaces around it{limits}"
        )
        self._witnesses = likeliest_of_each_length({x.parts: x for x in self.proposals}.values(), _WITNESSES)
        self.requests: dict[Parts, ScoringRequest] = {}
        self.totals: dict[Parts, float] = {}
        if rank == "text":
            self.requests = {x.parts: group.text_request(x.parts) for x in self.proposals}
        elif rank == "posterior" and len(self._witnesses) > 1:
            self.requests = {
                x.parts: group.text_request(x.parts, _WITNESSED_TOKENS) for alike in self._witnesses for x in alike
            }

    def ranked(self) -> list[Ranked]:
        """One for each proposal, in their order."""
        shifts, found = self._length_log_probs() if self.rank == "posterior" and self.requests else {}, []
        for proposal in self.proposals:
            order, log_prob = [position for position, _ in proposal.steps], proposal.log_prob
            ids, targets = self.group.request(proposal.parts).ids.tolist(), order
            if self.rank == "text":
                request, log_prob = self.requests[proposal.parts], self.totals[proposal.parts]
                ids, targets = request.ids.tolist(), request.order.tolist()
            places = dict(zip(sorted(order), self._places(proposal.parts), strict=True))
            steps = [Step(self._surfaces[ids[at]], at, *places[at], float(np.exp(own))) for at, own in proposal.steps]
            score = log_prob / len(order) if self.rank == "mean" else log_prob + shifts.get(_lengths(proposal), 0.0)
            if self.rank == "posterior":
                score += self._log_prior(self.group.gaps, self._spelled[proposal.parts])
            filling = Filling("", self._spelled[proposal.parts], log_prob, ids, targets, 1.0, order, steps)
            found.append(Ranked(filling, score))
        return found

    def _places(self, parts: Parts) -> Iterator[tuple[int, int, int]]:
        """Each token's gap, and its characters in that gap's text. Bytes of one character are placed only roughly."""
        for gap, ids, text in zip(self.group.gaps, parts, self._spelled[parts], strict=True):
            later = accumulate((len(self._surfaces[token]) for token in reversed(ids[1:])), initial=0)
            ends = sorted(max(0, len(text) - length) for length in later)[: len(ids)]
            yield from ((gap, start, end) for start, end in pairwise([0, *ends]))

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


Work = Sequence[Search | Contest]  # for the engine, before a text's next round


def do(engine: Engine, work: Work) -> None:
    engine.decode(request for search in work if isinstance(search, Search) for request in search.requests)
    contests = [contest for contest in work if isinstance(contest, Contest)]
    totals = iter(engine.total_log_probs([x for contest in contests for x in contest.requests.values()]).tolist())
    for contest in contests:
        contest.totals = {parts: next(totals) for parts in contest.requests}


def with_shares(found: list[Ranked]) -> list[Ranked]:
    """Different tokens can spell the same text; each then gets the share of the likeliest spelling."""
    best = {tuple(x.filling.fills): x.score for x in sorted(found, key=lambda x: x.score)}
    total = np.logaddexp.reduce(list(best.values()))
    shares = {fills: float(np.exp(score - total)) for fills, score in best.items()}
    return [x._replace(filling=replace(x.filling, share=shares[tuple(x.filling.fills)])) for x in found]


def likeliest_of_each_length(proposals: Iterable[Proposal], count: int) -> list[list[Proposal]]:
    by_lengths: dict[tuple[int, ...], list[Proposal]] = {}
    for proposal in proposals:
        by_lengths.setdefault(_lengths(proposal), []).append(proposal)
    return [sorted(alike, key=lambda x: -x.log_prob)[:count] for alike in by_lengths.values()]


def _lengths(proposal: Proposal) -> tuple[int, ...]:
    return tuple(map(len, proposal.parts))
