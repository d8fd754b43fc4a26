"""One text to fill: its best fillings, samples, or the ranking of given candidates. It gives its work in rounds."""

import math
import zlib
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, product, zip_longest

import numpy as np

from permlm.engine.batching import in_blocks
from permlm.errors import DataError, SettingsError, UnsupportedError
from permlm.inference.filling.constraints import Constraints, NoConstraints
from permlm.inference.filling.gaps import Gaps, parse
from permlm.inference.filling.groups import GapGroup, gap_groups, widest_window
from permlm.inference.filling.lengths import Lengths, LikelyLengths
from permlm.inference.filling.options import MAX_SEARCH, FillOptions
from permlm.inference.filling.ranking import (
    Contest,
    Filling,
    Ranked,
    Ranking,
    Work,
    likeliest_of_each_length,
    with_shares,
)
from permlm.inference.filling.search import Order, Parts, Proposal, Search
from permlm.messages import arg
from permlm.text.checks import check_text

MAX_OPEN_GAPS = 100  # of one text, whose length is not known
_ROWS_AT_ONCE = 64  # of draws or candidates, in one search
_FEWEST_DRAWN = 32
FEWEST_COMBINATIONS = 8  # of lengths that are searched; or half the beam, if that is more


class Problem(ABC):
    """One text on its way through the rounds."""

    def __init__(self, options: FillOptions, text: str) -> None:
        self.options, self.abilities, tokenizer = options, options.engine.abilities, options.engine.tokenizer
        self.rng = np.random.default_rng(None if options.seed is None else [options.seed, zlib.crc32(text.encode())])
        self.order = Order(options.order, int(self.rng.integers(2**32)) if options.order == "random" else 0)
        self.template = parse(tokenizer, text, options.gap_mark)
        n_open = sum(gap.is_word or len(gap.blanks[0].lengths) > 1 for gap in self.template.gaps)
        SettingsError.require(
            n_open <= MAX_OPEN_GAPS or options.candidates,
            f"this text has {n_open:,} gaps of unknown length, past the limit of {MAX_OPEN_GAPS}; fill it in parts",
        )
        self.gaps = Gaps(self.template, tokenizer, widest_window(self.abilities), options.require)
        kind = NoConstraints if options.candidates else Constraints
        self.constraints = kind(options.engine, self.gaps, options.require, options.ban)
        self.lengths = self._lengths()
        self.groups = list(gap_groups(self.abilities, self.gaps, [own[-1] for own in self.lengths]))
        self.rank = self._ranking()
        self.likely: dict[range, LikelyLengths] = {}  # for the groups with too many combinations of lengths

    @abstractmethod
    def _lengths(self) -> list[Sequence[int]]:
        """For each gap, its numbers of tokens, rising."""

    @abstractmethod
    def _searches(self, group: GapGroup) -> Iterator[Search]: ...

    @abstractmethod
    def fillings(self) -> list[Filling]:
        """Once the work is done."""

    @property
    def n_rounds(self) -> int:
        return 2 * max(map(len, self.likely), default=0) + 2

    def work(self) -> Iterator[Work]:
        for work in zip_longest(*(likely.work() for likely in self.likely.values()), fillvalue=[]):
            yield list(chain(*work))
        searches = [list(self._searches(group)) for group in self.groups]
        yield list(chain(*searches))
        self.contests = [
            Contest(self.constraints, group, self.rank, self._shortlist([x for each in own for x in each.proposals]))
            for group, own in zip(self.groups, searches, strict=True)
        ]
        yield self.contests

    def _shortlist(self, proposals: list[Proposal]) -> list[Proposal]:
        return proposals

    def _ranking(self) -> Ranking:
        rank, kinds = self.options.rank, {kind for gap in self.template.gaps for kind in gap.kinds}
        is_blind = not self.abilities.fills_gaps and any(self.gaps.contexts[1:])
        UnsupportedError.require(
            not is_blind or rank == "text" or (rank is None and kinds != {"tokens"}),
            "this model reads left to right only. End the text at the gap; "
            f"or give {arg('rank', 'text')}, to weigh all the text",
        )
        may_be_empty = any(0 in own for own in self.lengths)
        SettingsError.require(
            not (may_be_empty and rank in ("total", "mean")),
            f"{arg('rank', rank)} cannot judge an empty gap, which has no token to score",
        )
        if rank or is_blind:
            return rank or "text"
        if "sentence" in kinds and not may_be_empty:
            return "mean"
        return "posterior" if kinds != {"tokens"} and any(len(own) > 1 for own in self.lengths) else "total"

    def _with_texts(self, found: Iterable[Ranked], distinct: bool = True) -> Iterator[Filling]:
        template, seen = self.template, set[str]()
        for filling, _ in found:
            text, starts = template.filled(filling.fills)
            if text not in seen or not distinct:
                seen.add(text)
                fills = [x for gap, own in zip(template.gaps, filling.fills, strict=True) for x in gap.fills(own) or ()]
                steps = [replace(x, start=starts[x.gap] + x.start, end=starts[x.gap] + x.end) for x in filling.steps]
                yield replace(filling, text=text, fills=fills, steps=steps)


