"""The units that a tagger cuts text into. A model stores them as a regular expression."""

from collections import Counter
from collections.abc import Sequence

import regex

from permlm.tasks.common.tagged import TagExample
from permlm.text.scripts import WORD_CHARACTER, WORD_PATTERN

# An invisible character is no unit. Inside a word it is part of the word, unless it is a zero-width space.
_CHARACTER_UNITS = r"[^\s\p{Cf}]"
_INVISIBLE = r"(?:(?!\u200b)\p{Cf})+"
_INNER_MARK = regex.compile(rf"(?<={WORD_CHARACTER})\p{{P}}(?={WORD_CHARACTER})")


def _word_units(joiners: Sequence[str] = ()) -> str:
    joint = "|".join([_INVISIBLE, *map(regex.escape, joiners)])
    return rf"{WORD_CHARACTER}+(?:(?:{joint}){WORD_CHARACTER}+)*|{_CHARACTER_UNITS}"


def choose_units(examples: Sequence[TagExample]) -> str:
    """A pattern that cuts raw text as the examples are cut: "Anglo-American" stays whole if such words do there."""
    if all(x.words and all(end - start == 1 for start, end in x.words) for x in examples):
        return _CHARACTER_UNITS
    sentences = [[x.texts[0][start:end] for start, end in x.words or []] for x in examples]
    inside = Counter(mark for words in sentences for word in words for mark in _INNER_MARK.findall(word))
    apart = Counter(word[:1] for words in sentences for word in words[1:-1])
    return _word_units(sorted(mark for mark, count in inside.items() if count > apart[mark]))


def stored_units(pattern: str | None) -> str:
    """A model's pattern. Foreign taggers have none, and version 1's is replaced: it made invisible characters units."""
    if pattern is None or pattern == WORD_PATTERN:
        return _word_units()
    return _CHARACTER_UNITS if pattern == r"\S" else pattern
