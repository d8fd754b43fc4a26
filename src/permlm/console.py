"""Messages for people. They go to standard error, so that standard output holds results only."""

import os
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Self

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_HELD = ContextVar[dict[tuple[str, str], "Tally"] | None]("held", default=None)


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Print a notice, from the first process only when there are several. The work goes on if no one listens."""
    if _is_first_process():
        with suppress(OSError):
            print(printable(message), file=sys.stderr, flush=True)


@dataclass
class Tally:
    """Nothing is dropped or repaired without a count and an example."""

    action: str
    noun: str
    count: int = 0
    example: str = ""

    def add(self, example: str, count: int = 1) -> None:
        self.count, self.example = self.count + count, self.example or example

    def report(self) -> None:
        if (held := _HELD.get()) is not None:
            held.setdefault((self.action, self.noun), Tally(self.action, self.noun)).add(self.example, self.count)
        elif self.count:
            say(str(self))

    def __str__(self) -> str:
        if self.count == 1:
            return f"{self.action} 1 {self.noun}: {self.example}"
        return f"{self.action} {self.count:,} {self.noun}s, such as {self.example}"


def report(action: str, noun: str, cases: list[str]) -> None:
    Tally(action, noun, len(cases), next(iter(cases), "")).report()


@contextmanager
def summed_reports() -> Iterator[None]:
    """Hold back the tallies of many calls, and report each kind once at the end."""
    held: dict[tuple[str, str], Tally] = {}
    token = _HELD.set(held)
    try:
        yield
    finally:
        _HELD.reset(token)
        for tally in held.values():
            tally.report()


def excerpt(text: object, limit: int = 60) -> str:
    """Quote the start of a user's text in a message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "…")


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


class Meter:
    """Progress: a bar on a terminal, one line that changes in a notebook, and elsewhere a plain line now and then."""

    PLAIN_SECONDS, NOTEBOOK_SECONDS = 10, 0.3

    def __init__(self, title: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._title, self._last_line = title, time.monotonic()
        self._bar = None
        self._line: Any = None
        if hasattr(sys.modules.get("IPython") and sys.modules["IPython"].get_ipython(), "kernel"):
            self._line = sys.modules["IPython.display"].display({"text/plain": title}, raw=True, display_id=True)
        elif sys.stderr.isatty() and _is_first_process():
            columns = [TextColumn(title), BarColumn(20), TextColumn("{task.description}", markup=False)]
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._task = self._bar.add_task("", total=None)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def show(self, status: str, fraction: float | None = None) -> None:
        if self._bar:
            self._bar.update(self._task, description=status, completed=fraction, total=None if fraction is None else 1)
        elif fraction == 1 and self._line:
            self._line.update({"text/plain": f"{self._title}: {status}"}, raw=True)
        elif time.monotonic() - self._last_line >= (self.NOTEBOOK_SECONDS if self._line else self.PLAIN_SECONDS):
            self._last_line, line = time.monotonic(), f"{self._title}: {status}"
            self._line.update({"text/plain": line}, raw=True) if self._line else say(line)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
