"""CSV and TSV: finding the separator, and whether quotes are syntax or just text."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, dropwhile, islice

from permlm.data.cells import are_classes, are_numbers, is_number, plain_name
from permlm.data.grid import GridRow, usual_width
from permlm.data.textfile import MAX_LINE_CHARS, TextFile
from permlm.errors import DataError
from permlm.messages import arg

_SEPARATORS = "\t;,|"  # in a tie the earlier wins: texts and decimals have commas far more often than the others
_NO_SEPARATOR = "\x1f"  # for a file with one column: no text has this character
_SAMPLE_LINES = 300
_HINT = re.compile(r'"?sep=([^"])"?\s*')  # a first line in which Excel names the separator


class _BadQuoteError(Exception):
    def __init__(self, line: int, cause: csv.Error) -> None:
        super().__init__(
            f'line {line}: a quoted field is not closed properly ({cause}); write a quote inside one as ""'
        )


def read_delimited(file: TextFile, quotes: bool | None, header_names: set[str]) -> tuple[Iterator[GridRow], str]:
    """The rows, and their separator."""
    start = file.start()
    hint = _HINT.fullmatch("".join(start[:1]))
    separator = hint[1] if hint else _separator(file, header_names)

    def body(lines: Iterable[str]) -> Iterable[str]:
        return chain([""], islice(lines, 1, None)) if hint else lines

    def rows() -> Iterator[GridRow]:
        try:
            quoted = _has_quoted_cells(file, list(body(start)), separator) if quotes is None else quotes
            yield from parse(body(file.lines()), separator, quoted, strict=True)
        except _BadQuoteError as error:
            raise DataError(f"{file}, {error}, or give {arg('quotes', False)}") from error

    return rows(), separator


def parse(lines: Iterable[str], separator: str, quotes: bool, strict: bool = False) -> Iterator[GridRow]:
    if not quotes:
        yield from (GridRow(number, line.split(separator)) for number, line in enumerate(lines, 1))
        return

    def ended() -> Iterator[str]:
        """Spaces after a row's last quote would be an error. Inside a quoted cell they are part of its text."""
        for number, line in enumerate(lines, 1):
            is_stray = line.endswith(" ") and not _ends_in_quotes('"' * (number > start) + line, separator)
            yield (line.rstrip(" ") if is_stray else line) + "\n"

    reader = csv.reader(ended(), delimiter=separator, strict=strict, skipinitialspace=True)
    while True:
        start, callers_limit = reader.line_num + 1, csv.field_size_limit(MAX_LINE_CHARS + 1)
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise _BadQuoteError(start, error) from error
        finally:
            csv.field_size_limit(callers_limit)
        if cells is None:
            return
        yield GridRow(start, cells)


def _ends_in_quotes(line: str, separator: str) -> bool:
    return next(csv.reader([line + "\n"], delimiter=separator, skipinitialspace=True))[-1].endswith("\n")


def find_separator(lines: list[str]) -> str | None:
    """The separator that cuts most of the first lines into the same number of cells, if any does."""

    def regularity(separator: str) -> float:
        readings = [_filled(parse(lines[:_SAMPLE_LINES], separator, quotes)) for quotes in (True, False)]
        return max(
            (1 - _n_ragged(rows, width) / len(rows) for rows in readings if (width := usual_width(rows)) > 1), default=0
        )

    best = max(_SEPARATORS, key=regularity)
    return best if regularity(best) >= 0.5 else None


def _separator(file: TextFile, header_names: set[str]) -> str:
    """A lone name above texts with commas in them is the header of a single column."""
    found, lines = find_separator(file.start()), [line for line in file.start() if line.strip()]
    if found and plain_name(lines[0]) in header_names and found not in lines[0]:
        below = parse(lines[1:2], found, quotes=True)
        return found if any(header_names & set(map(plain_name, row.cells)) for row in below) else _NO_SEPARATOR
    return found or _NO_SEPARATOR


def _has_quoted_cells(file: TextFile, start: list[str], separator: str) -> bool:
    """Whether quotes are CSV syntax. Many files are written with no quoting, and their quotes are part of the text."""
    if not any('"' in line for line in file.preview()):
        return True
    literal, quoted = (_Reading.of(file, start, separator, quotes) for quotes in (False, True))
    if quoted.error:
        # If most rows have a cell in quotes, the file does use quoting, and a quote inside a cell was not doubled.
        n_wrapped = sum(any(_is_wrapped(cell) for cell in row.cells) for row in parse(start, separator, quotes=False))
        if 2 * n_wrapped > sum(map(bool, start)) or (literal.n_ragged and separator != "\t"):
            raise quoted.error
        return False
    joins_rows = quoted.n_rows < literal.n_rows and not literal.n_ragged and literal.width > 1
    if separator == "\t":
        return not joins_rows and quoted.n_ragged <= literal.n_ragged
    if quoted.swallowed_at:
        problem = f"the quote that opens on line {quoted.swallowed_at} would join what look like several rows"
        DataError.require(joins_rows, f"{file}: {problem}; mend it, or give {arg('quotes', True)} if they are one")
        file.note(f"{problem}, so quotes are read as text ({arg('quotes', True)} joins them)")
    return not quoted.swallowed_at


@dataclass
class _Reading:
    """How well a file reads with quoted cells, or without."""

    width: int
    n_rows: int = 0
    n_ragged: int = 0
    swallowed_at: int = 0  # the first line of a quoted cell that holds whole rows
    error: _BadQuoteError | None = None

    @classmethod
    def of(cls, file: TextFile, start: list[str], separator: str, quotes: bool) -> "_Reading":
        sample = _filled(parse(start, separator, quotes))
        reading = cls(usual_width(sample))
        plain = [row.cells for row in sample if len(row.cells) == reading.width and "\n" not in "".join(row.cells)]

        def rows() -> Iterator[GridRow]:
            for row in parse(file.preview(), separator, quotes, strict=True):
                if any(map(str.strip, row.cells)):
                    reading.n_rows += 1
                    if not reading.swallowed_at and _swallows_rows(row, separator, plain):
                        reading.swallowed_at = row.line
                    yield row

        try:
            reading.n_ragged = _n_ragged(rows(), reading.width)
        except _BadQuoteError as error:
            # The start of a long pipe may end inside a quoted cell.
            reading.error = None if file.is_pipe and "end of data" in str(error) and len(start) > 20 else error
        return reading


def _swallows_rows(row: GridRow, separator: str, plain: list[list[str]]) -> bool:
    """Whether a stray quote joined several rows: each line has all columns, and a label or number as other rows do."""
    lines = [line.split(separator) for line in separator.join(row.cells).split("\n")]
    if len(lines) == 1 or len(row.cells) == 1 or any(len(cells) < len(row.cells) for cells in lines):
        return False
    for column in (0, -1):
        own, others = [cells[column].strip() for cells in lines], [cells[column].strip() for cells in plain[1:]]
        if (are_classes(others) and set(own) <= set(others)) or (are_numbers(others) and all(map(is_number, own))):
            return True
    return False


def _is_wrapped(cell: str) -> bool:
    return len(cell := cell.strip()) > 1 and cell[0] == cell[-1] == '"'


def _filled(rows: Iterable[GridRow]) -> list[GridRow]:
    return [row for row in rows if any(map(str.strip, row.cells))]


def _n_ragged(rows: Iterable[GridRow], width: int) -> int:
    """How many rows have another width, not counting a title or notes above the table."""
    return sum(len(row.cells) != width for row in dropwhile(lambda row: len(row.cells) != width, rows))
