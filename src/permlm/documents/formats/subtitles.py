"""SRT and WebVTT. In both, a cue's text is the lines between its times and the next empty line."""

from collections.abc import Iterator

import regex

from permlm.documents.formats import html
from permlm.documents.paragraph import BREAK, Piece
from permlm.text.scripts import ends_sentence

# Some files lack the empty line, so the next cue's number or times end the text too.
_CUE = regex.compile(r"(?m)^ *[\d:,.]+ *-->.*\n(?:(?P<line>(?!(?:\d+\s*\n)?.*-->)[^\S\n]*+\S.*)\n?)*")
_TAG = r"<rt>[^<]*|<[^<>]*>|\{\\[^{}]*\}"
_SPEAKER = regex.compile(rf"(?=<v[ .])|(?:{_TAG}|\s)*+(?:[-–—]|>>|&gt;&gt;) *")
_TAG_OR_TEXT = regex.compile(rf"(?P<tag>{_TAG})|.[^<{{]*")


def pieces(source: str) -> Iterator[Piece]:
    before = ""
    for cue in _CUE.finditer(source):
        for number, (start, end) in enumerate(cue.spans("line")):
            speaker = _SPEAKER.match(source, start, end)
            parts = _TAG_OR_TEXT.finditer(source, speaker.end() if speaker else start, end)
            own = [piece for part in parts if not part["tag"] for piece in html.text(source, *part.span())]
            shown = "".join(piece.shown for piece in own).strip()
            goes_on = not ends_sentence(before) and (shown[:1].islower() or before.endswith((",", "，")))
            if speaker or not (number or goes_on):
                yield BREAK
            yield from (*own, Piece(end, end + 1, "\n"))
            before = shown
