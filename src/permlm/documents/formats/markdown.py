"""Markdown, as pulldown-cmark parses it: CommonMark, with GitHub's tables, footnotes and formulas, and front matter."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyromark
import regex

from permlm.documents.formats import html
from permlm.documents.paragraph import BREAK, Piece, stand_in

_EXTENSIONS = "TABLES FOOTNOTES STRIKETHROUGH TASKLISTS HEADING_ATTRIBUTES MATH GFM WIKILINKS"
_FRONT_MATTER = regex.compile(r"(?s)(---|\+\+\+)[ \r]*\n(?=\S).*?\n(\1|\.\.\.)[ \r]*(\n|\Z)")
_DIRECTIVE = regex.compile(r"(?m)^ *(:::|!!! |\?\?\?\+? |import .* from ['\"]|export (const|default) ).*")
_INLINE = {"Emphasis", "Strong", "Strikethrough", "Link"}
_OWN_TEXT = ("Inline", "Reference")  # the text of any other link is also its address or its key
_TAG = regex.compile(r"<(/?)(\w*)")


def pieces(source: str) -> Iterator[Piece]:
    done, code_tags = 0, 0
    for kind, name, detail, start, end in _events(source):
        if start < done:
            continue
        if kind == "Start" and name in ("CodeBlock", "HtmlBlock"):
            done = end
            yield from (BREAK, *(html.pieces(source, start, end) if name == "HtmlBlock" else ()), BREAK)
        elif kind == "Start" and (name == "Image" or (name == "Link" and detail["link_type"] not in _OWN_TEXT)):
            done = end
            yield stand_in(start, end, source[start:end].strip("[]<>") if name == "Link" else "")
        elif kind in ("Start", "End") and name not in _INLINE:
            code_tags = 0
            yield BREAK
        elif kind == "Text":
            is_escaped = source[start - 1 : start] == "\\"
            yield Piece(start, start + is_escaped, name[:is_escaped], fixed=True)
            yield Piece(start + is_escaped, end, name[is_escaped:], fixed=code_tags > 0)
        elif kind in ("Code", "InlineMath", "DisplayMath"):
            yield stand_in(start, end, name)
        elif kind in ("SoftBreak", "HardBreak"):
            yield Piece(start, end, "\n")
        elif kind == "InlineHtml" and (tag := _TAG.match(name.lower())):
            code_tags = max(0, code_tags + (tag[2] in html.CODE) * (-1 if tag[1] else 1))
            yield Piece(start, end, " " * (tag[2] == "br"))


def _events(source: str) -> Iterator[tuple[str, str, Any, int, int]]:
    """The parser's events, with offsets in characters where it counts bytes."""
    first = front.end() if (front := _FRONT_MATTER.match(source)) else 0
    text = _DIRECTIVE.sub(lambda line: " " * len(line[0]), source[first:])  # of MkDocs, Pandoc and MDX
    offsets = np.flatnonzero(np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80)
    options = pyromark.Options(sum(pyromark.Options[f"ENABLE_{name}"] for name in _EXTENSIONS.split()))
    for event, span in pyromark.events_with_range(text, options=options):
        kind, content = _named(event)
        start, end = (first + offsets.searchsorted([span["start"], span["end"]])).tolist()
        yield kind, *_named(content), start, end


def _named(value: Any) -> tuple[Any, Any]:
    """An event, or a tag in one, is a name alone or a dict of one name."""
    return next(iter(value.items())) if isinstance(value, dict) else (value, None)
