"""Filling gaps jointly: the search proposes fillings of each length, and they are then ranked or drawn from."""

import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from typing import Literal, NamedTuple

import numpy as np

from permlm.engine.batching import in_blocks
from permlm.engine.model import Model
from permlm.errors import DataError, SettingsError, UnsupportedError
from permlm.inference.constraints import Constraints
from permlm.inference.gap_groups import GapGroup, gap_groups, widest_window
from permlm.inference.gaps import Gaps, Template
from permlm.inference.requests import ScoringRequest, total_log_probs
from permlm.inference.search import Proposal, Search
from permlm.notebook import Shown
from permlm.settings import check_choice, check_number
from permlm.text.checks import check_text

Ranking = Literal["total", "mean", "text", "posterior"]

MAX_COMBINATIONS = 1000
MAX_SEARCH = 200_000  # combinations of lengths × beam × gap tokens
_DRAWN_AT_ONCE = 64
_FEWEST_DRAWN = 32
_WITNESSES, _WITNESSED_TOKENS = 3, 8  # fillings of each length, and tokens after them, that tell how likely it is


@dataclass(frozen=True)
class Filling(Shown):
    text: str
    fills: list[str]  # one for each gap
    log_prob: float  # of all the gaps' tokens together; under the ranking "text", of the whole text
    ids: list[int]  # `log_probs(ids, targets)` gives that log_prob
    targets: list[int]


class _Ranked(NamedTuple):
    filling: Filling  # with no text yet
    shift: float = 0.0  # added to its log-probability for the ranking


