"""CSV and TSV: finding the separator, and whether quotes are syntax or just text."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from permlm.data.decoding import MAX_LINE_CHARS, TextFile
from permlm.errors import DataError

_SEPARATORS = "\t;,|"  # in a tie the earlier wins: texts and decimals have commas far more often than the others
_SAMPLE_LINES = 300


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_delimited(file: TextFile) -> tuple[list[Row], str]:
    """The rows, and their separator."""
    lines = list(file.lines())
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's own hint
        separator, lines[0] = stated[1], ""
    else:
        separator = _separator(lines[:_SAMPLE_LINES], "\t" if file.suffix in (".tsv", ".tab") else ",")
    literal = [Row(number, line.split(separator)) for number, line in enumerate(lines, 1)]
    quoted, error = _parse(lines, separator, strict=True)
    if error is None:
        # A TSV is often written with no quoting at all. If each of its lines is a whole row, quotes that would join
        # some of them are part of the text.
        joins_rows = len(quoted) < len(literal) and _n_ragged(literal) == 0 and usual_width(literal) > 1
        is_literal = separator == "\t" and (joins_rows or _n_ragged(quoted) > _n_ragged(literal))
        return literal if is_literal else quoted, separator
    if separator == "\t" or _n_ragged(literal) == 0:
        return literal, separator
    raise DataError(
        f'{file.at(quoted[-1].line)}: a quoted field is not closed properly ({error}); write a quote inside one as ""'
    )


def _parse(lines: list[str], separator: str, strict: bool) -> tuple[list[Row], csv.Error | None]:
    """After an error, the last row is the one that failed."""
    ended = (line.rstrip(" ") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, strict=strict, skipinitialspace=True)
    rows, start, callers_limit = [], 1, csv.field_size_limit(MAX_LINE_CHARS)
    try:
        for cells in reader:
            rows.append(Row(start, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        return [*rows, Row(start, [])], error
    finally:
        csv.field_size_limit(callers_limit)
    return rows, None


def _separator(sample: list[str], expected: str) -> str:
    def regularity(separator: str) -> float:
        readings = [_parse(sample, separator, strict=False)[0], [Row(0, line.split(separator)) for line in sample]]
        shares = [1 - _n_ragged(rows) / len(_filled(rows)) for rows in readings if usual_width(rows) > 1]
        return max(shares, default=0)

    best = max(_SEPARATORS, key=regularity)
    return best if regularity(best) >= 0.5 else expected


def _filled(rows: list[Row]) -> list[Row]:
    return [row for row in rows if any(cell.strip() for cell in row.cells)]


def usual_width(rows: list[Row]) -> int:
    return max(Counter(len(row.cells) for row in _filled(rows)).items(), key=lambda item: item[1], default=(0, 0))[0]


def _n_ragged(rows: list[Row]) -> int:
    """Not counting a title or notes above the first whole row."""
    width, widths = usual_width(rows), [len(row.cells) for row in _filled(rows)]
    return sum(found != width for found in widths[widths.index(width) :]) if widths else 0
