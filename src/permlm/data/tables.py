"""Tables as people save them: CSV, TSV, JSON Lines, xlsx and Parquet. Every cell is read as text."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from permlm.console import excerpt, report
from permlm.data.corpus import JSON_LINES, JSON_SUFFIXES
from permlm.data.decoding import SeveralValuesError, TextFile
from permlm.data.delimited import Row, read_delimited, usual_width
from permlm.errors import DataError, import_extra
from permlm.text.checks import check_text

TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".xlsx", ".parquet"} | JSON_SUFFIXES
_NUMBER = re.compile(r"[-+−]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_HEADER_SEARCH = 12  # rows


@dataclass(frozen=True)
class Table:
    source: str
    columns: list[str]  # their names, or "1", "2", … without a header
    rows: list[Row]
    has_header: bool = True
    separator: str = ""
    unit: str = "line"

    def at(self, row: Row) -> str:
        return f"{self.source}, {self.unit} {row.line}"

    def column(self, index: int) -> list[str]:
        return [row.cells[index] for row in self.rows]


def plain_name(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def read_table(file: TextFile, likely_names: Iterable[str]) -> Table:
    """A row near the top with one of the `likely_names` is taken for the header."""
    DataError.require(not file.path.is_dir(), f"{file} is a folder, where a table is expected")
    if file.suffix in JSON_SUFFIXES:
        return _from_records(file, read_records(file), "line" if file.suffix in JSON_LINES else "record")
    if file.suffix == ".parquet":
        return _from_records(file, list(enumerate(_read_parquet(file), 1)), "row")
    rows, separator = (_read_sheet(file), "") if file.suffix == ".xlsx" else read_delimited(file)
    return _from_rows(file, rows, separator, {plain_name(name) for name in likely_names})


def read_records(file: TextFile, whole: bool = False) -> list[tuple[int, dict[str, Any]]]:
    """JSON Lines; or, in a .json file or one read `whole`, one object or a list of them."""
    if file.suffix != ".json" and not whole:
        return list(file.records())
    try:
        content = file.json()
    except SeveralValuesError:
        return list(file.records())
    records = list(enumerate(content if isinstance(content, list) else [content], 1))
    for number, record in records:
        DataError.require(isinstance(record, dict), f"{file}, record {number}: expected a JSON object")
    return records


def _cell(value: Any) -> str:
    if value is None or value != value:
        return ""
    return (
        json.dumps(value, ensure_ascii=False, default=str)
        if isinstance(value, bool | list | dict)
        else str(value).strip()
    )


def _from_records(file: TextFile, records: Sequence[tuple[int, dict[str, Any]]], unit: str) -> Table:
    DataError.require(records, f"{file} has no rows")
    names: dict[str, str] = {}
    for _, record in records:
        for key in record:
            names.setdefault(key.strip().lower(), key)
    rows = []
    for number, record in records:
        cells = {
            key.strip().lower(): check_text(_cell(value), f"{file}, {unit} {number}") for key, value in record.items()
        }
        rows.append(Row(number, [cells.get(name, "") for name in names]))
    return Table(str(file), list(names.values()), rows, unit=unit)


def _read_parquet(file: TextFile) -> list[dict[str, Any]]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        return parquet.read_table(file.path).to_pylist()
    except (OSError, ValueError) as error:
        raise DataError(f"cannot read {file} as Parquet: {error}") from error


def _read_sheet(file: TextFile) -> list[Row]:
    """The workbook's longest sheet."""
    openpyxl = import_extra("openpyxl", "xlsx")
    try:
        with file.path.open("rb") as stream:
            sheets = {}
            for sheet in openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # the stated size is often wrong
                rows = enumerate(sheet.iter_rows(values_only=True), 1)
                sheets[sheet.title] = [Row(number, list(map(_cell, cells))) for number, cells in rows]
    except Exception as error:  # whatever its zip and XML readers raise
        raise DataError(f"cannot read {file} as a workbook: {error}") from error
    title = max(sheets, key=lambda title: sum(any(row.cells) for row in sheets[title]))
    report(
        f"{file}: reading the sheet {title!r}, and passing over",
        "sheet",
        [repr(name) for name in sheets if name != title],
    )
    width = max((len(row.cells) for row in sheets[title]), default=0)
    return [Row(row.line, row.cells + [""] * (width - len(row.cells))) for row in sheets[title]]


