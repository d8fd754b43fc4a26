"""Plain text, where a line's end may be the end of a text or only the place where it was wrapped."""

from collections.abc import Iterator
from itertools import pairwise

import regex

from permlm.documents.paragraph import BREAK, Piece, typed
from permlm.text.scripts import ends_sentence, is_unspaced

_LINE = regex.compile(r"[^\n]+")
_BLOCK = regex.compile(r"(?m)(?:^[^\S\n]*+\S.*\n?)+")  # lines with no empty one between them
_MARGIN = regex.compile(r"[\s>]*(?P<bullet>(?:[-*+•]|\d{1,3}[.)])\s+)?")
_HYPHENATED = regex.compile(r"(?r)\w[-‐\u00ad]").match
_RUNS_ON = regex.compile(r"(?r)(\w,|\b(e\.g|i\.e|cf|vs|al)\.)\Z").match
_NARROWEST, _WIDEST = 40, 130  # columns at which people wrap


def lines(source: str) -> Iterator[Piece]:
    for line in _LINE.finditer(source):
        yield from (typed(source, *line.span()), BREAK)


def pieces(source: str) -> Iterator[Piece]:
    for block in _BLOCK.finditer(source):
        found = list(_LINE.finditer(source, *block.span()))
        margins = [_MARGIN.match(source, *line.span()) or line for line in found]
        texts = [source[margin.end() : line.end()].rstrip() for line, margin in zip(found, margins, strict=True)]
        wraps = _wraps(texts, [_columns(line[0].rstrip()) for line in found])
        for line, margin, is_continuation in zip(found, margins, [False, *wraps], strict=True):
            if margin["bullet"] or not is_continuation:
                yield BREAK
            yield typed(source, margin.end(), line.end() + 1)


def _columns(text: str) -> int:
    return len(text) + (0 if text.isascii() else sum(map(is_unspaced, text)))


def _wraps(texts: list[str], widths: list[int]) -> list[bool]:
    """Whether each line but the last goes on in the next. No one sign tells, so it takes three of four."""
    ends = [bool(ends_sentence(text) or text.endswith((":", "："))) for text in texts]
    last_end = max((number for number, is_end in enumerate(ends) if is_end), default=-1)
    width, wraps, are_full, has_capital = max(widths), [False], [], False
    for number, (text, following) in enumerate(pairwise(texts)):
        has_capital = has_capital if wraps[-1] else not text[:1].islower()  # at the start of the sentence
        next_word = 2 if is_unspaced(following[:1]) else len(following.partition(" ")[0])
        are_full.append(_NARROWEST <= width <= _WIDEST and widths[number] + next_word >= 0.85 * width)
        signs = [has_capital, following[:1].islower(), are_full[-1], number < last_end]
        is_cut = bool(_HYPHENATED(text) or (signs[1] and _RUNS_ON(text)))
        wraps.append(is_cut or (not ends[number] and sum(signs) >= 3))
    is_wrapped = 2 * sum(wraps) >= len(texts) - 1  # then a sentence may also end just where a line is full
    return [wrap or (is_wrapped and is_full) for wrap, is_full in zip(wraps[1:], are_full, strict=True)]
