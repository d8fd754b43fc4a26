"""Colour for a terminal: words shaded by their surprisal, and edits as a diff."""

import os
import sys
from collections.abc import Iterable
from typing import Any

from permlm.cli.common import one_line
from permlm.merging import with_parts

_SHADES = (231, 224, 217, 210, 203, 196)  # of the terminal's 256 colours, from white to red
_BITS_A_SHADE = 4
_RESET = "\x1b[0m"


def has_colour() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")


def shaded(text: str, words: Iterable[Any]) -> str:
    def shade(word: Any) -> str:
        colour = _SHADES[min(max(0, int(word.surprisal // _BITS_A_SHADE)), len(_SHADES) - 1)]
        return f"\x1b[38;5;16;48;5;{colour}m{one_line(word.word)}{_RESET}"

    return with_parts(text, ((word.start, word.end, shade(word)) for word in words), one_line)


def diff(text: str, edits: Iterable[Any]) -> str:
    """Marked as `git diff --word-diff` does, so that it can be read without colour too."""

    def marked(form: str, part: str, colour: int) -> str:
        shown = form.replace("…", one_line(part)) if part else ""
        return f"\x1b[{colour}m{shown}{_RESET}" if has_colour() else shown

    parts = ((x.start, x.end, marked("[-…-]", x.old, 31) + marked("{+…+}", x.new, 32)) for x in edits)
    return with_parts(text, parts, one_line)
