"""From rows of cells to records: the header, and the title, empty rows and totals around a table."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from statistics import mode
from typing import NamedTuple

from permlm.data.cells import are_classes, are_numbers, are_texts, distinct, is_number, is_wordy, plain_name
from permlm.data.columns import header_names
from permlm.data.records import ReadHints, Record, Records
from permlm.data.textfile import TextFile, sample_of
from permlm.errors import DataError
from permlm.messages import Tally, arg, excerpt

HEADER_SEARCH = 12  # rows
_NO_NUMBER = re.compile(r"(?i)nan|n/?a|null|none|[-+]?inf(inity)?|#[a-z/0]+[!?]?|[-?]")  # a missing number
_TOTALS = {"total", "totals", "grandtotal", "合计", "总计"}


class GridRow(NamedTuple):
    line: int
    cells: list[str]


def usual_width(rows: Iterable[GridRow]) -> int:
    return mode([len(row.cells) for row in rows] or [0])


def read_grid(
    file: TextFile, rows: Iterator[GridRow], hints: ReadHints, separator: str, hidden: Collection[int] = ()
) -> Records:
    """For a workbook, `separator` is empty, rows end at their last value, and `hidden` has the hidden columns."""
    unit = "line" if separator else "row"
    rows = _filled(file, rows, unit)
    sample = sample_of(rows, lambda row: sum(len(cell) + 20 for cell in row.cells))
    DataError.require(sample, f"{file} has no rows: it is empty")
    header = _header(file, sample, hints, unit)
    start = _first_whole_row(sample) if header is None else header
    title = f"{unit} {sample[0].line}, {excerpt(' '.join(sample[0].cells).strip())}"
    file.note(Tally("skipped", "title row", start, title))
    names, sample = [] if header is None else sample[header].cells, sample[start + (header is not None) :]
    DataError.require(sample, f"{file} has a header but no rows")
    width = (
        (len(names) or usual_width(sample))
        if separator
        else max(len(row.cells) for row in [GridRow(0, names), *sample])
    )
    # A column with neither a name nor a value is only a trailing separator, or a spreadsheet's margin.
    used = sorted({i for cells in [names, *(row.cells for row in sample)] for i, x in enumerate(cells[:width]) if x})
    listed = ["".join(names[index : index + 1]) or str(number) for number, index in enumerate(used, 1)]
    columns = dict(zip(used, distinct(listed), strict=True))

    def records() -> Iterator[Record]:
        for line, cells in _body(file, chain(sample, rows), names, sample, unit):
            if separator and (len(cells) <= used[-1] or any(cells[width:])):
                raise DataError(
                    f"{file}, line {line}: this row is ragged, with {len(cells)} field(s) where the table has "
                    f"{width}. A text that holds the separator {separator!r} must be in double quotes"
                )
            fields = {name: cells[index] if index < len(cells) else "" for index, name in columns.items()}
            if late := {f"column {i + 1}": cell for i, cell in enumerate(cells) if cell and i not in columns}:
                fields = dict(zip(distinct([*fields, *late]), [*fields.values(), *late.values()], strict=True))
            yield Record(f"{file}, {unit} {line}", fields)

    unseen = [name for index, name in columns.items() if index in hidden]
    return Records(str(file), records(), listed, header is not None, separator, hidden=unseen)


def _filled(file: TextFile, rows: Iterable[GridRow], unit: str) -> Iterator[GridRow]:
    empty = Tally("skipped", "empty row")
    for line, cells in rows:
        if any(cells := [cell.strip() for cell in cells]):
            yield GridRow(line, cells)
        else:
            empty.add(f"{unit} {line}")
    file.note(empty)


def _body(
    file: TextFile, rows: Iterator[GridRow], names: list[str], sample: list[GridRow], unit: str
) -> Iterator[GridRow]:
    """The data rows, without a last row of totals, or the headers that repeat where files were concatenated."""
    held, repeated = None, Tally("skipped", "repeated header")
    for row in rows:
        if row.cells == names and sum(map(bool, names)) > 1:
            repeated.add(f"{unit} {row.line}")
            continue
        if held:
            yield held
        held = row
    if held and _is_total(held, [row for row in sample if row is not held]):
        file.note(Tally("skipped", "total", 1, f"{unit} {held.line}"))
    elif held:
        yield held
    file.note(repeated)


def _column(rows: Iterable[GridRow], index: int) -> list[str]:
    return [row.cells[index] for row in rows if len(row.cells) > index and row.cells[index]]


def _is_total(row: GridRow, others: list[GridRow]) -> bool:
    """Whether a row is one of totals. A text can read "Total" too, but then its numbers are usual labels or an id."""
    filled = [(index, cell) for index, cell in enumerate(row.cells) if cell]
    words = [(index, cell) for index, cell in filled if not is_number(cell)]
    if len(words) != 1 or plain_name(words[0][1]) not in _TOTALS or not others or usual_width(others) == 1:
        return False

    def is_ordinary(index: int, cell: str) -> bool:
        values = _column(others, index)
        return cell in values or (index < words[0][0] and len(set(values)) == len(values))

    numbers = [entry for entry in filled if entry != words[0]]
    if not numbers:
        return all(sum(map(bool, other.cells)) > 1 for other in others)
    return not all(is_ordinary(*entry) for entry in numbers)


def _first_whole_row(rows: list[GridRow]) -> int:
    """1 if a table with no header has a title: a lone cell, then an empty line. Otherwise it may be a row of data."""
    is_title = len(rows) > 1 and sum(map(bool, rows[0].cells)) == 1 and rows[1].line > rows[0].line + 1
    return int(is_title and usual_width(rows) > 1)


def _header(file: TextFile, rows: list[GridRow], hints: ReadHints, unit: str) -> int | None:
    """The index of the header: a row near the top with a likely name, or a first row that is unlike the others."""
    n_filled = mode(sum(map(bool, row.cells)) for row in rows)
    whole = [i for i, row in enumerate(rows[:HEADER_SEARCH]) if sum(map(bool, row.cells)) >= min(2, n_filled)] or [0]
    if hints.options.header is False:
        return None
    likely = header_names(hints)
    for index in whole:
        cells = list(filter(None, rows[index].cells))
        if likely.isdisjoint(map(plain_name, cells)):
            continue
        names = _new_names(rows, index)
        # A text can read "Comment" too. So a later row is the header only if none of its cells recurs below it.
        is_apart = len(names) == len(cells) and (n_filled > 1 or rows[index].line > rows[index - 1].line + 1)
        if not likely.isdisjoint(map(plain_name, names)) and (index == whole[0] or is_apart):
            return index
    first = f"{unit} {rows[whole[0]].line}"
    if hints.options.header:
        return whole[0]
    if _stands_out(rows, whole[0], likely):
        file.note(f"{first} is taken for the header ({arg('header', False)} reads it as a row)")
        return whole[0]
    file.note(f"it has no header, so {first} is read as a row ({arg('header', True)} takes it for one)")
    return None


def _below(rows: list[GridRow], index: int) -> list[GridRow]:
    return [row for row in rows[index + 1 :] if row.cells != rows[index].cells]


def _new_names(rows: list[GridRow], index: int) -> list[str]:
    """The cells of a row that do not come again below; none if any cell is a number or a long text."""
    cells, below = [(column, cell) for column, cell in enumerate(rows[index].cells) if cell], _below(rows, index)
    if any(len(cell) > 60 or is_number(cell) or _NO_NUMBER.fullmatch(cell) for _, cell in cells):
        return []
    return [cell for column, cell in cells if cell not in _column(below, column)]


def _stands_out(rows: list[GridRow], index: int, likely: set[str]) -> bool:
    """Whether a row looks like a header: a word above numbers, or a unique value above labels and no sentence."""
    below = _below(rows, index)
    columns = [(cell, _column(below, column)) for column, cell in enumerate(rows[index].cells) if cell]
    if len(_new_names(rows, index)) < len(columns):
        return False
    if any(are_numbers(values) for _, values in columns):
        return True

    def is_sentence(cell: str) -> bool:
        words = re.findall(r"\w+", cell.lower())
        return likely.isdisjoint(words) and (len(words) > 2 or (is_wordy(cell) and " " not in cell and len(cell) > 6))

    has_stranger = any(are_classes(values) and 4 * len(set(values)) <= len(values) for _, values in columns)
    return has_stranger and not any(are_texts(values) and is_sentence(cell) for cell, values in columns)