def _from_rows(file: TextFile, rows: list[Row], separator: str, likely_names: set[str]) -> Table:
    unit = "line" if separator else "row"
    rows = [Row(line, [cell.strip() for cell in cells]) for line, cells in rows]
    report(f"{file}: skipped", "empty row", [f"{unit} {row.line}" for row in rows if not any(row.cells)])
    rows = [row for row in rows if any(row.cells)]
    DataError.require(rows, f"{file} has no rows: it is empty")
    header = _find_header(rows, likely_names)
    start = _first_whole_row(rows) if header is None else header
    skipped = [f"{unit} {row.line}, {excerpt(separator.join(row.cells))}" for row in rows[:start]]
    report(f"{file}: skipped", "title row", skipped)
    body = rows[start + (header is not None) :]
    if header is not None:  # as in files that were joined
        again = [row for row in body if row.cells == rows[header].cells]
        report(f"{file}: skipped", "repeated header", [f"{unit} {row.line}" for row in again])
        body = [row for row in body if row.cells != rows[header].cells]
    if body and _is_total(body[-1]) and len(body) > 1:
        report(f"{file}: skipped", "total", [f"{unit} {body.pop().line}"])
    DataError.require(body, f"{file} has a header but no rows")
    width = usual_width(body) if header is None else len(rows[header].cells)
    names = [""] * width if header is None else rows[header].cells
    # A column with neither a name nor a value is only a trailing separator, or a spreadsheet's margin.
    used = [i for i in range(width) if names[i] or any(len(row.cells) > i and row.cells[i] for row in body)]
    for row in body:
        if len(row.cells) <= used[-1] or any(row.cells[width:]):
            raise DataError(
                f"{file}, {unit} {row.line}: this row is ragged, with {len(row.cells)} field(s) where the table has "
                f"{width}. A text that holds the separator {separator!r} must be in double quotes"
            )
    columns = [names[index] or str(number) for number, index in enumerate(used, 1)]
    body = [Row(row.line, [row.cells[index] for index in used]) for row in body]
    return Table(str(file), columns, body, header is not None, separator, unit)


def _is_total(row: Row) -> bool:
    return [plain_name(cell) for cell in row.cells if cell and not is_number(cell)] in (["total"], ["合计"], ["总计"])


def _first_whole_row(rows: list[Row]) -> int:
    """Without a header, only a lone cell with an empty line after it can be told from a row that lacks its label."""
    is_title = len(rows) > 1 and sum(map(bool, rows[0].cells)) == 1 and rows[1].line > rows[0].line + 1
    return int(is_title and usual_width(rows) > 1)


def _find_header(rows: list[Row], likely_names: set[str]) -> int | None:
    n_filled = Counter(sum(map(bool, row.cells)) for row in rows).most_common(1)[0][0]
    whole = [i for i, row in enumerate(rows[:_HEADER_SEARCH]) if sum(map(bool, row.cells)) >= min(2, n_filled)]

    def below(index: int, column: int) -> list[str]:
        others = (row.cells for row in rows[index + 1 :] if row.cells != rows[index].cells)
        return [cells[column] for cells in others if len(cells) > column and cells[column]]

    def names_in(index: int) -> list[str]:
        """Its cells that do not come again among the values; none if any cell is a number or a long text."""
        cells = [(column, cell) for column, cell in enumerate(rows[index].cells) if cell]
        if any(len(cell) > 60 or is_number(cell) for _, cell in cells):
            return []
        return [cell for column, cell in cells if cell not in below(index, column)]

    def stands_out(index: int) -> bool:
        """Its cell is the only word in a column of numbers, or the only stranger in a column of labels."""
        columns = [below(index, column) for column, cell in enumerate(rows[index].cells) if cell]
        return any(
            values and (all(map(is_number, values)) or 4 * len(set(values)) <= len(values)) for values in columns
        )

    named = (i for i in whole if likely_names & set(map(plain_name, names_in(i))))
    odd = (i for i in whole[:1] if names_in(i) == list(filter(None, rows[i].cells)) and stands_out(i))
    return next(chain(named, odd), None)
