"""Messages for people. They go to standard error, so that standard output holds results only."""

import os
import re
import sys
import time
from typing import Self

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(message: str) -> None:
    """Print a notice, from the first process only when there are several."""
    if _is_first_process():
        print(printable(message), file=sys.stderr, flush=True)


def report(action: str, noun: str, cases: list[str]) -> None:
    """Nothing is dropped or repaired without a count and an example."""
    if cases:
        say(
            f"{action} 1 {noun}: {cases[0]}"
            if len(cases) == 1
            else f"{action} {len(cases):,} {noun}s, such as {cases[0]}"
        )


def excerpt(text: object, limit: int = 60) -> str:
    """Quote the start of a user's text in a message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "…")


class Meter:
    """Progress: a bar on a terminal, and elsewhere a plain line now and then."""

    PLAIN_SECONDS = 10

    def __init__(self, title: str) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        self._title, self._last_line = title, time.monotonic()
        self._bar = None
        if sys.stderr.isatty() and _is_first_process():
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
        elif time.monotonic() - self._last_line >= self.PLAIN_SECONDS:
            self._last_line = time.monotonic()
            say(f"{self._title}: {status}")


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
