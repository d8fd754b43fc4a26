"""Results as CSV that is safe to open in a spreadsheet."""

import csv
import json
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from permlm.data.cells import is_number
from permlm.errors import SettingsError
from permlm.messages import either
from permlm.storage import new_output, require_unused


def check_sheet(path: Path) -> None:
    """For before the work whose results it is to hold."""
    message = f"{path} must end in .csv or .tsv" + either("; for JSON Lines, use --json", "")
    SettingsError.require(path.suffix.lower() in (".csv", ".tsv"), message)
    require_unused(path)


def write_sheet(path: Path, rows: Iterable[dict[str, Any]], first_columns: Sequence[str] = ()) -> int:
    """Any row may bring a new column, so the rows wait in a temporary file until the header is known."""
    check_sheet(path)
    columns = {name: number for number, name in enumerate(first_columns)}
    n_rows = 0
    with new_output(path) as draft, tempfile.TemporaryFile("w+", dir=draft.parent, encoding="ascii") as waiting:
        for row in rows:
            for name in row:
                columns.setdefault(name, len(columns))
            print(json.dumps([_cell(row.get(name)) for name in columns]), file=waiting)
            n_rows += 1
        waiting.seek(0)
        # The byte-order mark is what makes Excel read UTF-8.
        with draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
            writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
            writer.writerow(map(_cell, columns))
            writer.writerows(cells + [""] * (len(columns) - len(cells)) for cells in map(json.loads, waiting))
    return n_rows


def _cell(value: Any) -> str:
    is_nested = isinstance(value, list | dict)
    text = json.dumps(value, ensure_ascii=False, default=str) if is_nested else "" if value is None else str(value)
    # A spreadsheet would run this as a formula. After an apostrophe it stays text.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number(text) else text
