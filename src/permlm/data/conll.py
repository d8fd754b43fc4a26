"""CoNLL columns and CoNLL-U: one token a line, and an empty line after each sentence."""

import re
from typing import NamedTuple

from permlm.console import excerpt
from permlm.data.decoding import TextFile
from permlm.errors import DataError

_UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_COMMENT = re.compile(r"# ?[\w.]+ ?= |# (newdoc|newpar)\b")  # a lone "#" can be a token


class Sentence(NamedTuple):
    line: int
    words: list[str]
    tags: list[str]


def read_conll(file: TextFile, word_column: str | None = None, tag_column: str | None = None) -> list[Sentence]:
    sentences: list[Sentence] = []
    columns, width, is_open = None, 0, False
    for number, line in enumerate(file.lines(), 1):
        line = line.strip(" \t")
        if not line.strip() or line.startswith("-DOCSTART-"):
            is_open = False
            continue
        cells = [cell.strip(" ") for cell in line.split("\t")] if "\t" in line else re.split(" +", line)
        if line.startswith("#") and (_COMMENT.match(line) or file.suffix == ".conllu"):
            continue
        if columns is None:
            width = len(cells)
            DataError.require(
                width > 1, f"{file.at(number)}: expected a token and its tag, but found only {excerpt(line)}"
            )
            universal = width == len(_UNIVERSAL) and cells[0][:1].isdecimal()
            defaults = (1, 3) if universal else (0, width - 1)
            columns = (
                _column(word_column, defaults[0], width, universal),
                _column(tag_column, defaults[1], width, universal),
            )
        if len(cells) != width:
            problem = "its tag is missing" if len(cells) == 1 else f"the rows above have {width}"
            raise DataError(f"{file.at(number)}: {excerpt(line)} has {len(cells)} column(s); {problem}")
        if universal and not cells[0].isdecimal():  # a multiword token or an empty node, not a word
            continue
        DataError.require(cells[columns[1]] not in ("", "_"), f"{file.at(number)}: the label is missing")
        if not is_open:
            sentences.append(Sentence(number, [], []))
            is_open = True
        sentences[-1].words.append(cells[columns[0]])
        sentences[-1].tags.append(cells[columns[1]])
    return sentences


def _column(name: str | None, default: int, width: int, universal: bool) -> int:
    if name is None:
        return default
    if universal and name.lower() in _UNIVERSAL:
        return _UNIVERSAL.index(name.lower())
    DataError.require(
        name.isdecimal() and 1 <= int(name) <= width, f"there is no column {name!r}: give a number from 1 to {width}"
    )
    return int(name) - 1
