"""The labels in a column: numbered or named, one or several to a cell, or numbers in any country's spelling."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from permlm.data.cells import is_number, spelled, structured
from permlm.data.records import Record, Records
from permlm.errors import DataError
from permlm.messages import excerpt, note
from permlm.settings import DataOptions
from permlm.text.checks import check_text

_SEPARATORS = ",;|，；、"
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # its mark may stand for thousands, or for decimals


def whole(label: str) -> str:
    """A spreadsheet writes the class 1 as 1.0 or 1,0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", label)


def labels_in(value: Any, place: str, separator: str | None = None) -> list[str]:
    """The labels of one cell: a list, or a text that `separator` divides."""
    value = structured(value)
    if isinstance(value, dict) and "choices" in value:  # Label Studio's
        value = value["choices"]
    parts = value if isinstance(value, list | tuple) else spelled(value).split(separator) if separator else [value]
    return [check_text(label, place) for part in parts if (label := spelled(part))]


def separator_of(cells: Sequence[Any], options: DataOptions, sure: bool) -> str | None:
    """The mark between a cell's labels. If `sure`, it counts only if some cell's parts also occur as whole cells."""
    if options.label_separator is not None:
        return None if options.label_separator == "none" else options.label_separator
    texts = {whole(cell.strip()) for cell in cells if isinstance(structured(cell), str)}
    for mark in _SEPARATORS + " " * (not sure):
        divided = [{part.strip() for part in text.split(mark)} for text in texts if mark in text]
        if any(parts <= texts for parts in divided) or (divided and not sure and mark != " "):
            return mark
    return None


def extended_labels(labels: Sequence[str]) -> Iterator[str]:
    """The labels that may be several joined together, because one of their parts is a label too."""
    known = set(labels)
    return (x for x in labels if any(part != x and part.strip() in known for part in re.split(f"[{_SEPARATORS}]", x)))


def label_names(records: Records, column: str, options: DataOptions) -> dict[str, str]:
    """The name of each label id, if the file or the user gives any."""
    return {str(number): name for number, name in enumerate(options.label_names or records.label_names.get(column, []))}


def numbers_in(records: Records, column: str) -> list[float]:
    """Whether 1.250 is one and a quarter depends on how the column's other numbers mark their decimals."""
    cells = [
        re.sub("['’ \xa0\u202f]", "", cell.replace("−", "-")) if is_number(cell) else cell
        for cell in records.column(column)
    ]
    marks = {mark for cell in cells if not _GROUPED.fullmatch(cell) for mark in _decimal_mark(cell)}
    unclear = {
        cell[-4]: (record, cell) for record, cell in zip(records.sample, cells, strict=True) if _GROUPED.fullmatch(cell)
    }
    thousands = {mark for mark in unclear if marks and mark not in marks}
    for mark, (record, cell) in unclear.items():
        if mark in thousands:
            note(
                f"{record.place}: {cell} is read as {cell.replace(mark, '')}, since other rows mark decimals otherwise"
            )
        elif len(marks) == 2 or (not marks and mark == "," and (records.separator != ";" or len(unclear) == 2)):
            raise DataError(
                f"{record.place}: the {mark!r} in {cell} could mark decimals or thousands; write it without one"
            )
        elif not marks and records.separator == ";":
            note(f"{record.place}: {cell} is read as a fraction; write thousands without a mark")
    return [_number(record, cell, thousands) for record, cell in zip(records.sample, cells, strict=True)]


def _decimal_mark(cell: str) -> str:
    """The decimal mark that a number has or implies: "," for both 1,5 and 1.000.000. Empty if it has no mark."""
    marks = re.findall("[.,]", cell) if is_number(cell) else []
    if len(marks) > 1 and len(set(marks)) == 1:
        return ".,".replace(marks[0], "")
    return "".join(marks[-1:])


def _number(record: Record, cell: str, thousands: set[str]) -> float:
    value = math.nan
    if is_number(cell):
        decimal = "" if _GROUPED.fullmatch(cell) and cell[-4] in thousands else _decimal_mark(cell)
        value = float(re.sub("[.,]", lambda mark: "." if mark[0] == decimal else "", cell))
    DataError.require(cell, f"{record.place}: the label is missing")
    DataError.require(abs(value) < 1e30, f"{record.place}: the label {excerpt(cell)} is not a plain, finite number")
    return value