@dataclass(frozen=True)
class Filler:
    model: Model
    top: int = 5
    beam: int | None = None
    rank: Ranking | None = None
    samples: int | None = None
    seed: int | None = None
    temperature: float | None = None
    require: Sequence[str] = ()
    ban: Sequence[str] = ()
    gap_mark: str | None = None

    def __post_init__(self) -> None:
        check_number("top", self.top, 1, MAX_SEARCH)
        check_number("beam", self._beam, self.top)
        check_choice("rank", self.rank or "total", Ranking)
        check_number("samples", 1 if self.samples is None else self.samples, 1, MAX_SEARCH)
        check_number("seed", self.seed or 0, 0)
        check_number("temperature", 1 if self.temperature is None else self.temperature, 0.01, 100, whole=False)
        is_unused = self.samples is None and (self.seed, self.temperature) != (None, None)
        SettingsError.require(not is_unused, "--seed and --temperature need --samples")
        for text in (*self.require, *self.ban):
            SettingsError.require(check_text(text, "--require or --ban").strip(), "--require and --ban need some text")
        is_mark = (
            self.gap_mark is None or len(check_text(self.gap_mark, "--gap-mark").strip()) == len(self.gap_mark) == 1
        )
        SettingsError.require(is_mark, f"--gap-mark must be one character, not {self.gap_mark!r}")
        self.model.network.require_head()

    @property
    def _beam(self) -> int:
        return max(16, 2 * self.top) if self.beam is None else self.beam

    def search(self, text: str) -> list[Filling]:
        gaps = self._gaps(text)
        constraints = Constraints(gaps, self.require, self.ban)
        lengths = [constraints.lengths(gap, self.model.objective.sees_right) for gap in range(len(gaps.starts))]
        DataError.require(all(lengths), "the model's vocabulary cannot spell a damaged word of this text")
        self._check_size(lengths)
        groups = list(gap_groups(self.model, gaps.contexts, [own[-1] for own in lengths]))
        SettingsError.require(len(groups) == 1 or not self.require, "--require needs gaps that lie in one window")
        filler = self._with_ranking(gaps, lengths)
        found = (
            filler._drawn(text, constraints, groups, lengths)
            if self.samples
            else filler._best(constraints, groups, lengths)
        )
        limits = " and --require and --ban" if self.require or self.ban else ""
        DataError.require(found, f"no token of this model's vocabulary fits the gap and the spaces around it{limits}")
        fillings = _with_texts(found, gaps.template, distinct=not self.samples)
        return list(islice(fillings, self.samples or self.top))

    def ranked(self, text: str, candidates: Sequence[Sequence[str]]) -> list[Filling]:
        """All of the candidates, best first. Each has its own length, whatever the gap says."""
        SettingsError.require(
            not (self.samples or self.require or self.ban or self.gap_mark),
            "--candidate does not go with --samples, --require, --ban or --gap-mark",
        )
        gaps = self._gaps(text)
        n_gaps = len(gaps.starts)
        SettingsError.require(candidates, "the list of candidates is empty")
        for fills in candidates:
            DataError.require(
                len(fills) == n_gaps, f"the text has {n_gaps} gap(s), but the candidate {list(fills)} has {len(fills)}"
            )
        distinct = list(dict.fromkeys(tuple(map(gaps.trimmed, range(n_gaps), fills)) for fills in candidates))
        encoded = [[gaps.encoded(gap, fill) for gap, fill in enumerate(fills)] for fills in distinct]
        lengths = [sorted(set(map(len, options))) for options in zip(*encoded, strict=True)]
        filler = self._with_ranking(gaps, lengths)
        # With the candidates given, there are no others from which to tell how likely a length is.
        filler = replace(filler, rank="text") if filler.rank == "posterior" else filler
        found = [_Ranked(Filling("", list(fills), 0.0, [], [])) for fills in distinct]
        for group in gap_groups(self.model, gaps.contexts, [own[-1] for own in lengths]):
            requests = [filler._request(group, [ids[gap] for gap in group.gaps]) for ids in encoded]
            totals = total_log_probs(self.model, requests).tolist()
            parts = (_Ranked(_filling([], request, total)) for request, total in zip(requests, totals, strict=True))
            found = list(map(_joined, found, parts))
        return list(_with_texts(sorted(found, key=filler._cost), gaps.template))

    def _gaps(self, text: str) -> Gaps:
        return Gaps(Template.parse(text, self.gap_mark), self.model.tokenizer, widest_window(self.model), self.require)

    def _check_size(self, lengths: list[Sequence[int]]) -> None:
        n_combinations = math.prod(min(len(own), MAX_COMBINATIONS + 1) for own in lengths)
        SettingsError.require(
            n_combinations <= MAX_COMBINATIONS,
            f"these gaps have more than the limit of {MAX_COMBINATIONS:,} combinations of lengths; narrow their ranges",
        )
        size = (self.samples or n_combinations * self._beam) * sum(own[-1] for own in lengths)
        SettingsError.require(
            size <= MAX_SEARCH,
            f"this search (combinations of lengths × beam × gap tokens = {size:,}) is past the limit of "
            f"{MAX_SEARCH:,}; use fewer or shorter gaps, or a smaller --beam, --top or --samples",
        )

    def _with_ranking(self, gaps: Gaps, lengths: Sequence[Sequence[int]]) -> "Filler":
        objective, kinds = self.model.objective, {gap.kind for gap in gaps.template.gaps}
        is_blind = not objective.sees_right and any(gaps.contexts[1:])
        UnsupportedError.require(
            not is_blind or self.rank == "text" or (self.rank is None and kinds != {"tokens"}),
            "this model reads left to right only. End the text at the gap; or give --rank text, to weigh all the text",
        )
        if self.rank:
            return self
        if is_blind:
            return replace(self, rank="text")
        if "sentence" in kinds:
            return replace(self, rank="mean")
        is_open = kinds != {"tokens"} and any(len(own) > 1 for own in lengths)
        return replace(self, rank="posterior" if is_open else "total")

    def _request(self, group: GapGroup, parts: Sequence[Sequence[int]]) -> ScoringRequest:
        return group.text_request(parts) if self.rank == "text" else group.request(parts)

    def _cost(self, ranked: _Ranked) -> float:
        filling = ranked.filling
        return -filling.log_prob / len(filling.targets) if self.rank == "mean" else -filling.log_prob - ranked.shift

    def _best(self, constraints: Constraints, groups: list[GapGroup], lengths: list[Sequence[int]]) -> list[_Ranked]:
        found = [_NOTHING]
        for group in groups:
            choices = list(product(*(lengths[gap] for gap in group.gaps)))
            # A decoder's proposals ignore the text after the gap, so it needs more of them.
            sees_right = self.model.objective.sees_right
            width = self._beam * (1 if sees_right or self.beam or self.rank != "text" else 4)
            search = Search(self.model, constraints, group, width)
            if sees_right or len(group.gaps) > 1 or self.require:
                proposals = [proposal for choice in choices for proposal in search(choice)]
            else:
                proposals = search(choices[-1], shorter=[length for (length,) in choices[:-1]])
            n_kept = max(self.top, width // len(choices)) if self.rank == "text" else width
            kept = [x for alike in _by_lengths(proposals) for x in sorted(alike, key=lambda x: -x.log_prob)[:n_kept]]
            own = self._distinct([ranked for _, ranked in self._judged(constraints, group, kept)])
            found = self._distinct([_joined(first, second) for first in found for second in own[: 2 * self.top]])
        return found

    def _distinct(self, found: list[_Ranked]) -> list[_Ranked]:
        """Different tokens can spell the same text; the likeliest spelling stands for it."""
        distinct: dict[tuple[str, ...], _Ranked] = {}
        for ranked in sorted(found, key=self._cost):
            distinct.setdefault(tuple(ranked.filling.fills), ranked)
        return list(distinct.values())[: self._beam]

    def _drawn(
        self, text: str, constraints: Constraints, groups: list[GapGroup], lengths: list[Sequence[int]]
    ) -> list[_Ranked]:
        """A pool is drawn token by token. Drawing from it again, by weight, undoes the constraints' bias."""
        assert self.samples is not None
        rng = np.random.default_rng(None if self.seed is None else [self.seed, zlib.crc32(text.encode())])
        found = [_NOTHING] * self.samples
        for group in groups:
            choices = list(product(*(lengths[gap] for gap in group.gaps)))
            n_each = math.ceil(max(_FEWEST_DRAWN, 4 * self.samples) / len(choices))
            pool = [
                proposal
                for choice in choices
                for block in in_blocks(range(n_each), _DRAWN_AT_ONCE)
                for proposal in Search(self.model, constraints, group, len(block), rng, self.temperature or 1)(choice)
            ]
            if not (judged := list(self._judged(constraints, group, pool))):
                return []
            log_weights = np.array([x.log_weight + y.filling.log_prob + y.shift - x.log_prob for x, y in judged])
            if any(constraints.gaps.template.gaps[gap].kind == "sentence" for gap in group.gaps):
                # Sentences' weights differ so much that one would be drawn every time. The heavier half count alike.
                log_weights = np.where(log_weights >= np.median(log_weights), 0, -np.inf)
            # Evenly spaced points repeat a filling only if it has more than its share of the weight.
            cumulative = np.exp(log_weights - log_weights.max()).cumsum()
            points = (rng.random() + rng.permutation(self.samples)) / self.samples * cumulative[-1]
            drawn = cumulative.searchsorted(points, side="right")
            found = [_joined(first, judged[index][1]) for first, index in zip(found, drawn, strict=True)]
        return found

    def _judged(
        self, constraints: Constraints, group: GapGroup, proposals: list[Proposal]
    ) -> Iterator[tuple[Proposal, _Ranked]]:
        spelled = {x.parts: list(map(constraints.gaps.spelled, group.gaps, x.parts)) for x in proposals}
        proposals = [x for x in proposals if constraints.accepts(spelled[x.parts])]
        requests = {x.parts: self._request(group, x.parts) for x in proposals}
        log_probs = {x.parts: x.log_prob for x in proposals}
        if self.rank == "text":
            log_probs = dict(zip(requests, total_log_probs(self.model, list(requests.values())).tolist(), strict=True))
        shifts = self._length_log_probs(group, proposals) if self.rank == "posterior" else {}
        for x in proposals:
            filling = _filling(spelled[x.parts], requests[x.parts], log_probs[x.parts])
            yield x, _Ranked(filling, shifts.get(_lengths(x), 0.0))

    def _length_log_probs(self, group: GapGroup, proposals: list[Proposal]) -> dict[tuple[int, ...], float]:
        """log p(lengths, context), up to a constant.

        For any filling, p(text) = p(filling | lengths, context) × p(lengths, context). So the likeliest fillings of
        each length, scored both ways, tell the second factor.
        """
        distinct = list({proposal.parts: proposal for proposal in proposals}.values())
        witnesses = [sorted(alike, key=lambda x: -x.log_prob)[:_WITNESSES] for alike in _by_lengths(distinct)]
        requests = [group.text_request(x.parts, _WITNESSED_TOKENS) for alike in witnesses for x in alike]
        totals, total = iter(total_log_probs(self.model, requests)), np.logaddexp.reduce
        return {
            _lengths(alike[0]): float(total([next(totals) for _ in alike]) - total([x.log_prob for x in alike]))
            for alike in witnesses
        }


_NOTHING = _Ranked(Filling("", [], 0.0, [], []))


def _lengths(proposal: Proposal) -> tuple[int, ...]:
    return tuple(map(len, proposal.parts))


def _by_lengths(proposals: list[Proposal]) -> list[list[Proposal]]:
    groups: dict[tuple[int, ...], list[Proposal]] = {}
    for proposal in proposals:
        groups.setdefault(_lengths(proposal), []).append(proposal)
    return list(groups.values())


def _filling(fills: list[str], request: ScoringRequest, log_prob: float) -> Filling:
    return Filling("", fills, log_prob, request.ids.tolist(), request.order.tolist())


def _joined(first: _Ranked, second: _Ranked) -> _Ranked:
    one, other = first.filling, second.filling
    targets = one.targets + [len(one.ids) + target for target in other.targets]
    filling = Filling("", one.fills + other.fills, one.log_prob + other.log_prob, one.ids + other.ids, targets)
    return _Ranked(filling, first.shift + second.shift)


def _with_texts(found: list[_Ranked], template: Template, distinct: bool = True) -> Iterator[Filling]:
    seen: set[str] = set()
    for filling, _ in found:
        if (text := template.text(filling.fills)) not in seen or not distinct:
            seen.add(text)
            fills = [part for gap, fill in zip(template.gaps, filling.fills, strict=True) for part in gap.lost(fill)]
            yield replace(filling, text=text, fills=fills)
