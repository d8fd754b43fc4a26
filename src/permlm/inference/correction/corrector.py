"""The one search for mistakes, in any language and with any model.

1. A few quick passes give clues about every unit of a passage.
2. The passage's language proposes edits, each with a cost and an estimate of its gain.
3. The most promising are weighed: how much likelier does each make the text?
4. What gains more than it costs is suggested, and what gains much more is made.
"""

import math
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from threading import Lock
from typing import NamedTuple

import regex

from permlm.engine.batching import in_blocks
from permlm.engine.engine import Engine
from permlm.inference.correction.alphabetic import Alphabetic
from permlm.inference.correction.chinese import Chinese
from permlm.inference.correction.clues import gather_clues
from permlm.inference.correction.english import English
from permlm.inference.correction.findings import Correction, Edit, Prose
from permlm.inference.correction.language import Language, Proposal
from permlm.inference.correction.passages import Passage, Placed, passages
from permlm.inference.correction.weighing import Weighed, weigh
from permlm.merging import with_parts
from permlm.messages import Tally, excerpt
from permlm.settings import check_number
from permlm.text.checks import check_text
from permlm.text.scripts import WORD_CHARACTER
from permlm.text.unknown import UnknownTokens

LANGUAGES: list[type[Language]] = [Chinese, English, Alphabetic]  # the first that takes a passage gets it

_PARAGRAPHS, _PASSAGES = 16, 8  # that are read ahead, and that are screened together
_REMEMBERED = 20_000  # passages
_UNITS_A_PROPOSAL, _AT_ONE_PLACE = 4, 4  # how many proposals are weighed
_LEAST_PROMISE = -2.0  # nats by which an estimate may fall short of the cost
_ESTIMATE = 0.25  # its weight beside the gain, as a second opinion
_FURTHER = 4.0  # more, to be sure of any but a passage's best finding: one mistake makes other words look wrong
_RECURRING = 4.0  # more, for each doubling of the times that the document uses a term


class _Case(NamedTuple):
    """A passage, with all else that its proposals depend on."""

    passage: Passage
    language: type[Language]
    variety: Hashable
    least_promise: float


class _Finding(NamedTuple):
    margin: float  # by which the gain beats the cost
    gain: float
    proposal: Proposal


