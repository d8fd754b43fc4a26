"""A text cut into passages that are read at once, and those into the units that an edit replaces."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import regex

from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest
from permlm.inference.correction.confusions import COSTS, Confusions, is_han
from permlm.text.normalise import Span
from permlm.text.scripts import WORD_CHARACTER

_PASSAGE_TOKENS = 96
# Not the parts of an address, a contraction or a code, nor capitals.
_WORD = regex.compile(rf"(?<![@/\\_#&]|{WORD_CHARACTER}['’.]?)\p{{Lu}}?\p{{Ll}}+(?![@/\\_]|['’.]?{WORD_CHARACTER})")
_SENTENCE_END = regex.compile(r"[.!?。！？；\n]")


@dataclass(eq=False)
class Unit:
    """A word, or a token of Chinese characters."""

    start: int  # characters of the passage
    end: int
    tokens: range  # indices into the passage's ids
    costs_V: np.ndarray = field(repr=False)  # of having typed it for each token
    suspicion: float = np.inf  # from a first glance
    log_prob: float = 0.0  # given the rest of the passage, once that has been asked


@dataclass
class Passage:
    start: int  # in the whole text
    text: str
    ids: np.ndarray  # in the model's frame
    body: range  # the ids without the frame
    units: list[Unit]

    def replaced(self, tokens: range, new: Sequence[int]) -> np.ndarray:
        return np.array([*self.ids[: tokens.start], *new, *self.ids[tokens.stop :]], dtype=np.int64)

    def gap(self, engine: Engine, tokens: range) -> ScoringRequest:
        """For one token in place of these, which may be none. A decoder reads only the left side."""
        ids = self.replaced(tokens, [self.ids[min(tokens.start, len(self.ids) - 1)]])
        ids = ids if engine.abilities.fills_gaps else ids[: tokens.start + 1]
        return ScoringRequest(ids, np.array([tokens.start]))


def passages(engine: Engine, text: str, protected: Sequence[Span]) -> Iterator[Passage]:
    ids, offsets = engine.tokenizer.tokenize(text)
    before, after = engine.abilities.opening, engine.abilities.closing
    room, first = min(_PASSAGE_TOKENS, engine.abilities.window - len(before + after) - 2), 0
    is_protected = np.zeros(len(text), dtype=bool)
    for start, end in protected:
        is_protected[start:end] = True
    while first < len(ids):
        last = min(first + room, len(ids))
        if last < len(ids):
            ends = (n for n in range(last, first + room // 4, -1) if _SENTENCE_END.search(text, *offsets[n - 1]))
            spaces = (n for n in range(last, first + room // 4, -1) if engine.tokenizer.spacing.spaced[ids[n]])
            last = next(ends, None) or next(spaces, last)
        start, end = offsets[first][0], offsets[last - 1][1]
        spans = [(left - start, right - start) for left, right in offsets[first:last]]
        own, body = np.array(before + ids[first:last] + after), range(len(before), len(before) + last - first)
        found = _units(engine, text[start:end], own, body, spans)
        units = [unit for unit in found if not is_protected[start + unit.start : start + unit.end].any()]
        yield Passage(start, text[start:end], own, body, sorted(units, key=lambda unit: unit.start))
        first = last


def _units(engine: Engine, text: str, ids: np.ndarray, body: range, spans: list[Span]) -> Iterator[Unit]:
    tokenizer, confusions = engine.tokenizer, engine.kept(Confusions)
    for index, (start, end) in zip(body, spans, strict=True):
        if is_han(typed := text[start:end]) and tokenizer.surfaces[ids[index]] == typed:
            yield Unit(start, end, range(index, index + 1), confusions.of_characters(typed))
    starts, ends = [start for start, _ in spans], [end for _, end in spans]
    for word in _WORD.finditer(text):
        first, last = bisect_right(ends, word.start()), bisect_left(starts, word.end())
        if first < last and text[starts[first] : ends[last - 1]].strip() == word[0]:
            # Before a rare word the space may be a token of its own, which the right word would include.
            if first and not tokenizer.spacing.spaced[ids[body[first]]] and tokenizer.spaces == "pieces":
                first -= tokenizer.surfaces[ids[body[first - 1]]] == " "
            spaced = tokenizer.spaces == "dropped" or bool(tokenizer.spacing.spaced[ids[body[first]]])
            costs_V = confusions.of_word(word[0], spaced)
            opens_sentence = _SENTENCE_END.match(text[: word.start()].rstrip(" \"“'‘(")[-1:] or ".")
            if word[0][0].isupper() and (last - first > 1 or not opens_sentence):
                costs_V = costs_V + COSTS["name"]
            yield Unit(*word.span(), body[first:last], costs_V)
