"""What happens to text before SentencePiece sees it, and the way back to the user's own characters."""

import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import regex

Span = tuple[int, int]
# A function on text, and a pattern for the units on which it acts independently.
_Step = tuple[Callable[[str], str], str]


def _one_space(text: str) -> str:
    return " ".join(text.split())


def _quotes(text: str) -> str:
    return text.replace("``", '"').replace("''", '"')


def _without_accents(text: str) -> str:
    if text.isascii():
        return text
    return "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))


@dataclass(frozen=True)
class Rules:
    """The defaults are those of new tokenizers: NFC and single spaces, which lose nothing that a reader sees."""

    xlnet: bool = False  # the authors' rules for quotes, and for a digit before a comma
    keep_accents: bool = True
    lower: bool = False

    def _steps(self) -> list[_Step]:
        steps: list[_Step] = [(_quotes, r"``|''|.")] * self.xlnet
        steps.append((partial(unicodedata.normalize, "NFC") if self.keep_accents else _without_accents, r"\X"))
        return steps + [(str.lower, r".")] * self.lower

    def apply(self, text: str) -> str:
        text = _one_space(text)
        for step, _ in self._steps():
            text = step(text)
        return text

    def trace(self, text: str) -> tuple[str, list[Span]]:
        """`apply(text)`, and for each of its characters the span of `text` that it came from."""
        origins = [
            (index, index + 1)
            for index, character in enumerate(text.rstrip())
            if not character.isspace() or (index and not text[index - 1].isspace())
        ]
        text = _one_space(text)
        for step, unit in self._steps():
            if (changed := step(text)) != text:
                before, origins = origins, []
                for match in regex.finditer(unit, text, regex.DOTALL):
                    length, spans = len(step(match[0])), before[match.start() : match.end()]
                    origins += spans if length == len(spans) else [(spans[0][0], spans[-1][1])] * length
                text = changed
        return text, origins


XLNET_RULES = Rules(xlnet=True, keep_accents=False)
