"""One text from each record, for the commands that need no labels."""

from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import Any, NamedTuple

from permlm.data.columns import choose_texts, find_column
from permlm.data.contexts import context_column
from permlm.data.parts import Part, find_parts, word_column
from permlm.data.reader import Source, read_records
from permlm.data.records import ReadHints, Records
from permlm.errors import DataError
from permlm.messages import Tally, arg
from permlm.settings import ReadOptions


class InputText(NamedTuple):
    text: str
    fields: dict[str, Any]  # its columns; none for a line of plain text
    column: str | None = None  # the column that holds the text
    context: str | None = None  # from the row's column of contexts
    part: Part | None = None  # where rows are the parts of texts
    place: str = ""  # its file and line, for messages

    def after(self, context: str | None) -> "InputText":
        """With this context, unless it has its own."""
        return self._replace(context=context) if self.context is None else self


def input_texts(source: Source, options: ReadOptions, name: str | None) -> Iterator[InputText]:
    """For fill, correct and embed. `name` is the column of text, if the user gave it."""
    expected = "table" if name else "lines"
    records = read_records(source, ReadHints(options, expected, [name] if name else [], empty_lines=True))
    yield from texts_in(records, text_column(records, name, "text"), "text")


def texts_to_score(
    source: Source,
    options: ReadOptions,
    name: str | None = None,
    context: str | None = None,
    join_by: Sequence[str] = (),
) -> Iterator[InputText]:
    """As `input_texts`, with each row's context and its place in a longer text. `context` names a column too."""
    named = [each for each in (name, context, *join_by) if each and each not in ("all", "none")]
    expected = "table" if name or named else "lines"
    records = read_records(source, ReadHints(options, expected, named, empty_lines=True, keeps_rows=True))
    may_join = bool(records.columns) and bool(join_by or (records.has_columns and not options.layout))
    # Rows of words come first, since a column named "sentence" may only number or repeat their sentences.
    if may_join and not name and (name := word_column(records)):
        records.note(f"text in column {name!r} ({arg('text')} names another)")
    column = text_column(records, name, "text", context or "context")
    before = context_column(records, context, [column]) if records.columns else None
    parts = find_parts(records, column, join_by, before) if may_join else None
    for row, part in zip(texts_in(records, column, "text", before), parts or repeat(None), strict=False):
        yield row._replace(part=part)


def text_column(records: Records, name: str | None, setting: str, context: str = "context") -> str:
    """`name` is the column that the user gave, through the argument called `setting`."""
    if not (records.has_columns and records.columns):
        return "text"
    [column] = choose_texts(records, [name] if name else [], 1, [find_column(records, context) or ""], setting)
    if not name and column.strip().lower() != "text":
        records.note(f"text in column {column!r} ({arg(setting)} names another)")
    return column


def texts_in(records: Records, column: str, setting: str, context: str | None = None) -> Iterator[InputText]:
    empty = Tally("kept", "empty text")
    for record in records:
        text = record.text(column) if record.fields else ""
        if text is None:
            only = ", ".join(record.fields)
            raise DataError(f"{record.place} has no field '{column}', only {only}; give {arg(setting)}")
        if not text and record.fields and records.has_columns:
            empty.add(record.place.removeprefix(f"{records.source}, "))
        fields = {} if records.layout == "lines" else record.fields
        yield InputText(text, fields, column, None if context is None else record.text(context), place=record.place)
    records.note(empty)
