"""An edit is kept if it makes the text likelier by more than its kind of mistake costs.

Hiding each unit in turn would take a pass for each. So one pass first glances at all of them, and only the few that
look suspicious are hidden. One such pass prices every replacement for that unit at once.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
from torch import Tensor

from permlm.engine.batching import in_blocks
from permlm.engine.engine import Engine
from permlm.engine.requests import Choice, DecodeRequest, DecodeState, ScoringRequest, whole_distribution
from permlm.inference.correction.confusions import COSTS, is_han
from permlm.inference.correction.findings import Correction, Edit, Prose
from permlm.inference.correction.passages import Passage, Unit, passages
from permlm.merging import with_parts
from permlm.settings import check_number
from permlm.text.checks import check_text
from permlm.text.scripts import WORD_CHARACTER
from permlm.text.unknown import UnknownTokens

_BLOCK = 32  # texts, and passages, that are batched together
_UNITS_A_SUSPECT = 12
_LEAST_SUSPICION, _ANY_DOUBT = -12.5, 9.0
_DOUBT = 0.4  # times a replacement's own surprise is added to its cost: in a name or a rare term, nothing is likely
_AROUND, _AFTER = 2, 10  # tokens that are scored with an edit: on each side, or for a decoder, after it
_FIRSTS = 4  # replacements that are tried for the first of two neighbours
_SURE = 3.0  # nats by which a replacement beats its cost, past which nothing else is tried there
_SURPRISING = -6.0  # the log-probability of a unit that no single replacement explains, below which more is tried


class _Proposal(NamedTuple):
    passage: Passage
    start: int  # characters of the passage
    end: int
    tokens: range  # which it replaces
    new: tuple[int, ...]
    cost: float
    gain: float | None = None  # None until the two whole texts have been compared


class _Pair:
    """Two neighbours are hidden, and the second is predicted given each likely first."""

    proposal: _Proposal  # once the engine has run the request

    def __init__(self, passage: Passage, first: Unit, second: Unit) -> None:
        self.passage, self.first, self.second = passage, first, second
        hidden = [first.tokens.start, second.tokens.start]
        known = [index for index in range(len(passage.ids)) if index not in hidden]
        start = DecodeState(passage.ids[known].tolist(), known, [0] * len(known), hidden)
        self.request, self.typed = DecodeRequest(start, self._choose, _FIRSTS + 1), passage.ids[hidden].tolist()

    def _choose(self, step: int, logits_B1V: Tensor) -> Choice:
        first, second, log_probs_BV = self.first, self.second, logits_B1V[:, 0].log_softmax(1).cpu().numpy()
        if step == 0:
            self._firsts = [self.typed[0], *np.argsort(first.costs_V - log_probs_BV[0])[:_FIRSTS].tolist()]
            self._log_probs_B1 = log_probs_BV[0, self._firsts, None]
            return Choice([0] * len(self._firsts), self._firsts)
        joint_BV = self._log_probs_B1 + log_probs_BV
        costs_BV = first.costs_V[self._firsts, None] + second.costs_V + COSTS["neighbours"] - _DOUBT * joint_BV
        row, token = map(int, np.unravel_index((joint_BV - costs_BV).argmax(), costs_BV.shape))
        gain, cost = float(joint_BV[row, token] - joint_BV[0, self.typed[1]]), float(costs_BV[row, token])
        tokens, new = range(first.tokens.start, second.tokens.stop), (self._firsts[row], token)
        self.proposal = _Proposal(self.passage, first.start, second.end, tokens, new, cost, gain)
        return Choice()


@dataclass(frozen=True)
class Corrector:
    engine: Engine
    caution: float = 0.0
    protect: Sequence[str] = ()
    document: str = ""  # all of it, where the texts are its paragraphs. Terms that recur in it are left alone

    def __post_init__(self) -> None:
        check_number("caution", self.caution, -10, 100, whole=False)
        self.engine.require_head()

    @cached_property
    def _protected(self) -> regex.Pattern[str]:
        """A term is found in any letter case, but not inside a longer word."""
        terms = {term for entry in self.protect if (term := check_text(entry, "a protected term").strip())}
        edge = f"(?:(?<!{WORD_CHARACTER})|(?!{WORD_CHARACTER}))"
        return regex.compile(rf"(?i){edge}\L<terms>{edge}", terms=terms) if terms else regex.compile("(?!)")

    def __call__(self, texts: Iterable[str | Prose]) -> Iterator[Correction]:
        unknown = UnknownTokens(self.engine.tokenizer)
        given = (text if isinstance(text, Prose) else Prose(check_text(text, "a text")) for text in texts)
        for paragraphs in in_blocks(given, _BLOCK):
            block = [prose.text for prose in paragraphs]
            unknown.add(block)
            edits: list[list[Edit]] = [[] for _ in block]
            numbered = ((number, passage) for number, x in enumerate(paragraphs) for passage in self._passages(*x))
            for some in in_blocks(numbered, _BLOCK):
                proposals = self._proposals([passage for _, passage in some])
                for number, passage in some:
                    edits[number] += self._chosen([x for x in proposals if x.passage is passage])
            yield from map(_correction, block, edits)
        unknown.report()

    def _passages(self, text: str, fixed: Sequence[tuple[int, int]]) -> Iterator[Passage]:
        protected = [match.span() for match in self._protected.finditer(text, overlapped=True)]
        return (passage for passage in passages(self.engine, text, [*protected, *fixed]) if passage.units)

    def _proposals(self, block: list[Passage]) -> list[_Proposal]:
        self._glance(block)
        suspects = [(passage, unit) for passage in block for unit in _suspects(passage)]
        proposals = list(self._replacements(suspects))
        followers, pairs = list[tuple[Passage, Unit]](), list[_Pair]()
        for passage in block:
            singles = [x for x in proposals if x.passage is passage and x.gain is not None]
            own_followers, own_pairs = self._further(passage, singles)
            followers += ((passage, unit) for unit in own_followers)
            pairs += (_Pair(passage, *units) for units in own_pairs if self.engine.abilities.fills_gaps)
            proposals += self._doubled(passage)
        self.engine.decode(pair.request for pair in pairs)
        return self._compared([*proposals, *self._missing(followers), *(pair.proposal for pair in pairs)])

    def _further(self, passage: Passage, singles: list[_Proposal]) -> tuple[list[Unit], list[tuple[Unit, Unit]]]:
        """A character may look wrong because one is missing beside it, or because its neighbour is wrong too.

        Gives the units before which one may be missing, and the neighbours that may both be wrong.
        """
        characters = [unit for unit in passage.units if is_han(passage.text[unit.start])]
        touching = [(first, second) for first, second in pairwise(characters) if first.end == second.start]
        margins = {single.start: self._margin(single) for single in singles}
        pairs = [pair for pair in touching if all(margins.get(unit.start, -math.inf) > -_SURE for unit in pair)]
        sure = [start for start, margin in margins.items() if margin > _SURE]
        odd = [x for x in characters if x.log_prob < _SURPRISING and all(abs(x.start - at) > 1 for at in sure)]
        worst = min(odd, key=lambda unit: unit.log_prob, default=None)
        own = [pair for pair in touching if worst in pair]
        pairs += sorted(own, key=lambda pair: pair[0].suspicion + pair[1].suspicion)[-1:]
        return [second for _, second in own], list(dict.fromkeys(pairs))

    def _glance(self, block: list[Passage]) -> None:
        """The BERT family has learned to doubt a wrong token even when it sees it. Others read from left to right."""
        sees_all = self.engine.abilities.doubts_what_it_sees
        if not (sees_all or self.engine.abilities.scores_in_one_pass):
            return  # permlm's own masked models can do neither, so every unit stays a suspect
        requests = []
        for passage in block:
            units = {unit.tokens.start: unit for unit in passage.units if len(unit.tokens) == 1}
            order = np.array(list(units), dtype=np.int64) if sees_all else np.arange(len(passage.ids))
            requests.append(((passage, units), ScoringRequest(passage.ids, order, hides_targets=not sees_all)))
        for (passage, units), targets, log_probs_PV in self.engine.score(requests, whole_distribution):
            for target, log_probs_V in zip(targets.tolist(), log_probs_PV, strict=True):
                if unit := units.get(target):
                    odds_V = log_probs_V - log_probs_V[passage.ids[target]]
                    # Whatever the model would rather see there may point to a missing character.
                    other = np.partition(odds_V, -2)[-2] if odds_V.max() == 0 else odds_V.max()
                    unit.suspicion = max((odds_V - unit.costs_V).max(), other - _ANY_DOUBT)

    def _distributions(self, requests: list[ScoringRequest]) -> Iterator[tuple[int, np.ndarray]]:
        for index, _, log_probs_1V in self.engine.score(enumerate(requests), whole_distribution):
            yield index, log_probs_1V[0]

    def _replacements(self, suspects: list[tuple[Passage, Unit]]) -> Iterator[_Proposal]:
        for index, log_probs_V in self._distributions([passage.gap(self.engine, x.tokens) for passage, x in suspects]):
            passage, unit = suspects[index]
            costs_V = unit.costs_V - _DOUBT * log_probs_V
            best = int((log_probs_V - costs_V).argmax())
            proposal = _Proposal(passage, unit.start, unit.end, unit.tokens, (best,), float(costs_V[best]))
            if len(unit.tokens) == 1:
                unit.log_prob = float(log_probs_V[passage.ids[unit.tokens.start]])
            if len(unit.tokens) == 1 and self.engine.abilities.fills_gaps:
                # The two texts have the same context, so the ratio of these two probabilities is the texts' own.
                yield proposal._replace(gain=float(log_probs_V[best]) - unit.log_prob)
            elif log_probs_V[best] > (_SURPRISING * 1.5 if len(unit.tokens) > 1 else unit.log_prob):
                yield proposal

    def _doubled(self, passage: Passage) -> Iterator[_Proposal]:
        for first, second in pairwise(passage.units):
            is_twice = passage.text[first.start : first.end].lower() == passage.text[second.start : second.end].lower()
            if is_twice and first.tokens.stop == second.tokens.start:
                yield _Proposal(passage, first.end, second.end, second.tokens, (), COSTS["doubled"])

    def _missing(self, followers: list[tuple[Passage, Unit]]) -> Iterator[_Proposal]:
        """A character before each of these."""
        places = [range(unit.tokens.start, unit.tokens.start) for _, unit in followers]
        requests = [passage.gap(self.engine, place) for (passage, _), place in zip(followers, places, strict=True)]
        for index, log_probs_V in self._distributions(requests):
            is_character_V = self.engine.tokenizer.where(r"^\p{Han}$")
            best = int(np.where(is_character_V, log_probs_V[: len(is_character_V)], -np.inf).argmax())
            if log_probs_V[best] > math.log(0.3):
                passage, unit = followers[index]
                yield _Proposal(passage, unit.start, unit.start, places[index], (best,), COSTS["missing"])

    def _compared(self, proposals: list[_Proposal]) -> list[_Proposal]:
        """Texts of different lengths are compared by the joint probability of the edit and the tokens around it."""

        def request(proposal: _Proposal, new: Sequence[int]) -> ScoringRequest:
            passage, start, body = proposal.passage, proposal.tokens.start, proposal.passage.body
            ids = passage.replaced(proposal.tokens, new)
            end, last = start + len(new), len(ids) - (len(passage.ids) - body.stop)
            if self.engine.abilities.fills_gaps:
                return ScoringRequest(ids, np.arange(max(body.start, start - _AROUND), min(last, end + _AROUND)))
            stop = min(last, end + _AFTER)
            return ScoringRequest(ids[:stop], np.arange(start, stop), n_shared=start)

        open_ones = [x for x in proposals if x.gain is None and math.isfinite(x.cost)]
        requests = [request(x, new) for x in open_ones for new in (x.new, x.passage.ids[x.tokens].tolist())]
        asked = [index for index, request in enumerate(requests) if len(request.order)]
        totals = np.zeros(len(requests))
        totals[asked] = self.engine.total_log_probs([requests[index] for index in asked])
        gains = (totals[::2] - totals[1::2]).tolist()
        return [x for x in proposals if x.gain is not None] + [
            x._replace(gain=y) for x, y in zip(open_ones, gains, strict=True)
        ]

    def _margin(self, proposal: _Proposal) -> float:
        assert proposal.gain is not None
        return proposal.gain - proposal.cost - self.caution

    def _chosen(self, proposals: list[_Proposal]) -> Iterator[Edit]:
        """The best first. Each was judged with its neighbours as typed, so those are then left alone."""
        taken: list[range] = []
        for proposal in sorted(proposals, key=self._margin, reverse=True):
            passage, start, end, tokens, new_ids, _, gain = proposal
            if self._margin(proposal) > 0 and all(tokens.start > x.stop or x.start > tokens.stop for x in taken):
                taken.append(tokens)
                old, new = passage.text[start:end], "".join(self.engine.tokenizer.surfaces[x].strip() for x in new_ids)
                new = new.capitalize() if old[:1].isupper() else new
                yield Edit(passage.start + start, passage.start + end, old, new, gain or 0.0)


def _suspects(passage: Passage) -> list[Unit]:
    """Every unit that got no glance, as a word of several tokens does; and the most suspicious of the others."""
    unseen = [unit for unit in passage.units if unit.suspicion == np.inf and np.isfinite(unit.costs_V).any()]
    doubted = [unit for unit in passage.units if _LEAST_SUSPICION < unit.suspicion < np.inf]
    return unseen + sorted(doubted, key=lambda unit: -unit.suspicion)[: 2 + len(passage.units) // _UNITS_A_SUSPECT]


def _correction(text: str, edits: list[Edit]) -> Correction:
    edits = sorted(edits, key=lambda edit: edit.start)
    return Correction(text, with_parts(text, ((edit.start, edit.end, edit.new) for edit in edits)), edits)
