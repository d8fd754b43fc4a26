"""HTML, as the standard library parses it. Attributes are markup."""

from collections.abc import Iterator
from html import unescape
from html.parser import HTMLParser
from itertools import pairwise

import regex

from permlm.documents.paragraph import BREAK, Piece, stand_in, typed
from permlm.errors import DataError

CODE = {"code", "kbd", "math", "samp", "tt", "var"}
_NOT_PROSE = {"pre", "rp", "rt", "script", "style", "svg", "textarea", "xmp"}
_INLINE = regex.compile(
    "a|abbr|b|bd[io]|big|cite|data|del|dfn|em|font|i|img|ins|mark|q|r[pt]|ruby|s|small|span|strong|su[bp]|svg|time|u|wbr"
).fullmatch
_EMPTY = regex.compile("area|base|br|col|embed|hr|img|input|link|meta|source|track|wbr").fullmatch  # have no end tag
_ENTITY_OR_TEXT = regex.compile(r"(?P<entity>&#?\w+;?)|&?[^&]*")
_TAG = regex.compile(r"<[^<>]*>")


class _Events(HTMLParser):
    """Where each tag and each stretch of text starts, and what it is."""

    def __init__(self, source: str, start: int, end: int) -> None:
        super().__init__()
        self.found: list[tuple[int, str, str]] = []
        self._lines = [start, *(line.end() for line in regex.finditer("\n", source, pos=start, endpos=end))]
        try:
            self.feed(source[start:end])
            self.close()
        except AssertionError as error:  # how the parser refuses a broken <![…
            line = source.count("\n", 0, start) + self.getpos()[0]
            raise DataError(f"line {line} is not valid HTML: {error}") from error
        self.found.append((end, "", ""))

    def _add(self, kind: str, tag: str = "") -> None:
        line, column = self.getpos()
        self.found.append((self._lines[line - 1] + column, kind, tag))

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        is_exempt = {("translate", "no"), ("spellcheck", "false")} & set(attrs) and tag not in ("html", "body")
        self._add("code" if tag in CODE | _NOT_PROSE or (is_exempt and not _EMPTY(tag)) else "start", tag)

    def handle_endtag(self, tag: str) -> None:
        self._add("end", tag)

    def handle_data(self, data: str) -> None:
        self._add("text")

    def handle_comment(self, data: str) -> None:
        self._add("other")

    handle_decl = handle_pi = unknown_decl = handle_comment  # type: ignore[assignment]


def pieces(source: str, first: int = 0, last: int | None = None) -> Iterator[Piece]:
    events = _Events(source, first, len(source) if last is None else last).found
    code, code_start, depth = "", 0, 0  # the element that is being skipped
    for (start, kind, tag), (end, _, _) in pairwise(events):
        if depth:
            depth += (tag == code) * (-1 if kind == "end" else 1)
            if not depth and (code in CODE or (_INLINE(code) and code not in _NOT_PROSE)):
                yield stand_in(code_start, end, unescape(_TAG.sub("", source[code_start:end])))
            elif not depth and not _INLINE(code):
                yield BREAK
        elif kind == "code":
            code, code_start, depth = tag, start, 1
        elif kind == "text":
            yield from text(source, start, end)
        elif tag == "br":
            yield Piece(start, end, "\n")
        elif tag and not _INLINE(tag):
            yield BREAK


def text(source: str, start: int, end: int) -> Iterator[Piece]:
    """With each entity as its character."""
    for part in _ENTITY_OR_TEXT.finditer(source, start, end):
        yield Piece(*part.span(), unescape(part[0])) if part["entity"] else typed(source, *part.span())
