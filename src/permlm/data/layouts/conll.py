"""CoNLL columns and CoNLL-U: one word a line, and an empty line after each sentence."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise
from typing import Any

from permlm.console import Tally, excerpt
from permlm.data.cells import join_words, plain_name
from permlm.data.columns import TAG_COLUMNS
from permlm.data.records import Layout, Record, Records, Request
from permlm.data.sentences import WORD_COLUMNS
from permlm.data.textfile import TextFile
from permlm.errors import DataError

_UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_COMMENT = re.compile(r"# ?[\w.]+ ?= |# (newdoc|newpar)\b")  # a lone "#" can be a word
_CHUNK_TAG = re.compile(r"(?i:[BIMESLU][-_]\S+|\S+[-_][BIMES])")
_ANY_TAG = re.compile(rf"{_CHUNK_TAG.pattern}|o|[A-Z$_-]+|[^\w\s]+")


class Conll(Layout):
    title = "CoNLL"
    suffixes = (".conll", ".conllu")
    precedence = 1

    @staticmethod
    def recognises(file: TextFile, request: Request) -> bool:
        lines = list(_lines(file, file.start()))
        rows = [cells for _, _, cells in lines if cells]
        width, n_breaks = _usual_width(rows), sum(bool(b[2]) and not a[2] for a, b in pairwise(lines))
        whole = [cells for cells in rows if len(cells) == width > 1 and " " not in cells[0]]
        if len(whole) < max(2, 0.9 * len(rows)):
            return False
        if _is_universal(whole[0]) and not _is_header(whole[0]) and "_" in whole[0]:
            return True
        tags = [cells[-1] for cells in whole]
        has_chunks = any(map(_CHUNK_TAG.fullmatch, tags)) and "O" in map(str.upper, tags)
        has_sentences = 0 < 2 * n_breaks < len(rows) and (has_chunks or (100 * n_breaks > len(rows) and n_breaks > 1))
        are_tags = sum(bool(_ANY_TAG.fullmatch(tag)) for tag in tags[1:]) >= 0.9 * len(tags[1:])
        return are_tags and any(map(str.isalpha, "".join(tags))) and (has_sentences or (has_chunks and width == 2))

    @staticmethod
    def read(file: TextFile, request: Request) -> Records:
        return Records(str(file), _sentences(file, request), has_columns=False)


def _lines(file: TextFile, lines: Iterable[str]) -> Iterator[tuple[int, str, list[str]]]:
    """Each line but for comments, with its number and its cells; none between sentences."""
    for number, line in enumerate(lines, 1):
        bare = line.strip(" \t")
        if not bare.strip() or bare.startswith("-DOCSTART-"):
            yield number, line, []
        elif not (bare.startswith("#") and (_COMMENT.match(bare) or file.suffix == ".conllu")):
            yield number, line, [cell.strip(" ") for cell in bare.split("\t")] if "\t" in bare else re.split(" +", bare)


def _usual_width(rows: list[list[str]]) -> int:
    return max(widths := Counter(map(len, rows)), key=widths.__getitem__, default=0)


def _is_universal(cells: list[str]) -> bool:
    return len(cells) == len(_UNIVERSAL) and cells[0][:1].isdecimal()


def _is_header(cells: list[str]) -> bool:
    names = set(map(plain_name, cells))
    return bool(names.intersection([*WORD_COLUMNS, "text", "char"]) and names.intersection(TAG_COLUMNS))


def _sentences(file: TextFile, request: Request) -> Iterator[Record]:
    rows = [cells for _, _, cells in _lines(file, file.start()) if cells]
    width, header = _usual_width(rows), request.options.header
    names = rows[0] if rows and (_is_header(rows[0]) if header is None else header) else []
    universal = any(map(_is_universal, rows[:2]))
    columns = _UNIVERSAL if universal else list(map(plain_name, names))
    word_column, tag_column = _columns(file, request, columns, width) if rows else (0, 0)
    words: list[list[str]] = []
    places, skipped = list[str](), Tally("skipped (--no-header reads it as a word)", "header")

    def sentence() -> Record:
        tokens = [cells[word_column] for cells in words]
        fields: dict[str, Any] = {"text": join_words(tokens)[0], "tokens": tokens}
        tags = {"tags": [cells[tag_column] for cells in words]} if width > 1 else {}
        return Record(places[0], fields | tags, places)

    for number, line, cells in _lines(file, file.lines()):
        if len(cells) == width - 1 > 0 and line[0] in " \t":  # the word is a space
            cells = [" ", *cells]
        if cells and cells == names:
            skipped.add(f"line {number}, {excerpt(line)}")
        elif cells and len(cells) != width:
            problem = "its tag is missing" if len(cells) == 1 else f"the other rows have {width}"
            raise DataError(f"{file.at(number)}: {excerpt(line.strip())} has {len(cells)} column(s); {problem}")
        elif cells and (cells[0].isdecimal() or not universal):  # else a multiword token or an empty node
            words.append(cells)
            places.append(file.at(number))
        elif words and not cells:
            yield sentence()
            words, places = [], []
    if words:
        yield sentence()
    file.notify(skipped)


def _columns(file: TextFile, request: Request, names: list[str], width: int) -> tuple[int, int]:
    def column(asked: str | None, likely: Iterable[str], default: int) -> int:
        if asked is None:
            return next((names.index(name) for name in likely if name in names), default)
        if plain_name(asked) in names:
            return names.index(plain_name(asked))
        known = asked.isdecimal() and 1 <= int(asked) <= width
        DataError.require(known, f"{file} has no column {asked!r}: give a number from 1 to {width}")
        return int(asked) - 1

    return column(next(iter(request.texts), None), WORD_COLUMNS, 0), column(request.label, TAG_COLUMNS, width - 1)
