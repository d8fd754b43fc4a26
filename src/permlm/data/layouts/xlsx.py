"""The longest visible sheet of a workbook, as it looks in a spreadsheet."""

from bisect import bisect_left
from collections import Counter
from itertools import islice

from permlm.data.cells import plain_name
from permlm.data.columns import header_names
from permlm.data.grid import HEADER_SEARCH, GridRow, read_grid
from permlm.data.records import Layout, ReadHints, Records
from permlm.data.textfile import TextFile
from permlm.data.workbook import Sheet, visible_sheets
from permlm.errors import DataError, import_extra
from permlm.messages import Tally, either


class Xlsx(Layout):
    title = "a workbook"
    suffixes = (".xlsx", ".xlsm")

    @staticmethod
    def read(file: TextFile, hints: ReadHints) -> Records:
        import_extra("openpyxl", "xlsx")
        try:
            sheets, titles = visible_sheets(file.path)
        except Exception as error:  # whatever its zip and XML readers raise
            raise DataError(f"cannot read {file} as a workbook: {error}") from error
        DataError.require(sheets, f"{file} has no visible sheet of cells")
        sheet = max(sheets, key=lambda sheet: len(sheet.cells))
        others = [repr(title) for title in titles if title != sheet.title]
        action = f"reading the sheet {sheet.title!r}, and passing over"
        file.note(Tally(action, "sheet", len(others), "".join(others[:1])))
        _spread_merged_cells(file, sheet)
        _drop_hidden_rows(file, sheet)
        rows = _rows(file, sheet, _unread_columns(sheet, hints))
        records = read_grid(file, iter(rows), hints, "", hidden={column - 1 for column in sheet.hidden_columns})
        action = f"no text or label is taken, unless {either('a flag', 'an argument')} names it, from"
        file.note(Tally(action, "hidden column", len(records.hidden), "".join(map(repr, records.hidden[:1]))))
        return records


def _spread_merged_cells(file: TextFile, sheet: Sheet) -> None:
    """Give a merged cell's value to each row and column that it spans. Those with no value of their own stay empty."""
    cells = sheet.cells
    rows, columns = sorted(cells), sorted({column for row in cells.values() for column in row})
    spans = [
        (cell, _within(rows, merge.rows), _within(columns, merge.columns))
        for merge in sheet.merges
        if (cell := cells.get(merge.rows[0], {}).get(merge.columns[0]))
    ]
    # A row above the header may name groups of columns. Its other cells are then merged with the header's.
    top = next((number for number in rows if len(cells[number]) > 1), None)
    merged = [(len(down), len(across)) for _, down, across in spans if down[0] == top and len(down + across) > 2]
    names_groups = len(merged) == len(cells.get(top or 0, {})) and any(height == 1 for height, _ in merged)
    for cell, down, across in spans:
        for number in down:
            cells[number][across[0]] = cell
    for cell, down, across in spans:
        for number in down:
            if len(cells[number]) > 1:  # a cell that is alone in its row is a title, however wide
                cells[number] |= dict.fromkeys(across, cell)
    if top and names_groups:
        del cells[top]
        file.note(f"skipped row {top}, which names groups of columns")


def _within(numbers: list[int], span: range) -> list[int]:
    return numbers[bisect_left(numbers, span.start) : bisect_left(numbers, span.stop)]


def _drop_hidden_rows(file: TextFile, sheet: Sheet) -> None:
    skipped = Tally("skipped", "hidden row")
    for number in sorted(sheet.hidden_rows & sheet.cells.keys()):
        skipped.add(f"row {number}")
        del sheet.cells[number]
    file.note(skipped)


def _unread_columns(sheet: Sheet, hints: ReadHints) -> set[int]:
    """The hidden columns that are only copied to the output, because no command looks for their names."""
    names = header_names(hints)
    top = [entry for row in islice(sheet.cells.values(), HEADER_SEARCH) for entry in row.items()]
    return sheet.hidden_columns - {column for column, x in top if x.is_word and plain_name(x.value) in names}


def _rows(file: TextFile, sheet: Sheet, unread: set[int]) -> list[GridRow]:
    """An error such as #N/A may stand for a missing number, but it must never be taken for a text."""
    from openpyxl.utils import get_column_letter

    counts = Counter((column, x.is_word) for row in sheet.cells.values() for column, x in row.items() if not x.is_error)
    numeric = {column for column, _ in counts if counts[column, False] >= counts[column, True]}
    rows = []
    for number, row in sheet.cells.items():
        texts = [""] * max(row)
        for column, cell in row.items():
            if column not in unread and (cell.value is None or (cell.is_error and column not in numeric)):
                problem = (
                    "a formula whose result is not in the file; open the workbook in a spreadsheet program and save it"
                    if cell.value is None
                    else f"the error {cell.value}; mend the cell, or hide its row"
                )
                raise DataError(f"{file}, cell {get_column_letter(column)}{number} holds {problem}")
            texts[column - 1] = cell.text(among_words=column not in numeric)
        rows.append(GridRow(number, texts))
    return rows
