"""Filling gaps jointly, in three stages: propose fillings of each length, score what the ranking needs, and select.

All the texts of a call go through each stage together, so the engine can batch them.
"""

import math
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from permlm.engine.batching import in_blocks
from permlm.engine.engine import Engine
from permlm.errors import DataError, SettingsError, UnsupportedError
from permlm.inference.constraints import Constraints
from permlm.inference.gap_groups import GapGroup, gap_groups, widest_window
from permlm.inference.gaps import Gaps, Template
from permlm.inference.ranking import Contest, Filling, Ranked, Ranking, cost_under, judge, likeliest_of_each_length
from permlm.inference.search import Proposal, Search
from permlm.messages import arg, either
from permlm.settings import check_choice, check_number
from permlm.text.checks import check_text

MAX_COMBINATIONS = 1000
MAX_SEARCH = 200_000  # combinations of lengths × beam × gap tokens
_TEXTS_AT_ONCE = 256
_DRAWN_AT_ONCE = 64
_FEWEST_DRAWN = 32


@dataclass(frozen=True)
class Filler:
    engine: Engine
    top: int = 5
    beam: int | None = None
    rank: Ranking | None = None
    candidates: Sequence[Sequence[str]] | None = None
    samples: int | None = None
    seed: int | None = None
    temperature: float | None = None
    require: Sequence[str] = ()
    ban: Sequence[str] = ()
    gap_mark: str | None = None

    def __post_init__(self) -> None:
        check_number("top", self.top, 1, MAX_SEARCH)
        check_number("beam", self.width, self.top)
        check_choice("rank", self.rank or "total", Ranking)
        check_number("samples", 1 if self.samples is None else self.samples, 1, MAX_SEARCH)
        check_number("seed", self.seed or 0, 0)
        check_number("temperature", 1 if self.temperature is None else self.temperature, 0.01, 100, whole=False)
        is_unused = self.samples is None and (self.seed, self.temperature) != (None, None)
        SettingsError.require(not is_unused, f"{arg('seed')} and {arg('temperature')} need {arg('samples')}")
        require, ban, mark = arg("require"), arg("ban"), arg("gap_mark")
        for text in (*self.require, *self.ban):
            if not check_text(text, f"{require} or {ban}").strip():
                raise SettingsError(f"{require} and {ban} need some text")
        is_mark = self.gap_mark is None or len(check_text(self.gap_mark, mark).strip()) == len(self.gap_mark) == 1
        SettingsError.require(is_mark, f"{mark} must be one character, not {self.gap_mark!r}")
        SettingsError.require(
            self.candidates is None or not (self.samples or self.require or self.ban or self.gap_mark),
            f"{either('--candidate', '`candidates`')} does not go with {arg('samples')}, {require}, {ban} or {mark}",
        )
        SettingsError.require(self.candidates is None or self.candidates, "the list of candidates is empty")
        self.engine.require_head()

    @property
    def width(self) -> int:
        return max(16, 2 * self.top) if self.beam is None else self.beam

    def __call__(self, texts: Iterable[str]) -> Iterator[list[Filling]]:
        kind = _Candidates if self.candidates else _Samples if self.samples else _Best
        for block in in_blocks(texts, _TEXTS_AT_ONCE):
            problems: list[_Problem] = [kind(self, text) for text in block]
            self.engine.decode(x for problem in problems for search in problem.searches for x in search.requests)
            contests = [problem.contests() for problem in problems]
            judge(self.engine, [contest for own in contests for contest in own])
            yield from (problem.fillings(own) for problem, own in zip(problems, contests, strict=True))


