"""The longest sheet of a workbook."""

from typing import Any

from permlm.console import Tally
from permlm.data.cells import spelled
from permlm.data.grid import Row, read_grid
from permlm.data.records import Layout, Records, Request
from permlm.data.textfile import TextFile
from permlm.errors import DataError, import_extra


class Xlsx(Layout):
    title = "a workbook"
    suffixes = (".xlsx", ".xlsm")

    @staticmethod
    def read(file: TextFile, request: Request) -> Records:
        openpyxl = import_extra("openpyxl", "xlsx")
        try:
            with file.path.open("rb") as stream:
                book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
                sheets = {sheet.title: _rows(sheet) for sheet in book.worksheets}
            title = max(sheets, key=lambda title: len(sheets[title]))
        except Exception as error:  # whatever its zip and XML readers raise
            raise DataError(f"cannot read {file} as a workbook: {error}") from error
        others = [repr(name) for name in sheets if name != title]
        file.notify(Tally(f"reading the sheet {title!r}, and passing over", "sheet", len(others), "".join(others[:1])))
        return read_grid(file, iter(sheets[title]), request, separator="")


def _rows(sheet: Any) -> list[Row]:
    """Without the empty cells at their ends: one coloured cell far away must not make a sheet huge."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # the stated size is often wrong
    rows = []
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        if values.count(None) < len(values):
            last = max(index for index, value in enumerate(values) if value is not None)
            rows.append(Row(number, [unescape(spelled(x)).replace("\r\n", "\n") for x in values[: last + 1]]))
    return rows
