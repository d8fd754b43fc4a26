"""An INPUT of texts: one a line, or one a row of JSON Lines, whose other fields travel along."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from permlm.data.corpus import JSON_SUFFIXES
from permlm.data.decoding import TextFile, field_named, text_field
from permlm.text.checks import check_text


@dataclass(frozen=True)
class InputRow:
    text: str
    place: str
    fields: dict[str, Any] = field(default_factory=dict)

    def context(self, default: str) -> str:
        key = field_named(self.fields, "context")
        if key is None or self.fields[key] is None:
            return default
        return check_text(self.fields[key], f"{self.place}: the field '{key}'")


def input_rows(file: TextFile, name: str | None) -> Iterator[InputRow]:
    """A row for every line, empty ones included."""
    is_json = True if name or file.suffix in JSON_SUFFIXES else None if str(file.path) == "-" else False
    for number, line in enumerate(file.lines(), 1):
        if is_json is None and line.strip():  # a pipe has no name to tell by
            is_json = _is_text_record(line)
        if is_json and (record := file.record(line, number)) is not None:
            yield InputRow(text_field(record, name or "text", file.at(number)), file.at(number), record)
        else:
            yield InputRow(line, file.at(number))


def _is_text_record(line: str) -> bool:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return False
    return isinstance(record, dict) and field_named(record, "text") is not None