class _Remembered:
    """The weighed proposals of the latest passages, for as long as the weights stay the same."""

    def __init__(self, engine: Engine) -> None:
        self._stamp, self._found, self._lock = b"", OrderedDict[object, list[Weighed]](), Lock()

    def get(self, stamp: bytes, case: _Case) -> list[Weighed] | None:
        with self._lock:
            if stamp != self._stamp:
                self._stamp, self._found = stamp, OrderedDict()
            if (key := self._key(case)) in self._found:
                self._found.move_to_end(key)
            return self._found.get(key)

    def put(self, stamp: bytes, case: _Case, weighed: list[Weighed]) -> None:
        with self._lock:
            if stamp == self._stamp:
                self._found[self._key(case)] = weighed
            if len(self._found) > _REMEMBERED:
                self._found.popitem(last=False)

    @staticmethod
    def _key(case: _Case) -> object:
        return case.passage.text, case.passage.fixed, case.passage.opens_sentence, *case[1:]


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

    @cached_property
    def _languages(self) -> list[Language]:
        return [language(self.engine, self.document) for language in LANGUAGES]

    def __call__(self, texts: Iterable[str | Prose]) -> Iterator[Correction]:
        unknown = UnknownTokens(self.engine.tokenizer)
        foreign = Tally("The model was made for another language, so it only suggests changes to", "sentence")
        given = (text if isinstance(text, Prose) else Prose(check_text(text, "a text")) for text in texts)
        for block in in_blocks(given, _PARAGRAPHS):
            unknown.add(prose.text for prose in block)
            paragraphs = [list(self._cases(prose)) for prose in block]
            weighed = self._weighed({case: language for own in paragraphs for _, case, language in own})
            for prose, own in zip(block, paragraphs, strict=True):
                edits, suggestions = list[Edit](), list[Edit]()
                for placed, case, language in own:
                    if not language.is_known:
                        foreign.add(excerpt(case.passage.text))
                    for edit, is_sure in self._chosen(prose.text, placed, language, weighed[case]):
                        (edits if is_sure and language.is_known else suggestions).append(edit)
                corrected = with_parts(prose.text, ((edit.start, edit.end, edit.new) for edit in edits))
                yield Correction(prose.text, corrected, edits, suggestions)
        unknown.report()
        foreign.report()

    def _cases(self, prose: Prose) -> Iterator[tuple[Placed, _Case, Language]]:
        protected = [match.span() for match in self._protected.finditer(prose.text, overlapped=True)]
        languages = self._languages if self.document else [kind(self.engine, prose.text) for kind in LANGUAGES]
        for placed in passages(self.engine, prose.text, [*prose.fixed, *protected]):
            for language in languages:
                if variety := language.variety(placed.passage):
                    least_promise = _LEAST_PROMISE + min(0, self.caution)
                    yield placed, _Case(placed.passage, type(language), variety, least_promise), language
                    break

    def _weighed(self, cases: dict[_Case, Language]) -> dict[_Case, list[Weighed]]:
        remembered, stamp = self.engine.kept(_Remembered), self.engine.weights_stamp()
        found = {case: known for case in cases if (known := remembered.get(stamp, case)) is not None}
        found |= {case: [] for case in cases if case not in found and not case.passage.units}
        for block in in_blocks([case for case in cases if case not in found], _PASSAGES):
            clues = gather_clues(self.engine, [case.passage for case in block])
            lists = [
                _screened(case, cases[case].propose(x, case.variety)) for case, x in zip(block, clues, strict=True)
            ]
            asked = [(case.passage, x) for case, own in zip(block, lists, strict=True) for x in own]
            weighed = iter(weigh(self.engine, asked))
            for case, own in zip(block, lists, strict=True):
                found[case] = [next(weighed) for _ in own]
                remembered.put(stamp, case, found[case])
        return found

    def _chosen(
        self, text: str, placed: Placed, language: Language, weighed: list[Weighed]
    ) -> Iterator[tuple[Edit, bool]]:
        """Each finding in the text's order, and whether it is sure."""
        passage, findings = placed.passage, []
        for proposal, gain, surprise in weighed:
            recurring = _RECURRING * math.log2(max(1, language.times_used(passage, proposal)))
            evidence = (1 - _ESTIMATE) * gain + _ESTIMATE * proposal.estimate
            margin = evidence - proposal.mistake.doubt * surprise - proposal.cost - recurring - self.caution
            findings.append(_Finding(margin, gain, proposal))
        findings.sort(key=lambda finding: -finding.margin)
        taken: list[_Finding] = []
        for finding in findings:
            if finding.margin > 0 and not any(_clash(passage, finding.proposal, x.proposal) for x in taken):
                taken.append(finding)
        spelled = str.upper if placed.is_shouted else str
        for margin, gain, proposal in sorted(taken, key=lambda finding: finding.proposal[:2]):
            start, end = placed.start + proposal.start, placed.start + proposal.end
            rivals = [x.proposal.new for x in findings if x.proposal[:2] == proposal[:2] and x.margin > margin - 8]
            known = proposal.new, passage.text[proposal.start : proposal.end]
            others = [spelled(new) for new in dict.fromkeys(rivals) if new not in known]
            edit = Edit(start, end, text[start:end], spelled(proposal.new), gain, proposal.mistake.kind, others)
            is_further = proposal is not taken[0].proposal and not proposal.mistake.is_certain
            yield edit, margin > proposal.mistake.to_be_sure + _FURTHER * is_further


def _screened(case: _Case, proposals: Iterable[Proposal]) -> list[Proposal]:
    """Those that are worth a second look: a few for each word that is certainly wrong, and the best of the others."""
    passage, chosen, at_place = case.passage, list[Proposal](), dict[object, int]()
    room = 2 + len(passage.units) // _UNITS_A_PROPOSAL
    for proposal in sorted(proposals, key=lambda proposal: proposal.cost - proposal.estimate):
        is_promising = room > 0 and proposal.estimate - proposal.cost > case.least_promise
        has_room = at_place.get(place := proposal[:2], 0) < _AT_ONE_PLACE
        if has_room and (proposal.mistake.is_certain or is_promising) and passage.may_change(*place):
            chosen.append(proposal)
            at_place[place] = at_place.get(place, 0) + 1
            room -= not proposal.mistake.is_certain
    return chosen


def _clash(passage: Passage, first: Proposal, second: Proposal) -> bool:
    """Each was weighed with its neighbours as typed, so only words that are certainly wrong can change side by side."""
    between = slice(min(first.end, second.end), max(first.start, second.start))
    if first.mistake.is_certain and second.mistake.is_certain:
        return between.start > between.stop
    return not passage.text[between].strip()
