"""A paragraph as a reader sees it, and the way back from an edit of that to the characters that were typed."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple
from unicodedata import normalize

import regex
from rapidfuzz.distance import Postfix, Prefix

from permlm.documents.verbatim import verbatim_spans
from permlm.inference.correction.findings import Edit, Prose
from permlm.text.scripts import UNSPACED_CHARACTER, is_word_character


class Piece(NamedTuple):
    """Some characters of the source, and what a reader sees for them. What lies in no piece is markup."""

    start: int
    end: int
    shown: str
    fixed: bool = False  # read, but never changed


BREAK = Piece(-1, -1, "")  # between two paragraphs

_WRAP = r"[^\S\n]*+\n\s*+"
_UNSEEN = regex.compile(
    rf"""(?x) \u00ad{_WRAP} | [\u00ad\u200b\ufeff\0]
    | (?<=\p{{L}})[-‐]{_WRAP}(?=\p{{Ll}})(?!(?:and|or)\b) | (?<=\w[-‐]){_WRAP}(?=[\p{{Lu}}\d])
    | (?<={UNSPACED_CHARACTER}){_WRAP}(?={UNSPACED_CHARACTER})
    | (?<=\A|\s)\s+ | \s++\Z"""
)
_LIGATURES = {ligature: normalize("NFKC", ligature) for ligature in "ﬀﬁﬂﬃﬄﬅﬆ"}
_MARKUP = regex.compile(r"[\\`*_{}\[\]<>&$%#~^|\r\n]")  # means something in one of the formats
_READABLE = regex.compile(r"[\w .,/=+-]{1,30}")
_HYPHENATED = regex.compile(r"[-‐][^\S\r\n]*[\r\n]")

_Change = tuple[int, int, str]  # a span, and what replaces it


def typed(source: str, start: int, end: int) -> Piece:
    return Piece(start, min(end, len(source)), source[start:end])


def stand_in(start: int, end: int, content: str = "") -> Piece:
    """For code or a formula. A short, plain one is read as it is."""
    return Piece(start, end, content if _READABLE.fullmatch(content) else "X", fixed=True)


def paragraphs(source: str, pieces: Iterable[Piece]) -> Iterator["Paragraph"]:
    """In the order in which they start. The source is parsed at once, and each paragraph is built when it is needed."""
    groups = (list(group) for is_break, group in groupby(pieces, lambda piece: piece is BREAK) if not is_break)
    with_prose = (own for own in groups if any(not piece.fixed and piece.shown.strip() for piece in own))
    return (Paragraph(source, own) for own in sorted(with_prose))


class Paragraph:
    def __init__(self, source: str, pieces: list[Piece]) -> None:
        self._source, self.start, self.end = source, pieces[0].start, min(pieces[-1].end, len(source))
        characters = [character for piece in pieces for character in self._characters(piece)]
        shown = "".join(character.shown for character in characters)
        unseen = {at for found in _UNSEEN.finditer(shown) for at in range(*found.span())}
        self._seen = [character for at, character in enumerate(characters) if at not in unseen]
        self._text = regex.sub(r"\s", " ", "".join(character.shown for character in self._seen))
        for start, end in verbatim_spans(self._text):
            self._seen[start:end] = [character._replace(fixed=True) for character in self._seen[start:end]]
        flags = "".join("x" if character.fixed else " " for character in self._seen)
        self.prose = Prose(self._text, [found.span() for found in regex.finditer("x+", flags)])

    def _characters(self, piece: Piece) -> Iterator[Piece]:
        """A piece for each character that is shown. The letters of a ligature or a stand-in share their span."""
        is_typed = self._source[piece.start : piece.end].replace("\r", "\n") == piece.shown.replace("\r", "\n")
        for at, character in enumerate(piece.shown, piece.start):
            start, end = (at, at + 1) if is_typed else (piece.start, piece.end)
            yield from (Piece(start, end, letter, piece.fixed) for letter in _LIGATURES.get(character, character))

    def in_source(self, edit: Edit) -> Edit | None:
        """The same finding in the source, on one line of it. None if it comes only from how the source was read.

        If making it would harm the markup or the lines, its `new` is its `old`, and its kind says the rest.
        """
        if self._is_artefact(edit):
            return None
        best = self._placed(edit.start, edit.end, edit.new) if edit.new != edit.old else self._mark(edit)
        if best is None:
            start, end, old = self._mark(edit)
            wanted = f"write “{edit.new.strip()}”" if edit.new.strip() else f"remove “{edit.old.strip()}”"
            return Edit(start, end, old, old, edit.gain, f"{edit.kind}; {wanted} by hand")
        start, end = self._span(edit.start, edit.end)
        if not (start <= best[0] and best[1] <= end and self._source[start:end] == edit.old):
            start, end = self._whole_words(best, start, end)
        others = (self._placed(edit.start, edit.end, other) for other in edit.alternatives)
        changes = [best, *(other for other in others if other and start <= other[0] and other[1] <= end)]
        new, *alternatives = (
            self._source[start:left] + text + self._source[right:end] for left, right, text in changes
        )
        return replace(edit, start=start, end=end, old=self._source[start:end], new=new, alternatives=alternatives)

    def _is_artefact(self, edit: Edit) -> bool:
        """A stand-in does not tell which article it takes, and "well-" and "known" on two lines are not one word."""
        beside = self._seen[edit.start if edit.old else max(0, edit.start - 2) : edit.end + 2]
        if edit.old.strip().lower() in ("", "a", "an") and any(x.fixed and x.end - x.start > 1 for x in beside):
            return True
        around = self._source[slice(*self._span(max(0, edit.start - (not edit.old)), edit.end + (not edit.old)))]
        wordings = [regex.sub("[- ]", "", wording) for wording in (edit.new, *edit.alternatives)]
        return edit.old in wordings and bool(_HYPHENATED.search(around))

    def _span(self, start: int, end: int) -> tuple[int, int]:
        if own := self._seen[start:end]:
            return own[0].start, own[-1].end
        at = self._seen[start - 1].end if start else self._seen[0].start
        return at, at

    def _mark(self, edit: Edit) -> _Change:
        """A change of nothing: on the finding's first word, as far as no markup or line's end interrupts that."""
        start = end = min(edit.start + len(edit.old) - len(edit.old.lstrip()), len(self._seen) - 1)
        while end < edit.end and self._is_free(end) and (end == start or self._touch(end)):
            end += 1
        left, right = self._span(start, end) if start < end else (self._seen[start].start,) * 2
        return left, right, self._source[left:right]

    def _whole_words(self, change: _Change, first: int, last: int) -> tuple[int, int]:
        start, end, _ = change
        while start > first and is_word_character(self._source[start - 1]):
            start -= 1
        while end < last and is_word_character(self._source[end]):
            end += 1
        return start, end

    def _placed(self, start: int, end: int, new: str) -> _Change | None:
        """The least change of the source that reads as this change of the prose, if there is a safe one."""
        text = self._text
        same = Prefix.similarity(text[start:end], new)
        start, new = start + same, new[same:]
        same = Postfix.similarity(text[start:end], new)
        end, new = end - same, new[: len(new) - same]
        if _MARKUP.search(text[start:end] + new):
            return None
        # What is only added or only removed can slide: either "the" of "the the" may go, with either space.
        tries = [(start, end, new)]
        for step in () if start < end and new else (-1, 1):
            at, moved = start, text[start:end] + new
            for _ in moved:
                passed = text[at - 1 : at] if step < 0 else text[at + end - start : at + end - start + 1]
                if passed != moved[min(step, 0)]:
                    break
                at, moved = at + step, moved[step:] + moved[:step]
                tries.append((at, at + end - start, moved if new else ""))
        return next((change for each in tries for change in self._safe_changes(*each)), None)

    def _safe_changes(self, start: int, end: int, new: str) -> Iterator[_Change]:
        seen, source = self._seen, self._source
        while 0 < start < len(seen) and seen[start - 1].end > seen[start].start:  # inside a ligature
            start, new = start - 1, seen[start - 1].shown + new
        while 0 < end < len(seen) and seen[end - 1].end > seen[end].start:
            end, new = end + 1, new + seen[end].shown
        if start < end:
            is_free = all(map(self._is_free, range(start, end))) and all(map(self._touch, range(start + 1, end)))
            spans = [self._span(start, end)] * is_free
        else:  # where markup lies between two characters, letters stay with the first and a comma goes after it
            spans = [(seen[start - 1].end,) * 2] if self._is_free(start - 1) else []
            if self._is_free(start) or self._text[start : start + 1] == " ":
                spans.insert(len(spans) * new[:1].isalpha(), (seen[start].start,) * 2)
        for left, right in spans:
            # Beside markup or at a line's start, letters matter: `*a*` is emphasis, and `* a*` is not.
            opens = not (self._is_free(start - 1) and seen[start - 1].end == left)
            closes = not (self._is_free(end) and seen[end].start == right)
            before, after = source[left - 1 : left], source[right : right + 1]
            keeps_first = not opens or (new or after)[:1].isalpha() == source[left : left + 1].isalpha()
            keeps_last = not (closes and after.strip()) or (new or before)[-1:].isalpha() == source[right - 1].isalpha()
            if keeps_first and keeps_last and (new or not (opens and closes)):
                yield left, right, new

    def _is_free(self, at: int) -> bool:
        """Whether a character may be changed. A line's end may not, nor what stands for a dash or a space."""
        if not 0 <= at < len(self._seen) or (character := self._seen[at]).fixed:
            return False
        is_typed = self._source[character.start : character.end] == self._text[at]
        return is_typed or character.shown.isalpha() or character.shown in "'’"

    def _touch(self, at: int) -> bool:
        """Whether nothing lies between a character and the one before it."""
        return self._seen[at - 1].end >= self._seen[at].start
