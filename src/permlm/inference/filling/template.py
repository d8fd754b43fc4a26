"""A text with gaps, as the user writes it."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile
from typing import Literal

import regex

from permlm.errors import DataError
from permlm.messages import excerpt
from permlm.text.checks import check_text
from permlm.text.scripts import is_word_character

MAX_GAP = 64
_GAP_LIKE = r"<mask(?![\w-])[^<>\s]{0,24}>?|\[MASK(?![\w-])[^\[\]\s]{0,24}\]?|<mask [^<>]{0,12}>"
_GAP = re.compile(r"<mask>|\[MASK\]|<mask:(?:([0-9]{1,9})(?:-([0-9]{1,9}))?|(\?|sentence))>")
_FORMS = (
    "<mask> or [MASK] for one token, <mask:3> for three, <mask:1-4> for one to four, <mask:?> for a few words, "
    "<mask:sentence> for a sentence"
)
_UNKNOWN_LENGTHS = range(1, 6)  # of <mask:?>
_MOST_LETTERS = 24  # on one side of a gap that are spelled anew. No token is longer
_needs_no_space = regex.compile(r"[\s,.;:!?…\p{Pe}\p{Pf}]").match


@dataclass(frozen=True)
class Blank:
    """What one <mask…> stands for."""

    kind: Literal["tokens", "optional", "unknown", "sentence"]
    lengths: range  # in tokens


Part = str | Blank | None  # a letter that can be read, a <mask…>, or one lost character


@dataclass(frozen=True)
class Gap:
    """A blank alone, or a whole word that is partly readable: its tokens need not end where its letters do."""

    parts: tuple[Part, ...]

    @property
    def blanks(self) -> list[Blank]:
        return [part for part in self.parts if isinstance(part, Blank)]

    @property
    def is_word(self) -> bool:
        return len(self.blanks) < len(self.parts)

    @property
    def kinds(self) -> set[str]:
        return {blank.kind for blank in self.blanks} | ({"word"} if self.is_word else set())

    @property
    def n_fills(self) -> int:
        """One for each blank, and for each run of lost characters."""
        return sum(not isinstance(run[0], str) for run in self._runs())

    def text(self, fills: Sequence[str]) -> str:
        remaining = iter(fills)
        return "".join("".join(map(str, run)) if isinstance(run[0], str) else next(remaining) for run in self._runs())

    def fills(self, text: str, letter: Callable[[str], str] = regex.escape) -> list[str] | None:
        """The reverse of `text`, or None if the text does not fit. `letter` gives the pattern of a typed letter."""

        def pattern(run: list[Part]) -> str:
            if isinstance(run[0], Blank):
                return (" ?(.+?) ?" if run[0].lengths[0] else " ?(.*?) ?") if self.is_word else "(.*)"
            return f"(.{{{len(run)}}})" if run[0] is None else "".join(letter(str(part)) for part in run)

        found = regex.fullmatch("".join(map(pattern, self._runs())), text, regex.DOTALL)
        return list(found.groups()) if found else None

    def _runs(self) -> list[list[Part]]:
        return [list(run) for _, run in groupby(self.parts, type)]


@dataclass(frozen=True)
class Template:
    """One more fragment than gaps: the text before, between and after them, as it was typed."""

    fragments: list[str]
    gaps: list[Gap]

    @classmethod
    def parse(cls, text: str, mark: str | None = None, joins: Callable[[str], bool] = lambda _: False) -> "Template":
        """Each `mark` stands for one lost character. `joins` says which letters may share a token with a blank."""
        check_text(text, "the text")
        found = list(_missing(text, mark))
        DataError.require(
            found, f"{excerpt(text)} has no gap; write {mark + ' for a character, ' if mark else ''}{_FORMS}"
        )
        fragments, gaps, done = list[str](), list[list[Part]](), 0
        next_starts = [*(start for start, _, _ in found[1:]), len(text)]
        for (start, end, part), next_start in zip(found, next_starts, strict=True):
            is_letter, reach = (is_word_character, MAX_GAP) if part is None else (joins, _MOST_LETTERS)
            before = list(takewhile(is_letter, reversed(text[max(done, start - reach) : start])))[::-1]
            after = list(takewhile(is_letter, text[end : min(next_start, end + reach)]))
            between = text[done : start - len(before)]
            if between or not gaps or (not before and isinstance(part, Blank) and isinstance(gaps[-1][-1], Blank)):
                fragments.append(between)
                gaps.append([])
            gaps[-1] += [*before, part, *after]
            done = end + len(after)
            DataError.require(
                len(gaps[-1]) <= MAX_GAP, f"the word at character {start + 1} is past the limit of {MAX_GAP} characters"
            )
        return cls([*fragments, text[done:]], [Gap(tuple(parts)) for parts in gaps])

    def filled(self, spelled: Sequence[str]) -> tuple[str, list[int]]:
        """The whole text, and where each gap starts in it. An empty gap takes a space with it, if that is spare."""
        text, starts = self.fragments[0], []
        for own, after in zip(spelled, self.fragments[1:], strict=True):
            if not own and text.endswith(" ") and _needs_no_space(after):
                text = text[:-1]
            elif not own and text[-1:] in ("", "\n", "(", "“"):
                after = after.removeprefix(" ")
            starts.append(len(text))
            text += own + after
        return text if spelled[-1] or self.fragments[-1] else text.removesuffix(" "), starts


def has_gap(text: str, mark: str | None) -> bool:
    return bool(re.search(_GAP_LIKE, text) or (mark and mark in text))


def _missing(text: str, mark: str | None) -> Iterator[tuple[int, int, Blank | None]]:
    """Each blank and each lost character, with its span."""
    for found in re.finditer(_GAP_LIKE + (f"|{re.escape(mark)}" if mark else ""), text):
        if found[0] == mark:
            yield found.start(), found.end(), None
        elif written := _GAP.match(found[0]):
            yield found.start(), found.start() + written.end(), _blank(written)
        else:
            raise DataError(f"{excerpt(found[0])} at character {found.start() + 1} is a malformed gap; write {_FORMS}")


def _blank(written: re.Match[str]) -> Blank:
    if written[3]:
        return Blank("unknown", _UNKNOWN_LENGTHS) if written[3] == "?" else Blank("sentence", range(1, MAX_GAP + 1))
    shortest = int(written[1] or 1)
    longest = int(written[2] or shortest)
    DataError.require(
        shortest <= longest and 1 <= longest <= MAX_GAP,
        f"{written[0]} is a malformed gap: the shorter length comes first, "
        f"and the longer runs from 1 to the limit of {MAX_GAP} tokens",
    )
    return Blank("tokens" if shortest else "optional", range(shortest, longest + 1))
