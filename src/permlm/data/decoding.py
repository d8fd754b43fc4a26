"""The one way to read a user's text file: gzipped or not, in any of the usual encodings, with any line ends."""

import codecs
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import charset_normalizer

from permlm.console import say
from permlm.errors import DataError, SettingsError, StorageError
from permlm.text.checks import SURROGATE, check_text

MAX_LINE_CHARS = 100_000_000
_SAMPLE_BYTES = 2**16
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_JSON_SPACE = " \t\r\n"
_NAMES = {"cp1252": "Windows-1252 (cp1252)"}


class SeveralValuesError(DataError):
    """A whole JSON value has more after it, as in JSON Lines."""


@dataclass
class TextFile:
    """A path, or "-" for standard input. It keeps its guess of the encoding, which is announced once."""

    path: Path
    encoding: str | None = None

    def __str__(self) -> str:
        return "standard input" if str(self.path) == "-" else str(self.path)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    def at(self, line: int) -> str:
        return f"{self}, line {line}"

    def lines(self) -> Iterator[str]:
        """Every line, without its end."""
        number = 0
        try:
            with ExitStack() as stack:
                stream = self._open(stack)
                while line := stream.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    # A mark also stands at each joint of files that were concatenated.
                    yield self._checked(line.removesuffix("\n").removeprefix("\ufeff"), number)
        except UnicodeError as error:
            raise DataError(f"{self} is not valid {self.encoding} after line {number}: {error}") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{self} is a damaged gzip file (after line {number}): {error}") from error
        except OSError as error:
            raise StorageError(f"cannot read {self}: {error.strerror}") from error

    def json(self) -> Any:
        return self._parse("\n".join(self.lines()), 1)

    def records(self) -> Iterator[tuple[int, dict[str, Any]]]:
        """The objects of a JSON Lines file, each with its line number."""
        for number, line in enumerate(self.lines(), 1):
            if (record := self.record(line, number)) is not None:
                yield number, record

    def record(self, line: str, number: int) -> dict[str, Any] | None:
        if not line.strip():
            return None
        record = self._parse(line, number)
        DataError.require(isinstance(record, dict), f"{self.at(number)}: expected a JSON object")
        return record

    def _parse(self, text: str, first_line: int) -> Any:
        kind = DataError
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(text, len(text) - len(text.lstrip(_JSON_SPACE)))
            if rest := text[end:].lstrip(_JSON_SPACE):
                kind = SeveralValuesError
                raise json.JSONDecodeError("Extra data", text, len(text) - len(rest))
            return value
        except json.JSONDecodeError as error:
            place = self.at(first_line + error.lineno - 1)
            raise kind(f"{place}, column {error.colno}: not valid JSON: {error.msg}") from error
        except (ValueError, RecursionError) as error:
            raise DataError(f"{self.at(first_line)}: not valid JSON: {error}") from error

    def _open(self, stack: ExitStack) -> io.TextIOWrapper:
        raw: Any = sys.stdin.buffer if str(self.path) == "-" else stack.enter_context(self.path.open("rb"))
        can_rewind = str(self.path) != "-" and raw.seekable()
        raw = io.BufferedReader(raw, _SAMPLE_BYTES)
        stack.callback(raw.detach)
        if raw.peek(2)[:2] == b"\x1f\x8b":
            raw = io.BufferedReader(gzip.GzipFile(fileobj=raw), _SAMPLE_BYTES)
        if self.encoding is None:
            self.encoding = self._guess(raw, can_rewind)
        try:
            # Escaping bad bytes, where raising would do, lets `_checked` name their line.
            stream = io.TextIOWrapper(raw, self.encoding, errors="surrogateescape")
        except LookupError as error:
            raise SettingsError(f"unknown --encoding {self.encoding!r}; try utf-8, gb18030 or cp1252") from error
        stack.callback(stream.detach)
        return stream

    def _guess(self, raw: io.BufferedReader, can_rewind: bool) -> str:
        sample = raw.peek(_SAMPLE_BYTES)
        encoding = next((name for mark, name in _MARKS.items() if sample.startswith(mark)), None)
        if encoding is None:
            DataError.require(b"\0" not in sample, self._binary(1 + sample.split(b"\0")[0].count(b"\n")))
            if can_rewind:
                while (sample := raw.read(_SAMPLE_BYTES) + raw.readline(_SAMPLE_BYTES)) and sample.isascii():
                    pass
                raw.seek(0)
            encoding = self._encoding_of(sample)
        if encoding != "utf-8":
            say(f"{self} is not UTF-8: reading it as {_NAMES.get(encoding, encoding.upper())} (--encoding overrides)")
        return encoding

    def _encoding_of(self, sample: bytes) -> str:
        text = codecs.getincrementaldecoder("utf-8")("surrogateescape").decode(sample, final=len(sample) < 4096)
        n_bad = len(SURROGATE.findall(text))
        n_good = len(text) - len(text.encode("ascii", "ignore")) - n_bad
        if n_bad == 0 or n_good > 2 * n_bad:  # a damaged UTF-8 file is reported, not read as something else
            return "utf-8"
        lines = [line for line in sample.splitlines() if not line.isascii()]
        telling = b"\n".join(lines[:-1] or lines)  # the last one may be cut inside a character
        # Western text has its accents one by one among ASCII letters, and Chinese has long runs of high bytes.
        high = re.findall(rb"[\x80-\xff]+", telling)
        likelier = ["gb18030", "cp1252"] if sum(map(len, high)) >= 1.8 * len(high) else ["cp1252", "gb18030"]
        for candidate in likelier:
            for cut in (telling, telling[:-1]):
                if charset_normalizer.from_bytes(cut, cp_isolation=[candidate], threshold=0.5):
                    return candidate
        raise DataError(f"{self} is not text in UTF-8, GB18030 or Windows-1252; if it is text, give its --encoding")

    def _checked(self, line: str, number: int) -> str:
        if len(line) > MAX_LINE_CHARS:
            raise DataError(f"{self.at(number)} is longer than the limit of {MAX_LINE_CHARS:,} characters")
        if "\0" in line:
            raise DataError(self._binary(number))
        if not line.isascii() and (bad := SURROGATE.search(line)):
            raise DataError(
                f"{self.at(number)}: byte 0x{ord(bad[0]) & 0xFF:02x} is not valid {self.encoding}; "
                "mend the file, or give its --encoding"
            )
        return line

    def _binary(self, line: int) -> str:
        return (
            f"{self.at(line)} has a NUL byte, so this is a binary file and not text "
            "(for UTF-16 without a byte-order mark, give --encoding utf-16-le)"
        )


def field_named(record: dict[str, Any], name: str) -> str | None:
    """The key that is `name`, but for letter case and stray spaces."""
    if name in record:
        return name
    return next((key for key in record if key.strip().lower() == name.strip().lower()), None)


def text_field(record: dict[str, Any], name: str, place: str) -> str:
    key = field_named(record, name)
    if key is None:
        raise DataError(f"{place} has no field '{name}', only {', '.join(record) or 'none'}; give --text-field")
    return check_text(record[key], f"{place}: the field '{key}'")
