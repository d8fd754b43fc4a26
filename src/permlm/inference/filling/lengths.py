"""Which lengths of several open gaps are worth a search together.

Each combination of lengths takes its own pass, and their number multiplies with every gap. So the gaps are first filled
one at a time, from the left, in a short window and with the later ones hidden. That tells how likely each length is.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from permlm.inference.filling.constraints import Constraints
from permlm.inference.filling.gaps import OPEN
from permlm.inference.filling.groups import GapGroup
from permlm.inference.filling.ranking import Contest, Ranking, Work
from permlm.inference.filling.search import Order, Search

_AROUND = 32  # tokens on each side of a gap
_WIDTH, _BLIND_WIDTH = 3, 12  # of a search. A decoder's proposals ignore the text after the gap

Lengths = tuple[int, ...]  # one for each gap of a group


class LikelyLengths:
    def __init__(self, constraints: Constraints, group: GapGroup, rank: Ranking) -> None:
        self._constraints, self._group, self._rank = constraints, group, rank
        self.scores: list[dict[int, float]] = []  # for each gap and each of its lengths, once `work` is done

    def work(self) -> Iterator[Work]:
        """Two rounds for each gap."""
        constraints, group, rank = self._constraints, self._group, self._rank
        width = _WIDTH if group.abilities.fills_gaps else _BLIND_WIDTH
        lengths = [constraints.lengths[gap] for gap in group.gaps]
        settled: list[Sequence[int]] = [[OPEN] * max(1, own[(len(own) - 1) // 3]) for own in lengths]
        for index, own in enumerate(lengths):
            alone = group.alone(index, settled, _AROUND)
            yield (searches := [Search(constraints, alone, [length], width, [{}], Order()) for length in own])
            contest = Contest(constraints, alone, rank, [x for search in searches for x in search.proposals])
            yield [contest]
            ranked = sorted(zip(contest.ranked(), contest.proposals, strict=True), key=lambda pair: pair[0].score)
            self.scores.append({len(proposal.parts[0]): found.score for found, proposal in ranked})
            settled[index] = ranked[-1][1].parts[0]

    def best(self, count: int) -> list[Lengths]:
        found: list[tuple[float, Lengths]] = [(0.0, ())]
        for own in self.scores:
            longer = ((total + score, (*lengths, n)) for total, lengths in found for n, score in own.items())
            found = sorted(longer, reverse=True)[:count]
        return [lengths for _, lengths in found]

    def drawn(self, rng: np.random.Generator, evenly: bool) -> tuple[Lengths, float]:
        """With the log-probability of drawing it. The scores are only estimates, so they are flattened."""
        lengths, log_prob = list[int](), 0.0
        for own in self.scores:
            weights = np.exp((np.array(list(own.values())) - max(own.values())) * (0 if evenly else 0.5))
            chosen = rng.choice(len(own), p=weights / weights.sum())
            lengths.append(list(own)[chosen])
            log_prob += np.log(weights[chosen] / weights.sum())
        return tuple(lengths), log_prob
