"""A workbook's sheets as a spreadsheet shows them: what is hidden, what is merged, and how a number is written."""

import datetime
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal, localcontext
from pathlib import Path
from typing import Any, NamedTuple

from permlm.data.cells import spelled

_YES = ("1", "true")
_NUMBER_FORMAT = re.compile(
    r'(?P<before>("[^"]*"|[^"#0?])*)(?P<whole>[#,0]*0)(\.(?P<decimals>0+))?(?P<after>("[^"]*"|[^"#0?])*)'
)
_UNSHOWN_IN_FORMAT = re.compile(r"[_*].|\[(\$(?P<currency>[^-\]]*))?[^\]]*\]|\\")  # padding, colours and locales


class Cell(NamedTuple):
    value: Any  # None for a formula whose result the file does not hold
    number_format: str
    is_error: bool

    @property
    def is_word(self) -> bool:
        return isinstance(self.value, str) and not self.is_error

    def text(self, among_words: bool) -> str:
        """In a column of words, a number is read as shown, such as 25% or $5. Among numbers, it keeps its value."""
        from openpyxl.utils.escape import unescape

        value = self.value
        if isinstance(value, bool):
            return str(value).upper() if among_words else spelled(value)
        if isinstance(value, datetime.datetime) and not re.search("[hHsS]", self.number_format):
            return value.date().isoformat()
        is_padded_id = isinstance(value, int) and re.fullmatch("00+", self.number_format)
        if is_padded_id or (among_words and isinstance(value, int | float)):
            return _formatted(value, self.number_format)
        return unescape(spelled(value)).replace("\r\n", "\n")


class Merge(NamedTuple):
    rows: range
    columns: range


@dataclass
class Sheet:
    title: str
    cells: dict[int, dict[int, Cell]]  # by row and column, from 1; sparse, so that a far-off cell costs no memory
    merges: list[Merge]
    hidden_rows: set[int]
    hidden_columns: set[int]


def visible_sheets(path: Path) -> tuple[list[Sheet], list[str]]:
    """The sheets that a spreadsheet shows, and the titles of all sheets."""
    import openpyxl

    with path.open("rb") as stream:
        book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        # XlsxWriter, which pandas uses, stores 0 for every formula and asks the spreadsheet to work them out.
        archive = zipfile.ZipFile(stream)
        settings = b"".join(archive.read(name) for name in archive.namelist() if name.endswith("/workbook.xml"))
        is_uncalculated = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))
        visible = [_read(sheet, is_uncalculated) for sheet in book.worksheets if sheet.sheet_state == "visible"]
    return visible, book.sheetnames


def _read(sheet: Any, is_uncalculated: bool) -> Sheet:
    """openpyxl's parser is used directly. Its read-only sheets drop merges, and its full ones fill every empty cell."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> tuple[int, Cell | None]:
            cell = ReadOnlyCell(sheet, **super().parse_cell(element))
            if element.find(FORMULA_TAG) is not None:
                gives_empty_text = element.get("t") == "str" and element.find(VALUE_TAG) is not None
                if (cell.value is None and not gives_empty_text) or (is_uncalculated and repr(cell.value) == "0"):
                    return cell.column, Cell(None, "", is_error=True)
            is_empty = cell.value in (None, "")
            return cell.column, None if is_empty else Cell(cell.value, cell.number_format, cell.data_type == "e")

    book = sheet.parent
    with sheet._get_source() as source:
        parser = Parser(source, sheet._shared_strings, True, book.epoch, book._date_formats, book._timedelta_formats)
        rows = ((number, {column: cell for column, cell in row if cell}) for number, row in parser.parse())
        cells = {number: row for number, row in rows if row}
    return Sheet(
        sheet.title,
        cells,
        [
            Merge(range(x.min_row, x.max_row + 1), range(x.min_col, x.max_col + 1))
            for x in (parser.merged_cells.mergeCell if parser.merged_cells else [])
        ],
        {int(number) for number, row in parser.row_dimensions.items() if row.get("hidden") in _YES},
        set(_hidden_columns(parser)),
    )


def _hidden_columns(parser: Any) -> Iterator[int]:
    for columns in parser.column_dimensions.values():
        if columns.get("hidden") in _YES:
            yield from range(int(columns["min"]), min(int(columns["max"]), 2**14) + 1)


def _formatted(value: float, number_format: str) -> str:
    """A number as a simple format shows it, such as `"$"#,##0.00` or `0%`. Other formats are ignored."""
    parts = _NUMBER_FORMAT.fullmatch(_UNSHOWN_IN_FORMAT.sub(r"\g<currency>", number_format.split(";")[0]))
    if not parts:
        return spelled(value)
    n_decimals, comma = len(parts["decimals"] or ""), "," * ("," in parts["whole"])
    width = parts["whole"].count("0") + n_decimals + bool(n_decimals)
    size = abs(Decimal(str(value))) * (100 if "%" in re.sub('"[^"]*"', "", parts[0]) else 1)
    with localcontext(rounding=ROUND_HALF_UP):
        return f"{'-' * (value < 0)}{parts['before']}{size:0{width}{comma}.{n_decimals}f}{parts['after']}".replace(
            '"', ""
        )