class _Problem(ABC):
    """One text on its way through the stages."""

    searches: Sequence[Search] = ()

    def __init__(self, options: Filler, text: str) -> None:
        self.options, self.text, self.abilities = options, text, options.engine.abilities
        template = Template.parse(text, options.gap_mark)
        self.gaps = Gaps(template, options.engine.tokenizer, widest_window(self.abilities), options.require)
        self.lengths = self._lengths()
        self.groups = list(gap_groups(self.abilities, self.gaps.contexts, [own[-1] for own in self.lengths]))
        self.rank = self._ranking()

    @abstractmethod
    def _lengths(self) -> list[Sequence[int]]:
        """For each gap, its numbers of tokens, rising."""

    @abstractmethod
    def contests(self) -> list[Contest]:
        """One for each group of gaps."""

    @abstractmethod
    def fillings(self, contests: list[Contest]) -> list[Filling]: ...

    def _ranking(self) -> Ranking:
        rank, kinds = self.options.rank, {gap.kind for gap in self.gaps.template.gaps}
        is_blind = not self.abilities.fills_gaps and any(self.gaps.contexts[1:])
        UnsupportedError.require(
            not is_blind or rank == "text" or (rank is None and kinds != {"tokens"}),
            "this model reads left to right only. End the text at the gap; "
            f"or give {arg('rank', 'text')}, to weigh all the text",
        )
        if rank or is_blind:
            return rank or "text"
        if "sentence" in kinds:
            return "mean"
        return "posterior" if kinds != {"tokens"} and any(len(own) > 1 for own in self.lengths) else "total"

    def _with_texts(self, found: list[Ranked], distinct: bool = True) -> Iterator[Filling]:
        template, seen = self.gaps.template, set[str]()
        for filling, _ in found:
            if (text := template.text(filling.fills)) not in seen or not distinct:
                seen.add(text)
                fills = [x for gap, fill in zip(template.gaps, filling.fills, strict=True) for x in gap.lost(fill)]
                yield replace(filling, text=text, fills=fills)


class _Candidates(_Problem):
    """All of the user's candidates, best first. Each has its own length, whatever the gap says."""

    def _lengths(self) -> list[Sequence[int]]:
        gaps, n_gaps, candidates = self.gaps, len(self.gaps.starts), self.options.candidates or ()
        for fills in candidates:
            DataError.require(
                len(fills) == n_gaps, f"the text has {n_gaps} gap(s), but the candidate {list(fills)} has {len(fills)}"
            )
        self.fills = list(dict.fromkeys(tuple(map(gaps.trimmed, range(n_gaps), fills)) for fills in candidates))
        self.parts = [tuple(tuple(gaps.encoded(*fill)) for fill in enumerate(fills)) for fills in self.fills]
        return [sorted(set(map(len, options))) for options in zip(*self.parts, strict=True)]

    def _ranking(self) -> Ranking:
        """With the candidates given, there are no others from which to tell how likely a length is."""
        return "text" if (rank := super()._ranking()) == "posterior" else rank

    def contests(self) -> list[Contest]:
        found = []
        for group in self.groups:
            own = slice(group.gaps.start, group.gaps.stop)
            proposals, fills = [Proposal(parts[own]) for parts in self.parts], [list(x[own]) for x in self.fills]
            found.append(Contest(group, self.rank, proposals, fills, is_scored=False))
        return found

    def fillings(self, contests: list[Contest]) -> list[Filling]:
        found = [Ranked()] * len(self.fills)
        for contest in contests:
            found = list(map(Ranked.then, found, contest.ranked()))
        return list(self._with_texts(sorted(found, key=cost_under(self.rank))))


class _Searched(_Problem):
    """Fillings that a search proposes."""

    def __init__(self, options: Filler, text: str) -> None:
        super().__init__(options, text)
        SettingsError.require(
            len(self.groups) == 1 or not options.require, f"{arg('require')} needs gaps that lie in one window"
        )
        self.searches = [search for group in self.groups for search in self._searches(group)]

    @abstractmethod
    def _searches(self, group: GapGroup) -> Iterator[Search]: ...

    def _lengths(self) -> list[Sequence[int]]:
        options = self.options
        self.constraints = Constraints(self.gaps, options.require, options.ban)
        lengths = [self.constraints.lengths(gap, self.abilities.fills_gaps) for gap in range(len(self.gaps.starts))]
        DataError.require(all(lengths), "the model's vocabulary cannot spell a damaged word of this text")
        n_combinations = math.prod(min(len(own), MAX_COMBINATIONS + 1) for own in lengths)
        SettingsError.require(
            n_combinations <= MAX_COMBINATIONS,
            f"these gaps have more than the limit of {MAX_COMBINATIONS:,} combinations of lengths; narrow their ranges",
        )
        size = (options.samples or n_combinations * options.width) * sum(own[-1] for own in lengths)
        SettingsError.require(
            size <= MAX_SEARCH,
            f"this search (combinations of lengths × beam × gap tokens = {size:,}) is past the limit of "
            f"{MAX_SEARCH:,}; use fewer or shorter gaps, or a smaller {arg('beam')}, {arg('top')} or {arg('samples')}",
        )
        return lengths

    def _combinations(self, group: GapGroup) -> list[tuple[int, ...]]:
        return list(product(*(self.lengths[gap] for gap in group.gaps)))

    def _shortlist(self, group: GapGroup) -> list[Proposal]:
        return [proposal for search in self.searches if search.group is group for proposal in search.proposals]

    def contests(self) -> list[Contest]:
        found = []
        for group in self.groups:
            proposals = self._shortlist(group)
            spelled = {x.parts: list(map(self.gaps.spelled, group.gaps, x.parts)) for x in proposals}
            proposals = [x for x in proposals if self.constraints.accepts(spelled[x.parts])]
            limits = f" and {arg('require')} and {arg('ban')}" if self.options.require or self.options.ban else ""
            DataError.require(
                proposals, f"no token of this model's vocabulary fits the gap and the spaces around it{limits}"
            )
            found.append(Contest(group, self.rank, proposals, [spelled[x.parts] for x in proposals]))
        return found


