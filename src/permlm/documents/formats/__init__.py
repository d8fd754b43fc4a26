"""One file for each format. Its `pieces` gives the prose of a text in reading order, and skips the markup."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import regex

from permlm.documents.formats import html, latex, markdown, plain, subtitles
from permlm.documents.paragraph import Piece


class Format(NamedTuple):
    pieces: Callable[[str], Iterator[Piece]]
    suffixes: tuple[str, ...] = ()
    sign: str = "(?!)"  # a pattern that shows the format, in a file whose name does not


FORMATS = {
    "subtitles": Format(subtitles.pieces, (".srt", ".vtt"), r"\A\s*(WEBVTT\b|\d+\s*\n[\d:,.]+ *--> *\d)"),
    "html": Format(html.pieces, (".html", ".htm", ".xhtml"), r"(?i)\A\s*<(!doctype html|(html|body|div|p|h1)\b)"),
    "markdown": Format(
        markdown.pieces,
        (".md", ".markdown", ".mdx", ".qmd", ".rmd"),
        r"(?m)^(```|#{1,6} .*\n\n|\| *:?-{3,}:? *\|)|\A---\n\w+:",
    ),
    "latex": Format(latex.pieces, (".tex", ".ltx"), r"(?m)^ *\\(documentclass\b|(begin|chapter|(sub)*section)\*?\{)"),
    "text": Format(plain.pieces),
    "lines": Format(plain.lines),
}


def format_named(suffix: str) -> str | None:
    return next((name for name, format in FORMATS.items() if suffix in format.suffixes), None)


def format_shown(start: str) -> str | None:
    return next((name for name, format in FORMATS.items() if regex.search(format.sign, start)), None)
