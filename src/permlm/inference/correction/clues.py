"""Screening. A few quick passes estimate the gain of every edit of a passage at once.

Hiding each unit in turn would take a pass for each. So one pass hides every fourth unit, and another puts a gap before
every third. A model that cannot fill gaps has only its one pass from left to right to go by.

The estimates are in nats. Their weights are rounded from a logistic regression on real mistakes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest, whole_distribution
from permlm.inference.correction.passages import Passage
from permlm.text.scripts import is_unspaced

_HIDDEN_EVERY, _GAP_EVERY = 4, 3
_PAIRS = 2  # of neighbouring characters in a passage, that are also hidden together
_LATER_TOKEN = -3.0  # the log-probability that is assumed for each token of a word after its first

View = dict[int, np.ndarray]  # from a unit's index to [V] log-probabilities
_Asked = tuple[tuple[View, dict[int, int]], ScoringRequest]  # its tag says where each target's answer goes


@dataclass
class Clues:
    passage: Passage
    instead: View = field(default_factory=dict)  # of one token in place of the unit
    before: View = field(default_factory=dict)  # of one more token before it
    pairs: dict[int, View] = field(default_factory=dict)  # as `instead`, with that unit and the next one both hidden

    def typed(self, index: int) -> int:
        """The unit's first token."""
        return self.passage.ids[self.passage.units[index].tokens.start]

    def fit(self, index: int) -> float:
        """About the log-probability of the unit. A word of many tokens is no more suspect than one of two."""
        is_split = len(self.passage.units[index].tokens) > 1
        return float(self.instead[index][self.typed(index)]) - _LATER_TOKEN * is_split

    def replacing(self, index: int, ids: Sequence[int]) -> float:
        return float(self.instead[index][ids[0]]) + _LATER_TOKEN * (len(ids) - 1) - self.fit(index)

    def inserting(self, index: int) -> np.ndarray:
        """[V]: for each token. It fills a gap here better than a copy of the unit, and could stand for a neighbour."""
        gap_V, neighbours_V = self.before[index], self.instead[index] + self.instead[index - 1]
        return 2 * gap_V - 0.5 * gap_V[self.typed(index)] + 0.3 * neighbours_V

    def dropping(self, index: int) -> float:
        """With the unit hidden, the model would rather repeat a neighbour than put the unit back."""
        if not 0 < index < len(self.passage.units) - 1:
            return -np.inf
        earlier, own, later = (self.instead[index][self.typed(index + step)] for step in (-1, 0, 1))
        return float(0.8 * (later - own) + 0.4 * earlier) + 9

    def swapping(self, index: int) -> float:
        """The unit and the next one would each fill a gap on the other's far side."""
        if index + 2 >= len(self.passage.units):
            return -np.inf
        moved = self.before[index][self.typed(index + 1)] + self.before[index + 2][self.typed(index)]
        return float(0.8 * moved) - 0.5 * (self.fit(index) + self.fit(index + 1))


def gather_clues(engine: Engine, passages: Sequence[Passage]) -> list[Clues]:
    found = [Clues(passage) for passage in passages]
    if engine.abilities.fills_gaps:
        _answer(engine, [asked for clues in found for asked in _gap_passes(clues)])
        _answer(engine, [asked for clues in found for asked in _pair_passes(clues)])
    else:
        _answer(engine, [_forward_pass(clues) for clues in found])
    return found


def _answer(engine: Engine, asked: list[_Asked]) -> None:
    for (view, units), targets, log_probs_PV in engine.score(asked, whole_distribution):
        view |= {units[at]: row for at, row in zip(targets.tolist(), log_probs_PV, strict=True) if at in units}


def _forward_pass(clues: Clues) -> _Asked:
    passage, clues.before = clues.passage, clues.instead
    ids = passage.ids[: passage.units[-1].tokens.start + 1]
    firsts = {unit.tokens.start: index for index, unit in enumerate(passage.units)}
    targets = np.arange(len(passage.engine.abilities.opening), len(ids))
    return (clues.instead, firsts), ScoringRequest(np.array(ids), targets)


def _gap_passes(clues: Clues) -> Iterator[_Asked]:
    passage, indices = clues.passage, range(len(clues.passage.units))
    yield from (_with_gaps(passage, clues.instead, indices[n::_HIDDEN_EVERY]) for n in indices[:_HIDDEN_EVERY])
    yield from (_with_gaps(passage, clues.before, indices[n::_GAP_EVERY], False) for n in indices[:_GAP_EVERY])


def _pair_passes(clues: Clues) -> Iterator[_Asked]:
    """Where a word is several units, two wrong neighbours each hide what the other should be."""
    units = clues.passage.units
    touching = [n for n in range(len(units) - 1) if is_unspaced(units[n].text) and is_unspaced(units[n + 1].text)]
    misfits = {index: clues.fit(index) + clues.fit(index + 1) for index in touching}
    for index in sorted((n for n in touching if misfits[n] < -8), key=misfits.__getitem__)[:_PAIRS]:
        yield _with_gaps(clues.passage, clues.pairs.setdefault(index, {}), [index, index + 1])


def _with_gaps(passage: Passage, view: View, indices: Sequence[int], hides: bool = True) -> _Asked:
    """A gap of one token in place of each of these units, or before each."""
    ids, units, done = list[int](), dict[int, int](), 0
    for index in indices:
        tokens = passage.units[index].tokens
        ids += passage.ids[done : tokens.start]
        units[len(ids)] = index
        ids.append(passage.engine.tokenizer.special.mask)
        done = tokens.stop if hides else tokens.start
    return (view, units), ScoringRequest(np.array(ids + passage.ids[done:]), np.array(list(units)), is_rough=True)
