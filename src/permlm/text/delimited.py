"""CSV and TSV: finding the separator, and whether quotes are syntax or just text."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from permlm.errors import PermlmError
from permlm.text.decoding import MAX_LINE_CHARS, TextFile

_SEPARATORS = "\t;,|"  # in a tie the earlier wins: texts and decimals have commas far more often than the others
_SAMPLE_LINES = 300


class Row(NamedTuple):
    line: int
    cells: list[str]


def read_delimited(file: TextFile) -> tuple[list[Row], str]:
    """The rows, and their separator."""
    lines = list(file.lines())
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's own hint
        separator, lines[0] = stated[1], ""
    else:
        separator = _separator(lines[:_SAMPLE_LINES], "\t" if file.suffix in (".tsv", ".tab") else ",")
    literal = [Row(number, line.split(separator)) for number, line in enumerate(lines, 1)]
    quoted, error = _parse(lines, separator, strict=True)
    if error is None and not (_n_ragged(literal) == 0 and usual_width(literal) == usual_width(quoted) > 1):
        return (quoted if _n_ragged(quoted) <= _n_ragged(literal) or separator != "\t" else literal), separator
    # Every line is a whole row. If quotes would join some of them, those quotes are part of the text.
    if error is None:
        return (quoted if len(quoted) == len(literal) else literal), separator
    if separator == "\t" or _n_ragged(literal) == 0:
        return literal, separator
    line = quoted[-1].line if quoted else 1
    raise PermlmError(
        f'{file.at(line)}: a quoted field is not closed properly ({error}); write a quote inside one as ""'
    )


def _parse(lines: list[str], separator: str, strict: bool) -> tuple[list[Row], csv.Error | None]:
    """After an error, the last row is the one that failed."""
    ended = (line.rstrip(" ") + "\n" for line in lines)
    reader = csv.reader(ended, delimiter=separator, strict=strict, skipinitialspace=True)
    rows, start = [], 1
    try:
        for cells in reader:
            rows.append(Row(start, cells))
            start = reader.line_num + 1
    except csv.Error as error:
        return [*rows, Row(start, [])], error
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