class Candidates(Problem):
    """All of the user's candidates, best first. Each has its own length, whatever the gap says."""

    def _lengths(self) -> list[Sequence[int]]:
        gaps, n_fills = self.gaps, sum(gap.n_fills for gap in self.template.gaps)
        self.parts: dict[tuple[str, ...], Parts] = {}  # from the text of each gap
        for fills in self.options.candidates or ():
            DataError.require(
                len(fills) == n_fills,
                f"the text has {n_fills} gap(s), but the candidate {list(fills)} has {len(fills)}",
            )
            remaining = (check_text(fill, "a candidate") for fill in fills)
            whole = (gap.text(list(islice(remaining, gap.n_fills))) for gap in self.template.gaps)
            texts = tuple(gaps.trimmed(*each) for each in enumerate(whole))
            self.parts[texts] = tuple(tuple(gaps.encoded(*each)) for each in enumerate(texts))
        return [sorted(set(map(len, options))) for options in zip(*self.parts.values(), strict=True)]

    def _ranking(self) -> Ranking:
        """With the candidates given, there are no others from which to tell how likely a length is."""
        return "text" if (rank := super()._ranking()) == "posterior" else rank

    def _searches(self, group: GapGroup) -> Iterator[Search]:
        """Every token is placed beforehand, so candidates of one length share the pass over the context."""
        by_lengths: dict[Lengths, list[Parts]] = {}
        for parts in dict.fromkeys(parts[group.gaps.start : group.gaps.stop] for parts in self.parts.values()):
            by_lengths.setdefault(tuple(map(len, parts)), []).append(parts)
        for lengths, alike in by_lengths.items():
            for block in in_blocks(alike, _ROWS_AT_ONCE):
                placements = [
                    {(gap, step): x for gap, ids in enumerate(parts, group.gaps.start) for step, x in enumerate(ids)}
                    for parts in block
                ]
                yield Search(self.constraints, group, lengths, 1, placements, self.order)

    def fillings(self) -> list[Filling]:
        found = [Ranked()] * len(self.parts)
        for contest in self.contests:
            own = dict(zip((x.parts for x in contest.proposals), contest.ranked(), strict=True))
            gaps = slice(contest.group.gaps.start, contest.group.gaps.stop)
            found = [x.then(own[parts[gaps]]) for x, parts in zip(found, self.parts.values(), strict=True)]
        as_given = zip(found, self.parts, strict=True)
        found = [x._replace(filling=replace(x.filling, fills=list(texts))) for x, texts in as_given]
        return list(self._with_texts(sorted(with_shares(found), key=lambda x: -x.score)))


