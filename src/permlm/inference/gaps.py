"""A text with gaps: its syntax, and which tokens fit the spaces that were typed around each gap."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from permlm.console import excerpt
from permlm.errors import DataError
from permlm.text.checks import check_text
from permlm.text.scripts import is_unspaced, is_word_character
from permlm.text.tokenizer import Tokenizer
from permlm.text.unknown import UnknownTokens

MAX_GAP = 64
_CHARS_A_TOKEN = 32  # far more than any text has on average
_GAP_LIKE = re.compile(r"<mask(?![\w-])[^<>\s]{0,24}>?|\[MASK(?![\w-])[^\[\]\s]{0,24}\]?|<mask [^<>]{0,12}>")
_GAP = re.compile(r"<mask>|\[MASK\]|<mask:([0-9]{1,9})(?:-([0-9]{1,9}))?>")
_FORMS = "<mask> or [MASK] for one token, <mask:3> for three, <mask:1-4> for one to four"

# What the first token of a gap must do: bring a space, bring none, stay clear of the word before, or anything.
Start = Literal["space", "no space", "new word", "any"]


@dataclass(frozen=True)
class Template:
    """One more fragment than gaps: the text before, between and after them, as it was typed."""

    fragments: list[str]
    lengths: list[range]

    @classmethod
    def parse(cls, text: str) -> "Template":
        check_text(text, "the text")
        fragments, lengths, start = [], [], 0
        for found in _GAP_LIKE.finditer(text):
            gap = _GAP.match(found[0])
            if gap is None:
                raise DataError(
                    f"{excerpt(found[0])} at character {found.start() + 1} is a malformed gap; write {_FORMS}"
                )
            shortest = int(gap[1] or 1)
            longest = int(gap[2] or shortest)
            DataError.require(
                1 <= shortest <= longest <= MAX_GAP,
                f"{gap[0]} is a malformed gap: lengths run from 1 to the limit of {MAX_GAP} tokens, the shorter first",
            )
            fragments.append(text[start : found.start()])
            lengths.append(range(shortest, longest + 1))
            start = found.start() + gap.end()
        DataError.require(lengths, f"{excerpt(text)} has no gap; write {_FORMS}")
        return cls([*fragments, text[start:]], lengths)

    def text(self, fills: Sequence[str]) -> str:
        return "".join(fragment + fill for fragment, fill in zip(self.fragments, [*fills, ""], strict=True))


class Gaps:
    """A template under one tokenizer. The context's ids are `contexts`, and a gap follows each but the last."""

    def __init__(self, template: Template, tokenizer: Tokenizer, reach: int) -> None:
        """No window sees further than `reach` tokens from a gap."""
        self.template, self.tokenizer = template, tokenizer
        self.contexts: list[list[int]] = []
        self.starts: list[Start] = []
        unknown = UnknownTokens(tokenizer)
        for index, fragment in enumerate(template.fragments):
            is_last = index == len(template.lengths)
            # A space before a gap is no token of its own: the gap's first token brings it.
            typed = fragment if is_last or tokenizer.spaces == "tokens" else fragment.rstrip()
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
        return text if self.starts[gap] == "any" else text.lstrip()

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
