"""A text with gaps under one tokenizer: its context's tokens, and which tokens fit the spaces around each gap."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import numpy as np
import regex

from permlm.errors import DataError
from permlm.inference.filling.template import Template
from permlm.messages import excerpt
from permlm.text.checks import check_text
from permlm.text.scripts import SENTENCE_END, is_unspaced, is_word_character
from permlm.text.tokenizer import Tokenizer
from permlm.text.typed import TypedForms
from permlm.text.unknown import UnknownTokens

OPEN = -1  # stands for a token that has not been chosen yet
_CHARS_A_TOKEN = 32  # far more than any text has on average
_USUAL_SENTENCE, _LONGEST_SENTENCE = 12, 32  # tokens

# What the first token of a gap must do: bring a space, bring none, stay clear of the word before, or anything.
Start = Literal["space", "no space", "new word", "any"]


def parse(tokenizer: Tokenizer, text: str, mark: str | None) -> Template:
    return Template.parse(text, mark, partial(_joins, tokenizer))


def _joins(tokenizer: Tokenizer, letter: str) -> bool:
    """Whether it can share a token with other letters. One that takes several tokens itself stays in the context."""
    if tokenizer.spaces == "tokens" or not is_word_character(letter):
        return False
    ids = tokenizer.tokenize(letter, continues=True).ids
    is_known = ids != [tokenizer.special.unknown] or tokenizer.where(f"(?i){regex.escape(letter)}").any()
    return len(ids) == 1 and bool(is_known)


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

    def letter(self, typed: str) -> str:
        """The pattern of a typed letter in tokens, which may have lost its case and its accent."""
        ids = self.tokenizer.encode(typed)
        forms = {typed, self.tokenizer.decode(ids).strip() or typed}
        forms |= {typed.lower()} if ids == self.tokenizer.encode(typed.lower()) else set()
        return f"(?:{'|'.join(map(regex.escape, sorted(forms)))})"

    def spelled(self, gap: int, ids: Sequence[int]) -> str:
        """Typed letters come back as they were typed. Tokens that do not fit them spell the replacement character."""
        text, own = self.tokenizer.continuation(ids), self.template.gaps[gap]
        if self.starts[gap] != "any":
            text = text.lstrip()
        text = self._as_typed(text, self.template.fragments[gap][-1:])
        fills = own.fills(text, lambda typed: f"(?i:{self.letter(typed)})")
        return "\ufffd" if fills is None else own.text(fills)

    def spare_space(self, gap: int) -> bool:
        """Whether the context before the gap ends with a space that an empty gap would not have."""
        last, after = self.contexts[gap][-1:], self.template.fragments[gap + 1]
        is_space = [self.tokenizer.surfaces[token] for token in last] == [" "]
        return is_space and "optional" in self.template.gaps[gap].kinds and not is_word_character(after[:1])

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
        if not fill.strip() and "optional" in self.template.gaps[gap].kinds:
            return []
        DataError.require(ids and fill.strip(), "a candidate is empty, which needs a gap such as <mask:0-2>")
        DataError.require(
            self.tokenizer.special.unknown not in ids, f"the model's tokenizer cannot spell {excerpt(fill)}"
        )
        return ids


def _ends_of(text: str, length: int) -> str:
    """Tokenising the middle of a very long text would take gigabytes, and no gap could see it."""
    return text if len(text) <= 2 * length else f"{text[:length]} {text[-length:]}"
