"""One text from each record, for the commands that need no labels."""

import os
from collections.abc import Iterator, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple

from permlm.data.columns import choose_texts, find_column
from permlm.data.contexts import context_column, context_of
from permlm.data.parts import Part, find_parts, word_column
from permlm.data.reader import Source, name_of, read_records
from permlm.data.records import ReadHints, Record, Records, field_named
from permlm.data.textfile import TextFile
from permlm.errors import DataError
from permlm.messages import Tally, arg, note
from permlm.settings import ReadOptions
from permlm.text.checks import check_text


class InputText(NamedTuple):
    text: str
    fields: dict[str, Any]  # its columns; none for a line of plain text
    column: str | None = None  # the one of them that holds the text
    context: str | None = None  # the row's own
    part: Part | None = None  # where rows are the parts of texts

    def after(self, context: str | None) -> "InputText":
        """With this context, unless it has its own."""
        return self._replace(context=context) if self.context is None else self


def input_texts(
    source: Source, options: ReadOptions, text: str | None, field: str | None = None
) -> Iterator[InputText]:
    """For correct and embed. `text` is --text, and `field` is --text-field, which expects JSON Lines."""
    source, name = _opened(source, options), text or field
    expected = "table" if text else "json" if field else "lines"
    records = read_records(source, ReadHints(options, expected, [name] if name else [], empty_lines=True))
    setting = "text_field" if field else "text"
    column = _text_column(records, source, name, setting)
    for own, record in _texts(records, source, column, setting):
        yield InputText(own, _columns(records, record), column)


def texts_to_score(
    source: Source,
    options: ReadOptions,
    text: str | None = None,
    field: str | None = None,
    context: str | None = None,
    join_by: Sequence[str] = (),
) -> Iterator[InputText]:
    """As `input_texts`, with each row's context and its place in a longer text. `context` is --context-column."""
    source, name = _opened(source, options), text or field
    named = [each for each in (name, context, *join_by) if each and each not in ("all", "none")]
    expected = "table" if text or (named and not field) else "json" if field else "lines"
    records = read_records(source, ReadHints(options, expected, named, empty_lines=True, keeps_rows=True))
    setting = "text_field" if field else "text"
    may_join = bool(records.columns) and bool(join_by or (records.has_columns and not options.layout))
    # Rows of words come first, since a column named "sentence" may only number or repeat their sentences.
    if may_join and not name and (name := word_column(records)):
        _note(records, source, f"text in column {name!r} ({arg(setting)} names another)")
    column = _text_column(records, source, name, setting, context or "context")
    before = context_column(records, context, [column]) if records.columns else None
    parts = find_parts(records, column, join_by, before) if may_join else None
    for (own, record), part in zip(_texts(records, source, column, setting), parts or repeat(None), strict=False):
        yield InputText(own, _columns(records, record), column, context_of(record, before), part)


def texts_in(records: Records, file: Source, name: str | None, setting: str) -> Iterator[tuple[str, Record]]:
    """`name` is the column that the argument `setting` gave."""
    return _texts(records, file, _text_column(records, file, name, setting), setting)


def _opened(source: Source, options: ReadOptions) -> Source:
    if isinstance(source, str | os.PathLike):
        return TextFile(Path(os.path.expanduser(source)), options.encoding)
    return source


def _columns(records: Records, record: Record) -> dict[str, Any]:
    return {} if records.layout == "lines" else record.fields


def _note(records: Records, file: Source, message: str | Tally) -> None:
    if isinstance(file, TextFile):
        file.note(message)
    elif isinstance(message, str) or message.count:
        note(f"{records.source}: {message}")


def _text_column(records: Records, file: Source, name: str | None, setting: str, context: str = "context") -> str:
    if not (records.has_columns and records.columns):
        return "text"
    [column] = choose_texts(records, [name] if name else [], 1, [find_column(records, context) or ""], setting)
    if not name and column.strip().lower() != "text":
        _note(records, file, f"text in column {column!r} ({arg(setting)} names another)")
    return column


def _texts(records: Records, file: Source, column: str, setting: str) -> Iterator[tuple[str, Record]]:
    empty = Tally("kept", "empty text")
    for record in records:
        text = _text(record, column, setting) if record.fields else ""
        if not text and record.fields and records.has_columns:
            empty.add(record.place.removeprefix(f"{name_of(file)}, "))
        yield text, record
    _note(records, file, empty)


def _text(record: Record, column: str, setting: str) -> str:
    if (key := field_named(record.fields, column)) is None:
        raise DataError(f"{record.place} has no field '{column}', only {', '.join(record.fields)}; give {arg(setting)}")
    value = record.fields[key]
    if value is None or type(value) in (int, float):
        return record.cell(key)
    return (
        value if isinstance(value, str) and value.isascii() else check_text(value, f"{record.place}: the field '{key}'")
    )