class _Searched(Problem):
    """Fillings that a search proposes."""

    def __init__(self, options: FillOptions, text: str) -> None:
        super().__init__(options, text)
        SettingsError.require(
            len(self.groups) == 1 or not options.require, f"{arg('require')} needs gaps that lie in one window"
        )
        size, self.n_combinations = 0, max(FEWEST_COMBINATIONS, options.width // 2)
        for group in self.groups:
            lengths = [self.lengths[gap] for gap in group.gaps]
            count, longest = math.prod(map(len, lengths)), [own[-1] for own in lengths]
            if count > max(self.n_combinations, *map(len, lengths)):
                self.likely[group.gaps], count = LikelyLengths(self.constraints, group, self.rank), self.n_combinations
                self.constraints.placements(group.gaps, longest)  # to refuse too many before any work
            steps = sum(longest) * ((sum(longest) + 3) / 4 if options.order == "confident" else 1)
            size += round((options.samples or count * options.width) * steps)
        SettingsError.require(
            size <= MAX_SEARCH,
            f"this search (combinations of lengths × beam × gap tokens = {size:,}) is past the limit of "
            f"{MAX_SEARCH:,}; use fewer or shorter gaps, or a smaller {arg('beam')}, {arg('top')} or {arg('samples')}",
        )

    def _lengths(self) -> list[Sequence[int]]:
        return self.constraints.lengths

    def _combinations(self, group: GapGroup) -> list[Lengths]:
        return list(product(*(self.lengths[gap] for gap in group.gaps)))

    def _search(self, group: GapGroup, lengths: Lengths, width: int) -> Search:
        placements = self.constraints.placements(group.gaps, lengths)
        return Search(self.constraints, group, lengths, width, placements, self.order)

    def _with_room(self, group: GapGroup, lengths: Lengths) -> list[Lengths]:
        """The likely lengths were found without the required texts. These make room for them, in one gap or in all."""
        found = [tuple(self.lengths[gap][-1] for gap in group.gaps)] if self.options.require else []
        for index, gap in enumerate(group.gaps) if found else ():
            for wanted in (needed := self.constraints.n_required(gap), needed + lengths[index]):
                length = min((n for n in self.lengths[gap] if n >= wanted), default=lengths[index])
                found.append((*lengths[:index], length, *lengths[index + 1 :]))
        return found


class Best(_Searched):
    @property
    def _width(self) -> int:
        """A decoder's proposals ignore the text after the gap, so it needs more of them."""
        is_blind = not self.abilities.fills_gaps and self.rank == "text"
        return self.options.width * (4 if is_blind and not self.options.beam else 1)

    def _searches(self, group: GapGroup) -> Iterator[Search]:
        if likely := self.likely.get(group.gaps):
            best = likely.best(self.n_combinations)
            combinations = list(dict.fromkeys([*best, *self._with_room(group, best[0])]))
        else:
            combinations = self._combinations(group)
        is_one_blank = len(group.gaps) == 1 and not self.template.gaps[group.gaps.start].is_word
        if is_one_blank and not (self.abilities.fills_gaps or self.options.require):
            shorter = [length for (length,) in combinations[:-1] if length]
            yield replace(self._search(group, combinations[-1], self._width), shorter=shorter)
            combinations = [lengths for lengths in combinations if lengths == (0,)]
        yield from (self._search(group, lengths, self._width) for lengths in combinations)

    def _shortlist(self, proposals: list[Proposal]) -> list[Proposal]:
        likeliest = likeliest_of_each_length(proposals, self._width)
        count = max(self.options.top, self._width // max(1, len(likeliest))) if self.rank == "text" else self._width
        return [proposal for alike in likeliest for proposal in alike[:count]]

    def fillings(self) -> list[Filling]:
        found, top = [Ranked()], self.options.top
        for contest in self.contests:
            own = self._distinct(with_shares(contest.ranked()))[: 2 * top]
            found = self._distinct([first.then(second) for first in found for second in own])
        return list(islice(self._with_texts(found), top))

    def _distinct(self, found: list[Ranked]) -> list[Ranked]:
        distinct: dict[tuple[str, ...], Ranked] = {}
        for ranked in sorted(found, key=lambda x: -x.score):
            distinct.setdefault(tuple(ranked.filling.fills), ranked)
        return list(distinct.values())[: self.options.width]


class Samples(_Searched):
    """A pool is drawn token by token. Drawing from it again, by weight, undoes the bias of constraints and lengths."""

    def _searches(self, group: GapGroup) -> Iterator[Search]:
        n_drawn, temperature = max(_FEWEST_DRAWN, 4 * (self.options.samples or 1)), self.options.temperature or 1
        if likely := self.likely.get(group.gaps):
            drawn = [likely.drawn(self.rng, self.rank in ("total", "mean")) for _ in range(n_drawn // 4)]
            if not any(self.constraints.placements(group.gaps, lengths) for lengths, _ in drawn):
                drawn = [(lengths, 0.0) for lengths in self._with_room(group, drawn[0][0])]
        else:
            drawn = [(lengths, 0.0) for lengths in self._combinations(group)]
        n_each = math.ceil(n_drawn / len(drawn))
        for (lengths, log_prob), count in Counter(drawn).items():
            for block in in_blocks(range(n_each * count), _ROWS_AT_ONCE):
                # Each has its own generator, so that its draws do not depend on which others share its batch.
                search, rng = self._search(group, lengths, len(block)), self.rng.spawn(1)[0]
                yield replace(search, rng=rng, temperature=temperature, log_weight=-log_prob)

    def fillings(self) -> list[Filling]:
        found = [Ranked()] * (count := self.options.samples or 1)
        for contest in self.contests:
            pool = with_shares(contest.ranked())
            log_weights = np.array([x.log_weight for x in contest.proposals])
            if self.rank in ("text", "posterior"):
                log_weights += [y.score - x.log_prob for x, y in zip(contest.proposals, pool, strict=True)]
            if any("sentence" in self.template.gaps[gap].kinds for gap in contest.group.gaps):
                # Sentences' weights differ so much that one would be drawn every time. The heavier half count alike.
                log_weights = np.where(log_weights >= np.median(log_weights), 0, -np.inf)
            # Evenly spaced points repeat a filling only if it has more than its share of the weight.
            cumulative = np.exp(log_weights - log_weights.max()).cumsum()
            points = (self.rng.random() + self.rng.permutation(count)) / count * cumulative[-1]
            drawn = cumulative.searchsorted(points, side="right")
            found = [first.then(pool[index]) for first, index in zip(found, drawn, strict=True)]
        return list(self._with_texts(found, distinct=False))
