"""Putting results into what the user gave: new parts into a text, and a row's columns beside its result."""

from collections.abc import Callable, Iterable
from typing import Any


def with_parts(text: str, parts: Iterable[tuple[int, int, str]], plain: Callable[[str], str] = str) -> str:
    """The text with some spans replaced, in their order. What lies between them goes through `plain`."""
    pieces, done = [], 0
    for start, end, new in parts:
        pieces += [plain(text[done:start]), new]
        done = end
    return "".join(pieces) + plain(text[done:])


def input_columns(fields: dict[str, Any], result: dict[str, Any], text_column: str | None = None) -> dict[str, Any]:
    """A row's columns, to stand beside its result. A name that is taken gets `input_` before it, until it is free.

    `text_column` is where the result's `text` came from. If it has that name too, it need not stand twice.
    """
    columns: dict[str, Any] = {}
    for name, value in fields.items():
        free = name
        if name in result and not (name == text_column == "text" and value == result[name]):
            while free in result or free in fields or free in columns:
                free = f"input_{free}"
        columns[free] = value
    return columns
