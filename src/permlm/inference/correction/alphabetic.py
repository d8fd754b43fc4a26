"""Any other language with an alphabet. With no dictionary, the model's vocabulary stands in for one."""

from collections import Counter
from collections.abc import Hashable, Iterator
from functools import cached_property

import regex
from rapidfuzz import process
from rapidfuzz.distance import OSA

from permlm.engine.engine import Engine
from permlm.inference.correction.clues import Clues
from permlm.inference.correction.language import Language, Mistake, Proposal
from permlm.inference.correction.passages import Passage

_SLIP, _DOUBLED = Mistake("spelling", 4.5, 2), Mistake("doubled word", 5, 2)
_SECOND_LETTER, _NAME = 3.0, 6.0  # more, for a second wrong letter, and for a capital inside a sentence
_WORD = regex.compile(r"\p{Lu}?\p{Ll}+")


class Alphabetic(Language):
    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(_WORD.findall(self.document.lower()))

    def variety(self, passage: Passage) -> Hashable:
        return bool(_WORD.search(passage.text))

    def times_used(self, passage: Passage, proposal: Proposal) -> int:
        word = passage.text[proposal.start : proposal.end].lower()
        return 0 if word in self.engine.kept(_whole_words) else self._counts[word]

    def propose(self, clues: Clues, variety: Hashable) -> Iterator[Proposal]:
        words, units = list(self.engine.kept(_whole_words)), clues.passage.units
        for index, (typed, start, end, _) in enumerate(units):
            if not _WORD.fullmatch(typed):
                continue
            if index and typed == units[index - 1].text.lower():
                yield Proposal(units[index - 1].end, end, "", _DOUBLED, 10)
            limit, is_capital = 1 if len(typed) < 4 else 2, typed[0].isupper()
            for word, distance, _ in process.extract(
                typed.lower(), words, scorer=OSA.distance, score_cutoff=limit, limit=20
            ):
                new = word.capitalize() if is_capital else word
                ids = self.engine.tokenizer.tokenize(" " * (start > 0) + new, continues=start > 0).ids
                extra_cost = _SECOND_LETTER * (distance - 1) + _NAME * (is_capital and index > 0)
                if distance:
                    yield Proposal(start, end, new, _SLIP, clues.replacing(index, ids), extra_cost)


def _whole_words(engine: Engine) -> dict[str, None]:
    return dict.fromkeys(x[1:].lower() for x in engine.tokenizer.surfaces if x[:1] == " " and _WORD.fullmatch(x[1:]))