class _Best(_Searched):
    @property
    def _width(self) -> int:
        """A decoder's proposals ignore the text after the gap, so it needs more of them."""
        is_blind = not self.abilities.fills_gaps and self.rank == "text"
        return self.options.width * (4 if is_blind and not self.options.beam else 1)

    def _searches(self, group: GapGroup) -> Iterator[Search]:
        engine, combinations = self.options.engine, self._combinations(group)
        if self.abilities.fills_gaps or len(group.gaps) > 1 or self.options.require:
            yield from (Search(engine, self.constraints, group, lengths, self._width) for lengths in combinations)
        else:
            shorter = [length for (length,) in combinations[:-1]]
            yield Search(engine, self.constraints, group, combinations[-1], self._width, shorter=shorter)

    def _shortlist(self, group: GapGroup) -> list[Proposal]:
        share = max(self.options.top, self._width // len(self._combinations(group)))
        likeliest = likeliest_of_each_length(super()._shortlist(group), share if self.rank == "text" else self._width)
        return [proposal for alike in likeliest for proposal in alike]

    def fillings(self, contests: list[Contest]) -> list[Filling]:
        found, top = [Ranked()], self.options.top
        for contest in contests:
            own = self._distinct(contest.ranked())[: 2 * top]
            found = self._distinct([first.then(second) for first in found for second in own])
        return list(islice(self._with_texts(found), top))

    def _distinct(self, found: list[Ranked]) -> list[Ranked]:
        """Different tokens can spell the same text; the likeliest spelling stands for it."""
        distinct: dict[tuple[str, ...], Ranked] = {}
        for ranked in sorted(found, key=cost_under(self.rank)):
            distinct.setdefault(tuple(ranked.filling.fills), ranked)
        return list(distinct.values())[: self.options.width]


class _Samples(_Searched):
    """A pool is drawn token by token. Drawing from it again, by weight, undoes the constraints' bias."""

    def __init__(self, options: Filler, text: str) -> None:
        self.count = options.samples or 1
        self.rng = np.random.default_rng(None if options.seed is None else [options.seed, zlib.crc32(text.encode())])
        super().__init__(options, text)

    def _searches(self, group: GapGroup) -> Iterator[Search]:
        engine, temperature = self.options.engine, self.options.temperature or 1
        combinations = self._combinations(group)
        n_each = math.ceil(max(_FEWEST_DRAWN, 4 * self.count) / len(combinations))
        for lengths, block in product(combinations, in_blocks(range(n_each), _DRAWN_AT_ONCE)):
            # Each has its own generator, so that its draws do not depend on which others share its batch.
            yield Search(engine, self.constraints, group, lengths, len(block), self.rng.spawn(1)[0], temperature)

    def fillings(self, contests: list[Contest]) -> list[Filling]:
        found = [Ranked()] * self.count
        for contest in contests:
            pool = contest.ranked()
            pairs = zip(contest.proposals, pool, strict=True)
            log_weights = np.array([x.log_weight + y.filling.log_prob + y.shift - x.log_prob for x, y in pairs])
            if any(self.gaps.template.gaps[gap].kind == "sentence" for gap in contest.group.gaps):
                # Sentences' weights differ so much that one would be drawn every time. The heavier half count alike.
                log_weights = np.where(log_weights >= np.median(log_weights), 0, -np.inf)
            # Evenly spaced points repeat a filling only if it has more than its share of the weight.
            cumulative = np.exp(log_weights - log_weights.max()).cumsum()
            points = (self.rng.random() + self.rng.permutation(self.count)) / self.count * cumulative[-1]
            drawn = cumulative.searchsorted(points, side="right")
            found = [first.then(pool[index]) for first, index in zip(found, drawn, strict=True)]
        return list(self._with_texts(found, distinct=False))
