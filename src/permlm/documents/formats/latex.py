"""LaTeX, as pylatexenc parses it. A command's arguments are prose only if the command is listed here."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import regex
from pylatexenc import latexwalker as tex
from pylatexenc.latex2text import LatexNodes2Text
from pylatexenc.macrospec import LatexContextDb

from permlm.documents.paragraph import BREAK, Piece, stand_in, typed
from permlm.errors import DataError

# Commands whose last argument is prose: within the sentence, or as a paragraph of its own.
_STYLE = regex.compile(r"emph|text(bf|it|sl|sf|rm|up|md|normal|color)|underline|uline|[mf]box|enquote|hyperref|alert")
_APART = regex.compile(r"(sub)*(section|paragraph)|chapter|part|(sub|frame)?title|caption|footnote(text)?|thanks")
_BREAKS = regex.compile(r"item|bibitem|par|maketitle|(new|clear)page|(small|med|big)skip|[hc]line|(top|mid|bottom)rule")
_SWITCH = regex.compile(  # take no argument, and print nothing
    r"noindent|centering|protect|relax|xspace|em|bf|it|sl|sc|rm|sf|\w+(series|shape|size)|tiny|small|(?i:large|huge)|[-/@!]"
)
_SILENT = regex.compile(r"label|index|[vh]space|color|includegraphics|input|include|bibliography\w*|set\w+|nocite")
_SYMBOLS = {"ldots": "…", "dots": "…", "newline": " "} | dict.fromkeys("\\ ,;:\r\n", " ") | {x: x for x in "%&$#_{}"}
_NOT_PROSE = regex.compile(
    r"equation|align|gather|multline|math|array|matrix|cases|picture|tikz|axis|algorithmic|biblio"
)

_BRACES = r"(?P<braces>\{(?:[^{}\\]++|\\.|(?&braces))*+\})"
# What does not follow TeX's usual rules would mislead the parser, so it is masked first.
_MASKED = regex.compile(
    rf"""(?sx)
      (?P<comment>%[^\n]*(?:\n[ \t]*+(?![\r\n]))?)
    | (?P<code>\\begin\{{(?P<name>\w*(?i:verbatim|listing|minted|code|comment|alltt|filecontents)\w*\*?)\}}
        .*?(?:\\end\{{(?P=name)\}}|\Z)
      | \\(?:verb\*?|lstinline(?:\[[^\]\n]*\])?|mintinline\{{\w+\}})(?![a-zA-Z])
        (?:{_BRACES}|(?P<mark>\S)[^\n]*?(?P=mark))
      | \\(?:url|path)\{{[^{{}}]*\}} | \{{\\(?:tt|ttfamily)\b[^{{}}]*\}})
    | (?P<silent>\\href\{{[^{{}}]*\}} | \\iffalse\b.*?(?:\\fi\b|\Z) | \\end\{{document\}}.*
      | \\(?:[gex]?def|(?:re)?new(?:command|environment|columntype)\*?)(?![a-zA-Z])[^{{\n]*
        (?:\s*(?:(?&braces)|\[[^\]\n]*\]))+)
    | (?P<letter>\\(?:['"`^~=.]|[cvuHrk](?![a-zA-Z])\ ?)(?:\{{\\?\w\}}|\\?\w)
      | \\(?:ss|ae|oe|aa|[oOlL])\b(?:\{{\}}|\ )?)
    | \\.
    """
)
_PREAMBLE = regex.compile(r"(?m)^[^%\n]*?\\begin\{document\}")
_TITLE = regex.compile(rf"(?m)^ *\\title(?:\[[^\]\n]*\])?{_BRACES}")
_SPECIAL = regex.compile(r"(?P<masked>\x01\x02*)|(?P<ends>&|\n[^\S\n]*\n)|---?|``|''|~|.[^\x01&\n`'~-]*", regex.DOTALL)
_TYPESET = {"--": "–", "---": "—", "``": "“", "''": "”", "~": " "}
_OPTION = regex.compile(r"\*| ?\[(?:[^\[\]]|\[[^\[\]]*\]){0,1000}\]|<[\d+,-]+>")
_BEFORE_GROUP = regex.compile(r"[ \t\r]*+\n?[ \t]*+(?=\{)")


def pieces(source: str) -> Iterator[Piece]:
    reader = _Reader(source)
    spans = [(0, len(source))]
    if preamble := _PREAMBLE.search(source):
        spans = [*(title.span() for title in _TITLE.finditer(source, 0, preamble.end())), (preamble.end(), len(source))]
    try:
        for start, end in spans:
            walker = tex.LatexWalker(reader.masked[:end], LatexContextDb(), tolerant_parsing=True)
            yield from reader.read(walker.get_latex_nodes(start)[0])
    except (RecursionError, tex.LatexWalkerError) as error:
        raise DataError("its LaTeX cannot be parsed; look for braces or environments that are not closed") from error
    yield from reader.apart


class _Reader:
    def __init__(self, source: str) -> None:
        self.source = source
        self.apart: list[Piece] = []  # headings and footnotes, which must not cut the sentence around them in two
        self._masks: dict[int, Piece] = {}
        self.masked = _MASKED.sub(self._mask, source)

    def _mask(self, found: regex.Match[str]) -> str:
        if found["code"]:
            self._masks[found.start()] = stand_in(*found.span())
        elif found["letter"]:
            self._masks[found.start()] = Piece(*found.span(), LatexNodes2Text().latex_to_text(found[0]), fixed=True)
        elif not (found["comment"] or found["silent"]):
            return found[0]
        return "\x01".ljust(len(found[0]), "\x02")

    def read(self, nodes: Iterable[Any], done: int = 0) -> Iterator[Piece]:
        """`done` is the end of the last arguments, which may lie inside a node of text."""
        left = deque(nodes)
        while left:
            node = left.popleft()
            start, end = node.pos, node.pos + node.len
            if isinstance(node, tex.LatexCharsNode):
                yield from self._text(max(start, done), end)
            elif isinstance(node, tex.LatexGroupNode):
                yield from self.read(node.nodelist)
            elif isinstance(node, tex.LatexEnvironmentNode) and not _NOT_PROSE.search(node.environmentname):
                inside = deque(node.nodelist)
                _, opened = self._arguments(self.masked.index("}", start) + 1, inside)
                yield from (BREAK, *self.read(inside, opened), BREAK)
            elif not isinstance(node, tex.LatexMacroNode):
                yield stand_in(start, end, self.source[start:end].strip("$"))
            elif not _SWITCH.fullmatch(name := node.macroname):
                groups, done = list[Any](), start + 1 + len(name)
                if name.isalpha() or name == "\\":
                    groups, done = self._arguments(done, left, takes_groups=name not in ("item", "par", "\\"))
                yield from self._command(name, start, done, groups[-1].nodelist if groups else [])
                yield from self._text(done, end)  # the space after its name

    def _command(self, name: str, start: int, end: int, argument: list[Any]) -> Iterator[Piece]:
        if name in _SYMBOLS:
            yield Piece(start, end, _SYMBOLS[name])
        elif _BREAKS.fullmatch(name):
            yield BREAK
        elif _STYLE.fullmatch(name):
            yield from self.read(argument)
        elif _APART.fullmatch(name):
            self.apart.extend([BREAK, *self.read(argument)])
        elif not _SILENT.fullmatch(name):
            shown = "[1]" if "cite" in name and name != "citet" else "1" if name in ("ref", "pageref", "eqref") else "X"
            yield Piece(start, end, shown, fixed=True)

    def _arguments(self, end: int, left: deque[Any], takes_groups: bool = True) -> tuple[list[Any], int]:
        """Take the arguments that start at `end` out of `left`. Gives those in braces, and the end of the last."""
        groups: list[Any] = []
        while True:
            while option := _OPTION.match(self.masked, end):
                end = option.end()
            after = _BEFORE_GROUP.match(self.masked, end) if takes_groups else None
            while left and left[0].pos + left[0].len <= (after.end() if after else end):
                left.popleft()
            if not (after and left and isinstance(left[0], tex.LatexGroupNode)):
                return groups, end
            groups.append(left.popleft())
            end = groups[-1].pos + groups[-1].len

    def _text(self, start: int, end: int) -> Iterator[Piece]:
        for part in _SPECIAL.finditer(self.masked, start, max(start, end)):
            if part["masked"]:
                yield self._masks.get(part.start(), Piece(*part.span(), ""))
            elif part["ends"]:
                yield BREAK
            else:
                yield (
                    Piece(*part.span(), _TYPESET[part[0]]) if part[0] in _TYPESET else typed(self.source, *part.span())
                )
