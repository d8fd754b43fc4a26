"""JSON Lines, a JSON list of objects, or one object."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

from permlm.data.records import Layout, ReadHints, Record, Records
from permlm.data.textfile import TextFile
from permlm.errors import DataError

_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"[^ \t\r\n]|\Z")
_OPENS_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')


class Json(Layout):
    title = "JSON"
    suffixes = (".json", ".jsonl", ".ndjson")
    precedence = 4

    @staticmethod
    def recognises(file: TextFile, hints: ReadHints) -> bool:
        lines = [line.strip() for line in file.start() if line.strip()]
        if not _OPENS_OBJECT.match("".join(line[:200] for line in lines[:3])):
            return False
        return lines[0][-1] in "[{," or 2 * sum(line[0] + line[-1] in ("{}", "[]") for line in lines) > len(lines)

    @staticmethod
    def read(file: TextFile, hints: ReadHints) -> Records:
        return Records(str(file), _records(file, hints.empty_lines))


def _records(file: TextFile, empty_lines: bool) -> Iterator[Record]:
    """Lines are streamed. A first value that is a list, or runs over several lines, is read with all the rest."""
    lines, is_first = file.lines(), True
    for number, line in enumerate(lines, 1):
        if not (bare := line.strip()):
            if empty_lines and file.suffix != ".json":
                yield Record(file.at(number), {})
        elif is_first and (bare[0] == "[" or (bare[0] == "{" and bare[-1] != "}")):
            yield from _objects(file, "\n".join(chain([line], lines)), number)
        else:
            yield from _objects(file, line, number)
            is_first = False


def _objects(file: TextFile, text: str, line: int) -> Iterator[Record]:
    counted = end = 0
    while (start := _NOT_SPACE.search(text, end).start()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        value, end = _decode(file, text, start, line)
        entries = enumerate(value, 1) if isinstance(value, list) else [(0, value)]
        for number, entry in entries:
            place = f"{file}, record {number}" if number else file.at(line)
            if not isinstance(entry, dict):
                raise DataError(f"{place}: expected a JSON object")
            yield Record(place, entry)


def _decode(file: TextFile, text: str, start: int, line: int) -> tuple[Any, int]:
    try:
        return _DECODER.raw_decode(text, start)
    except json.JSONDecodeError as error:
        place = file.at(line + text.count("\n", start, error.pos))
        raise DataError(f"{place}, column {error.colno}: not valid JSON: {error.msg}") from error
    except (ValueError, RecursionError) as error:
        raise DataError(f"{file.at(line)}: not valid JSON: {error}") from error
