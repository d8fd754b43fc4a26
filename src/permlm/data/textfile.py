"""The one way to read a user's text file: gzipped or not, in any usual encoding, with any line ends."""

import codecs
import gzip
import io
import shutil
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

from permlm.data.encoding import encoding_of, is_utf8
from permlm.data.pipe import LivePipe
from permlm.errors import DataError, SettingsError, StorageError
from permlm.messages import Tally, arg, note
from permlm.storage import read_bytes
from permlm.text.checks import SURROGATE

T = TypeVar("T")

MAX_LINE_CHARS = 100_000_000
_BUFFER_BYTES = 2**16
_SAMPLE_ITEMS, _SAMPLE_CHARS = 1000, 2_000_000


def sample_of(items: Iterable[T], size: Callable[[T], int]) -> list[T]:
    """The first lines or rows, on which the guesses about a file rest. An iterator goes on after them."""
    sample, total = [], 0
    for item in items:
        sample.append(item)
        total += size(item)
        if len(sample) == _SAMPLE_ITEMS or (total > _SAMPLE_CHARS and len(sample) > 20):
            break
    return sample


class TextFile:
    """A path, or "-" for standard input. However often it is read, it gives each notice once."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self.encoding = path, encoding
        self.live: LivePipe | None = None
        self._said: set[str] = set()
        self._whole: bytes | None = None
        self._start: list[str] | None = None
        self._rest: Iterator[str] | None = None  # of a pipe, which can be read only once

    def __str__(self) -> str:
        return "standard input" if str(self.path) == "-" else str(self.path)

    @property
    def suffix(self) -> str:
        return Path(self.path.name.lower().removesuffix(".gz")).suffix

    @property
    def is_pipe(self) -> bool:
        return self._whole is None and (str(self.path) == "-" or not self.path.is_file())

    def at(self, line: int) -> str:
        return f"{self}, line {line}"

    def note(self, notice: str | Tally) -> None:
        if str(notice) not in self._said and (isinstance(notice, str) or notice.count):
            self._said.add(str(notice))
            note(f"{self}: {notice}")

    def whole(self) -> bytes:
        """The bytes as they are stored. From now on the lines are read from these, so a pipe can be read again."""
        if self._whole is None:
            self._whole = sys.stdin.buffer.read() if str(self.path) == "-" else read_bytes(self.path)
        return self._whole

    def start(self) -> list[str]:
        """The first lines."""
        if self._start is None:
            self._start = sample_of(lines := self._read(), len)
            self._rest = lines if self.is_pipe else None
        return self._start

    def lines(self) -> Iterator[str]:
        """Every line, without its end."""
        return self._read() if self._rest is None else chain(self.start(), self._rest)

    def preview(self) -> Iterable[str]:
        """All the lines that can be read ahead: a whole file, or the start of a pipe."""
        return self.start() if self.is_pipe else self.lines()

    def _read(self) -> Iterator[str]:
        number, nuls = 0, Tally("dropped", "NUL character")
        try:
            with ExitStack() as stack:
                stream = self._open(stack)
                while line := stream.readline(MAX_LINE_CHARS + 1):
                    number += 1
                    # A byte-order mark also stands at each joint of files that were concatenated.
                    line = self._checked(line.removesuffix("\n").removeprefix("\ufeff"), number)
                    if "\0" in line:
                        nuls.add(f"line {number}", line.count("\0"))
                    if self.live:
                        self.live.n_taken = number
                    yield line.replace("\0", "")
        except UnicodeError as error:
            raise DataError(f"{self} is not valid {self.encoding} after line {number}: {error}") from error
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise DataError(f"{self} is a damaged gzip file (after line {number}): {error}") from error
        except OSError as error:
            raise StorageError(f"cannot read {self}: {error.strerror}") from error
        self.note(nuls)

    def _open(self, stack: ExitStack) -> io.TextIOWrapper:
        raw: Any = io.BytesIO(self._whole or b"")
        if self._whole is None:
            raw = sys.stdin.buffer if str(self.path) == "-" else stack.enter_context(self.path.open("rb"))
        if self.live:
            self.live.stream, raw = raw, self.live
        raw = io.BufferedReader(raw, _BUFFER_BYTES)
        stack.callback(_let_go, raw)
        if raw.peek(2)[:2] == b"\x1f\x8b":
            raw = io.BufferedReader(gzip.GzipFile(fileobj=raw), _BUFFER_BYTES)
        if self.is_pipe and not self.encoding:
            if is_utf8(io.BytesIO(raw.peek())):
                self.encoding = "utf-8"
            else:  # detection needs all the data, and a pipe cannot be read twice
                pipe, raw = raw, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
                shutil.copyfileobj(pipe, raw)
        self.encoding = self.encoding or self._detect(raw)
        try:
            # Bad bytes are escaped here, so that `_checked` can raise an error that names their line.
            stream = io.TextIOWrapper(raw, self.encoding, errors="surrogateescape")
        except LookupError as error:
            raise SettingsError(f"unknown {arg('encoding')} {self.encoding!r}; try utf-8, gb18030 or cp1252") from error
        stack.callback(_let_go, stream)
        return stream

    def _detect(self, raw: io.BufferedReader) -> str:
        found = encoding_of(raw)
        raw.seek(0)
        if found is None:
            place = next((self.at(number) for number, line in enumerate(raw, 1) if b"\0" in line), self)
            raise DataError(f"{place}: this looks like a binary file; if it is text, give its {arg('encoding')}")
        if codecs.lookup(found).name in ("ascii", "utf-8", "utf-8-sig"):
            return "utf-8"
        self.note(f"it is not UTF-8, so it is read as {found} ({arg('encoding')} overrides)")
        return found

    def _checked(self, line: str, number: int) -> str:
        if len(line) > MAX_LINE_CHARS:
            raise DataError(f"{self.at(number)} is longer than the limit of {MAX_LINE_CHARS:,} characters")
        if not line.isascii() and (bad := SURROGATE.search(line)):
            raise DataError(
                f"{self.at(number)}: byte 0x{ord(bad[0]) & 0xFF:02x} is not valid {self.encoding}; "
                f"mend the file, or give its {arg('encoding')}"
            )
        return line


def _let_go(wrapper: io.BufferedReader | io.TextIOWrapper) -> None:
    """Detach a wrapper, so that it does not close standard input. It may be closed, if reading stopped early."""
    with suppress(ValueError):
        wrapper.detach()
