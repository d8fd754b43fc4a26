"""A paragraph cut into passages of about a sentence, and those into the units that edits work on."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import regex

from permlm.engine.engine import Engine
from permlm.text.normalise import Span
from permlm.text.scripts import WORD_CHARACTER, ends_sentence

_MOST_TOKENS, _FEWEST_CHARS = 96, 12
_SENTENCE_START = regex.compile(
    r"(?<=(?<!\b\p{Lu}\p{Ll}?)[.!?][\"”’)]? +)(?=[\"“‘(]?\p{Lu})|(?<=[。！？；][”」]?|\n)(?![”」])"
)
_UNIT = regex.compile(rf"{WORD_CHARACTER}+(?:['’]{WORD_CHARACTER}+)*|\S")
_SHOUTED = regex.compile(r"\P{Ll}*\p{Lu}{2} \P{Ll}*\p{Lu}{2}\P{Ll}*").fullmatch


class Unit(NamedTuple):
    """A word, a mark or a Chinese character. Those that share a token are one unit."""

    text: str
    start: int  # characters of the passage
    end: int
    tokens: range  # indices into the passage's ids


@dataclass(frozen=True)
class Passage:
    """All that its findings depend on, so equal passages are judged once."""

    engine: Engine
    text: str  # as the model reads it: one that was typed in capitals is in small letters
    fixed: tuple[Span, ...]
    opens_sentence: bool

    def encode(self, text: str) -> list[int]:
        abilities = self.engine.abilities
        return abilities.opening + self.engine.tokenizer.encode(text) + abilities.closing

    @cached_property
    def ids(self) -> list[int]:
        return self.encode(self.text)

    @cached_property
    def units(self) -> list[Unit]:
        offsets, first = self.engine.tokenizer.tokenize(self.text).offsets, len(self.engine.abilities.opening)
        starts, ends, units = [start for start, _ in offsets], [end for _, end in offsets], list[Unit]()
        for start, end in (match.span() for match in _UNIT.finditer(self.text)):
            tokens = range(first + bisect_right(ends, start), first + bisect_left(starts, end))
            if units and tokens.start < units[-1].tokens.stop:
                start, tokens = units[-1].start, range(units.pop().tokens.start, tokens.stop)
            elif tokens.start > first and not self.text[slice(*offsets[tokens.start - first - 1])].strip():
                # Before a rare word the space is a token of its own, which a common word would include.
                tokens = range(tokens.start - (self.engine.tokenizer.spaces == "pieces"), tokens.stop)
            if tokens:
                units.append(Unit(self.text[start:end], start, end, tokens))
        return units

    def may_change(self, start: int, end: int) -> bool:
        """Nothing is put in next to a fixed span either, since the model may see only a stand-in for it."""
        reach = 2 * (start == end)
        return not any(start < right + reach and left - reach < end for left, right in self.fixed)


class Placed(NamedTuple):
    passage: Passage
    start: int  # in its paragraph
    is_shouted: bool


def passages(engine: Engine, text: str, fixed: Sequence[Span]) -> Iterator[Placed]:
    fixed = sorted(fixed)
    starts, reach = [start for start, _ in fixed], max((end - start for start, end in fixed), default=0)
    for start, end, opens_sentence in _spans(engine, text):
        near = fixed[bisect_left(starts, start - reach) : bisect_left(starts, end)]
        own = tuple((left - start, right - start) for left, right in near if right > start)
        typed = text[start:end]
        is_shouted = bool(_SHOUTED(typed)) and len(typed.capitalize()) == len(typed)
        read = regex.sub(r"\bi\b", "I", typed.capitalize()) if is_shouted else typed
        yield Placed(Passage(engine, read, own, opens_sentence), start, is_shouted)


def _spans(engine: Engine, text: str) -> Iterator[tuple[int, int, bool]]:
    """Sentences. A very short one joins the next, and a very long one is cut at a comma or a space."""
    abilities, start = engine.abilities, 0
    room = min(_MOST_TOKENS, abilities.window - len(abilities.opening + abilities.closing) - 8)
    for end in [*(match.start() for match in _SENTENCE_START.finditer(text)), len(text)]:
        if end - start < _FEWEST_CHARS and end < len(text) and text[end - 1 : end] != "\n":
            continue
        sentence = text[start:end]
        edges, first = [left for left, _ in engine.tokenizer.tokenize(sentence).offsets], 0
        # A heading or an item of a list need not start with a capital.
        opens_sentence, cut = bool(ends_sentence(sentence)), 0
        while cut < len(sentence):
            last = first + room
            if last < len(edges):
                places = range(last, first + room // 4, -1)
                commas = (n for n in places if sentence[edges[n] - 1 : edges[n]] in (",", "，", ";"))
                spaces = (n for n in places if " " in sentence[edges[n] - 1 : edges[n] + 1])
                last = next(commas, None) or next(spaces, last)
            piece = sentence[cut : edges[last] if last < len(edges) else len(sentence)]
            if piece.strip():
                yield start + cut + len(piece) - len(piece.lstrip()), start + cut + len(piece.rstrip()), opens_sentence
            first, cut, opens_sentence = last, cut + len(piece), False
        start = end
