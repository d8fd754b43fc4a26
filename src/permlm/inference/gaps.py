"""A text with gaps: its syntax, and which tokens fit the spaces that were typed around each gap."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np
import regex

from permlm.errors import DataError
from permlm.messages import excerpt
from permlm.text.checks import check_text
from permlm.text.scripts import SENTENCE_END, WORD_CHARACTER, is_unspaced, is_word_character
from permlm.text.tokenizer import Tokenizer
from permlm.text.typed import TypedForms
from permlm.text.unknown import UnknownTokens

MAX_GAP = 64
_CHARS_A_TOKEN = 32  # far more than any text has on average
_GAP_LIKE = re.compile(r"<mask(?![\w-])[^<>\s]{0,24}>?|\[MASK(?![\w-])[^\[\]\s]{0,24}\]?|<mask [^<>]{0,12}>")
_GAP = re.compile(r"<mask>|\[MASK\]|<mask:(?:([0-9]{1,9})(?:-([0-9]{1,9}))?|(\?|sentence))>")
_FORMS = (
    "<mask> or [MASK] for one token, <mask:3> for three, <mask:1-4> for one to four, <mask:?> for a few words, "
    "<mask:sentence> for a sentence"
)
_UNKNOWN_LENGTHS = range(1, 6)  # of <mask:?>
_USUAL_SENTENCE, _LONGEST_SENTENCE = 12, 32  # tokens

# What the first token of a gap must do: bring a space, bring none, stay clear of the word before, or anything.
Start = Literal["space", "no space", "new word", "any"]


@dataclass(frozen=True)
class Gap:
    kind: Literal["tokens", "unknown", "sentence", "damaged"]
    lengths: Sequence[int] = ()  # in tokens, where they do not depend on the tokenizer
    characters: Sequence[str | None] = ()  # of a damaged word, with None for each that is lost

    def lost(self, fill: str) -> list[str]:
        """What the fill supplies: all of it, or for a damaged word each run of lost characters."""
        if self.kind != "damaged":
            return [fill]
        runs = groupby(zip(self.characters, fill, strict=True), lambda pair: pair[0] is None)
        return ["".join(character for _, character in run) for is_lost, run in runs if is_lost]


@dataclass(frozen=True)
class Template:
    """One more fragment than gaps: the text before, between and after them, as it was typed."""

    fragments: list[str]
    gaps: list[Gap]

    @classmethod
    def parse(cls, text: str, mark: str | None = None) -> "Template":
        """Each `mark` stands for one lost character."""
        check_text(text, "the text")
        found = [(match.start(), *_written_gap(match)) for match in _GAP_LIKE.finditer(text)]
        if mark:
            # The gap is the whole damaged word, because its tokens need not end where the damage does.
            for match in regex.finditer(rf"(?:{WORD_CHARACTER}|{regex.escape(mark)})+", text):
                if mark in match[0]:
                    DataError.require(
                        len(match[0]) <= MAX_GAP, f"{excerpt(match[0])} is past the limit of {MAX_GAP} characters"
                    )
                    found.append(
                        (*match.span(), Gap("damaged", characters=[None if x == mark else x for x in match[0]]))
                    )
        DataError.require(
            found, f"{excerpt(text)} has no gap; write {mark + ' for a character, ' if mark else ''}{_FORMS}"
        )
        found.sort(key=lambda entry: entry[0])
        edges = [0, *(edge for start, end, _ in found for edge in (start, end)), len(text)]
        return cls([text[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True)], [x[2] for x in found])

    def text(self, fills: Sequence[str]) -> str:
        return "".join(fragment + fill for fragment, fill in zip(self.fragments, [*fills, ""], strict=True))


def _written_gap(found: re.Match[str]) -> tuple[int, Gap]:
    """Where it ends, and the gap."""
    gap = _GAP.match(found[0])
    if gap is None:
        raise DataError(f"{excerpt(found[0])} at character {found.start() + 1} is a malformed gap; write {_FORMS}")
    if gap[3]:
        return found.start() + gap.end(), Gap("unknown", _UNKNOWN_LENGTHS) if gap[3] == "?" else Gap("sentence")
    shortest = int(gap[1] or 1)
    longest = int(gap[2] or shortest)
    DataError.require(
        1 <= shortest <= longest <= MAX_GAP,
        f"{gap[0]} is a malformed gap: lengths run from 1 to the limit of {MAX_GAP} tokens, the shorter first",
    )
    return found.start() + gap.end(), Gap("tokens", range(shortest, longest + 1))


class Gaps:
    """A template under one tokenizer. The context's ids are `contexts`, and a gap follows each but the last."""

    def __init__(self, template: Template, tokenizer: Tokenizer, reach: int, required: Sequence[str] = ()) -> None:
        """No window sees further than `reach` tokens from a gap. A `required` text is written as it was typed."""
        self.template, self.tokenizer = template, tokenizer
        self._as_typed = TypedForms(tokenizer, " ".join([*template.fragments, *required]))
        self.contexts: list[list[int]] = []
        self.starts: list[Start] = []
        unknown = UnknownTokens(tokenizer)
        for index, fragment in enumerate(template.fragments):
            is_last = index == len(template.gaps)
            # A space before a gap is no token of its own: the gap's first token brings it. Nor is one at the end.
            typed = fragment if tokenizer.spaces == "tokens" and not is_last else fragment.rstrip()
            typed = _ends_of(typed, reach * _CHARS_A_TOKEN)
            ids = tokenizer.tokenize(typed, continues=index > 0).ids
            unknown.add_encoded(typed, ids)
            if not is_last:
                start = self._start(index)
                # Chinese pieces seldom include the space with which SentencePiece starts a text.
                if start == "space" and self._before_unspaced(index) and " " in tokenizer.surfaces:
                    ids, start = [*ids, tokenizer.surfaces.index(" ")], "no space"
                self.starts.append(start)
            self.contexts.append(ids)
        unknown.report()

    def sentence_length(self) -> int:
        """In tokens: the middle length of the sentences around the gaps."""
        ends = self.tokenizer.where(SENTENCE_END)
        lengths = [n for ids in self.contexts for n in np.diff(np.flatnonzero([True, *ends[ids]])).tolist() if n > 2]
        return min(round(np.median(lengths)), _LONGEST_SENTENCE) if lengths else _USUAL_SENTENCE

    def _start(self, gap: int) -> Start:
        tokenizer, before = self.tokenizer, self.template.fragments[gap]
        if tokenizer.spaces == "tokens" or (gap > 0 and not before):
            return "any"
        if tokenizer.spaces == "dropped":
            return "no space" if is_word_character(before[-1:]) else "new word"
        leading_space = tokenizer.continuation(tokenizer.encode("a")).startswith(" ")
        return "space" if before[-1:].isspace() or (not before and leading_space) else "no space"

    def _before_unspaced(self, gap: int) -> bool:
        return is_unspaced("".join(self.template.fragments[gap + 1 :]).lstrip()[:1])

    def allowed(self, gap: int, step: int, length: int) -> np.ndarray:
        """For each token, whether it may stand at this step of a gap of this length."""
        spacing = self.tokenizer.spacing
        allowed = np.ones(self.tokenizer.vocab_size, dtype=bool)
        start = self.starts[gap] if step == 0 else "any"
        if start == "new word":
            allowed &= ~spacing.suffix
        elif start != "any":
            allowed &= spacing.spaced == (start == "space")
        if step == length - 1 and self.tokenizer.spaces != "tokens":
            allowed &= ~spacing.blank
        return allowed & ~spacing.broken if length == 1 else allowed

    def spelled(self, gap: int, ids: Sequence[int]) -> str:
        text = self.tokenizer.continuation(ids)
        if self.starts[gap] != "any":
            text = text.lstrip()
        text = self._as_typed(text, self.template.fragments[gap][-1:])
        typed = self.template.gaps[gap].characters  # which keep their case, whatever the tokenizer does
        return "".join(old or new for old, new in zip(typed, text, strict=True)) if len(typed) == len(text) else text

    def trimmed(self, gap: int, fill: str) -> str:
        """A candidate without the spaces that the text has around the gap already."""
        before, after = self.template.fragments[gap : gap + 2]
        fill = check_text(fill, "a candidate")
        fill = fill.lstrip(" ") if before.endswith(" ") or self.starts[gap] == "space" else fill
        return fill.rstrip(" ") if after.startswith(" ") else fill

    def encoded(self, gap: int, fill: str) -> list[int]:
        """The ids of a given filling, as they would be in this gap."""
        spaced = self.starts[gap] in ("space", "new word")
        ids = self.tokenizer.tokenize(" " * spaced + fill, continues=True).ids
        DataError.require(ids and fill.strip(), "a candidate is empty")
        DataError.require(
            self.tokenizer.special.unknown not in ids, f"the model's tokenizer cannot spell {excerpt(fill)}"
        )
        return ids


def _ends_of(text: str, length: int) -> str:
    """Tokenising the middle of a very long text would take gigabytes, and no gap could see it."""
    return text if len(text) <= 2 * length else f"{text[:length]} {text[-length:]}"
