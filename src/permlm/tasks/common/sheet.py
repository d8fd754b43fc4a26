"""Predictions as CSV, beside the input's own columns."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from permlm.data.tables import is_number
from permlm.storage import staged
from permlm.tasks.common.task import Prediction


def write_sheet(path: Path, rows: Iterable[tuple[dict[str, Any], Prediction]]) -> int:
    table = []
    for fields, prediction in rows:
        prefix = "predicted_"
        while any(prefix + name in fields for name in prediction):  # the input may be an earlier output
            prefix = "new_" + prefix
        table.append(fields | {prefix + name: value for name, value in prediction.items()})
    names = list(dict.fromkeys(name for row in table for name in row))
    # The byte-order mark is what makes Excel read UTF-8.
    with staged(path) as draft, draft.open("w", encoding="utf-8-sig", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix.lower() == ".tsv" else ",")
        writer.writerow(map(_cell, names))
        writer.writerows([_cell(row.get(name)) for name in names] for row in table)
    return len(table)


def _cell(value: Any) -> str:
    text = (
        json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else "" if value is None else str(value)
    )
    # A spreadsheet would run this as a formula. After an apostrophe it stays text.
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) and not is_number(text) else text
