"""CoNLL columns and CoNLL-U: one word a line, and an empty line after each sentence."""

import re
from collections.abc import Iterable, Iterator
from itertools import pairwise, takewhile
from statistics import mode

from permlm.data.cells import find_words, join_words, plain_name
from permlm.data.columns import TAG_COLUMNS
from permlm.data.records import Layout, ReadHints, Record, Records
from permlm.data.sentences import WORD_COLUMNS
from permlm.data.textfile import TextFile
from permlm.errors import DataError
from permlm.messages import Tally, arg, excerpt

_UNIVERSAL = ["id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc"]
_DECLARATION = re.compile(r"# ?global\.columns ?=(.+)")
_STATED_TEXT = re.compile(r"# ?text ?=(.*)")
_COMMENT = re.compile(r"# ?[\w.]+ ?= |# (newdoc|newpar)\b")  # a lone "#" can be a word
_CHUNK_TAG = re.compile(r"(?i:[BIMESLU][-_]\S+|\S+[-_][BIMES])")
_ANY_TAG = re.compile(rf"{_CHUNK_TAG.pattern}|o|[A-Z$_-]+|[^\w\s]+")


class Conll(Layout):
    title = "CoNLL"
    suffixes = (".conll", ".conllu", ".conllup")
    precedence = 1

    @staticmethod
    def recognises(file: TextFile, hints: ReadHints) -> bool:
        if _declared_columns(file):
            return True
        lines = [cells for _, _, cells in _lines(file, file.start()) if cells is not None]
        rows = list(filter(None, lines))
        width, n_breaks = mode([*map(len, rows)] or [0]), sum(bool(b) and not a for a, b in pairwise(lines))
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
    def read(file: TextFile, hints: ReadHints) -> Records:
        return Records(str(file), _sentences(file, hints), has_columns=False)


def _lines(file: TextFile, lines: Iterable[str]) -> Iterator[tuple[int, str, list[str] | None]]:
    """Each line with its number and its cells: an empty list between sentences, and None for a comment."""
    has_any_comment = file.suffix == ".conllu" or bool(_declared_columns(file))
    for number, line in enumerate(lines, 1):
        bare = line.strip(" \t")
        if not bare.strip() or bare.startswith("-DOCSTART-"):
            yield number, line, []
        elif _COMMENT.match(bare) or (has_any_comment and bare.startswith("#") and not re.match(r"#\S*\t", bare)):
            yield number, line, None
        else:
            yield number, line, [cell.strip(" ") for cell in bare.split("\t")] if "\t" in bare else re.split(" +", bare)


def _declared_columns(file: TextFile) -> list[str]:
    """CoNLL-U Plus names its columns in a comment at the top."""
    comments = takewhile(lambda line: line.startswith("#") or not line.strip(), file.start())
    return next((list(map(plain_name, found[1].split())) for found in map(_DECLARATION.match, comments) if found), [])


def _is_universal(cells: list[str]) -> bool:
    return len(cells) == len(_UNIVERSAL) and cells[0][:1].isdecimal()


def _is_header(cells: list[str]) -> bool:
    names = set(map(plain_name, cells))
    return bool(names.intersection([*WORD_COLUMNS, "text", "char"]) and names.intersection(TAG_COLUMNS))


def _sentences(file: TextFile, hints: ReadHints) -> Iterator[Record]:
    rows = [cells for _, _, cells in _lines(file, file.start()) if cells]
    declared, header = _declared_columns(file), hints.options.header
    width = len(declared) or mode([*map(len, rows)] or [0])
    names = rows[0] if rows and (_is_header(rows[0]) if header is None else header) else []
    universal = declared or (_UNIVERSAL if any(map(_is_universal, rows[:2])) else [])
    columns = universal or list(map(plain_name, names))
    word_column, tag_column = _columns(file, hints, columns, width) if rows else (0, 0)
    has_forms = universal[word_column : word_column + 1] == ["form"]  # the words as written, unlike their lemmas
    skipped = Tally(f"skipped ({arg('header', False)} reads it as a word)", "header")

    def sentence(lines: dict[int, list[str]], stated: str) -> Iterator[Record]:
        named = {number: dict(zip(universal, cells, strict=False)) for number, cells in lines.items()}
        # Other ids are those of a multiword token, such as 1-2, and of an empty node, such as 2.1.
        words = {number: cells for number, cells in lines.items() if named[number].get("id", "1").isdecimal()}
        if not words:
            return
        tokens, places = [cells[word_column] for cells in words.values()], list(map(file.at, words))
        text = _written(named.values(), stated) if has_forms else join_words(tokens)[0]
        tags = {"tags": [cells[tag_column] for cells in words.values()]} if width > 1 else {}
        yield Record(places[0], {"text": text, "tokens": tokens} | tags, places)

    lines, stated = dict[int, list[str]](), ""
    for number, line, cells in _lines(file, file.lines()):
        if cells and len(cells) == width - 1 and line[0] in " \t":  # the word is a space
            cells = [" ", *cells]
        if cells is None:
            stated = found[1] if (found := _STATED_TEXT.match(line)) else stated
        elif not cells:
            yield from sentence(lines, stated)
            lines, stated = {}, ""
        elif cells == names:
            skipped.add(f"line {number}, {excerpt(line)}")
        elif len(cells) != width:
            problem = "its tag is missing" if len(cells) == 1 else f"the other rows have {width}"
            problem = f"global.columns names {width}" if declared else problem
            raise DataError(f"{file.at(number)}: {excerpt(line.strip())} has {len(cells)} column(s); {problem}")
        else:
            lines[number] = cells
    yield from sentence(lines, stated)
    file.note(skipped)


def _written(rows: Iterable[dict[str, str]], stated: str) -> str:
    """A sentence of CoNLL-U as it was written. `stated` is its `# text =` line, used if the words match it."""
    forms, is_attached, last_covered = [], [], -1
    for row in rows:
        if span := re.fullmatch(r"\d+-(\d{1,9})", number := row.get("id", "0")):
            last_covered = int(span[1])
        if span or (re.fullmatch(r"\d{1,9}", number) and int(number) > last_covered):
            forms.append(row["form"])
            is_attached.append("SpaceAfter=No" in row.get("misc", "").split("|"))
    if find_words(stated, forms):
        return stated.strip()
    if not any(is_attached):
        return join_words(forms)[0]
    return "".join(form + " " * (not attached) for form, attached in zip(forms, is_attached, strict=True)).rstrip(" ")


def _columns(file: TextFile, hints: ReadHints, names: list[str], width: int) -> tuple[int, int]:
    def column(asked: str | None, likely: Iterable[str], default: int) -> int:
        if asked is None:
            return next((names.index(name) for name in likely if name in names), default)
        if plain_name(asked) in names:
            return names.index(plain_name(asked))
        known = asked.isdecimal() and 1 <= int(asked) <= width
        DataError.require(known, f"{file} has no column {asked!r}: give a number from 1 to {width}")
        return int(asked) - 1

    return column(next(iter(hints.texts), None), WORD_COLUMNS, 0), column(hints.label, TAG_COLUMNS, width - 1)
