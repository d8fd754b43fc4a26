"""One text from each record, for the commands that need no labels."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from permlm.console import Tally, say
from permlm.data.columns import choose_texts, named_column
from permlm.data.reader import Source, name_of, read_records
from permlm.data.records import Record, Records, Request, field_named
from permlm.data.textfile import TextFile
from permlm.errors import DataError
from permlm.settings import ReadOptions
from permlm.text.checks import check_text


class InputText(NamedTuple):
    text: str
    context: str | None  # the row's own
    fields: dict[str, Any]  # its columns; none for a line of plain text

    def after(self, context: str) -> tuple[str, str]:
        """Its text; and its own context, or else this one."""
        return self.text, context if self.context is None else self.context


def input_texts(
    source: Source,
    options: ReadOptions,
    column: str | None,
    field: str | None = None,
    context_column: str | None = None,
) -> Iterator[InputText]:
    """For score, correct and embed. `column` is --text, and `field` is --text-field, which expects JSON Lines."""
    if isinstance(source, str | os.PathLike):
        source = TextFile(Path(os.path.expanduser(source)), options.encoding)
    name, expected = column or field, "table" if column or context_column else "json" if field else "lines"
    named = [each for each in (name, context_column) if each]
    records = read_records(source, Request(options, expected, named, empty_lines=True))
    before = named_column(records, context_column, "--context-column") if context_column else "context"
    for text, record in texts_in(records, source, name, "--text-field" if field else "--text", before):
        context = record.get(before) if (name or "").lower() != before.lower() else None
        context = None if context is None else check_text(context, f"{record.place}: the field {before!r}")
        yield InputText(text, context, {} if records.layout == "lines" else record.fields)


def texts_in(
    records: Records, file: Source, name: str | None, option: str, context: str = "context"
) -> Iterator[tuple[str, Record]]:
    column, empty = "text", Tally("kept", "empty text")

    def notify(message: str | Tally) -> None:
        if isinstance(file, TextFile):
            file.notify(message)
        elif isinstance(message, str) or message.count:
            say(f"{records.source}: {message}")

    if records.has_columns and records.columns:
        contexts = [column for column in records.columns if column.strip().lower() == context.strip().lower()]
        [column] = choose_texts(records, [name] if name else [], 1, contexts, option)
        if not name and column.strip().lower() != "text":
            notify(f"text in column {column!r} ({option} names another)")
    for record in records:
        text = _text(record, column, option) if record.fields else ""
        if not text and record.fields and records.has_columns:
            empty.add(record.place.removeprefix(f"{name_of(file)}, "))
        yield text, record
    notify(empty)


def _text(record: Record, column: str, option: str) -> str:
    if (key := field_named(record.fields, column)) is None:
        raise DataError(f"{record.place} has no field '{column}', only {', '.join(record.fields)}; give {option}")
    value = record.fields[key]
    if value is None or type(value) in (int, float):
        return record.cell(key)
    return (
        value if isinstance(value, str) and value.isascii() else check_text(value, f"{record.place}: the field '{key}'")
    )
