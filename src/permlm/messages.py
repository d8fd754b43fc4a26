"""Messages for people, in three kinds: `say` for progress, `note` for a guess or a cut, `warn` for a doubtful result.

A Python program gets them through `logging` and `warnings`. The command line prints them to standard error, so that
standard output holds results only. A message names an argument through `arg`, which spells it for either reader.
"""

import logging
import os
import re
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass

from permlm.errors import PermlmWarning

ON_COMMAND_LINE = ContextVar("on_command_line", default=False)
_LOGGER = logging.getLogger("permlm")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_HELD = ContextVar[dict[tuple[str, str], "Tally"] | None]("held", default=None)
_COLLECTED = ContextVar[list[str] | None]("collected", default=None)


def either(on_command_line: str, in_python: str) -> str:
    return on_command_line if ON_COMMAND_LINE.get() else in_python


def arg(name: str, value: object = None) -> str:
    """As its reader would type it: --top-k or `top_k`, --top-k 3 or `top_k=3`, --no-end or `end=False`."""
    flag = ("--no-" if value is False else "--") + name.replace("_", "-")
    if value is None:
        return either(flag, f"`{name}`")
    typed = '""' if value == "" else value
    return either(flag if isinstance(value, bool) else f"{flag} {typed}", f"`{name}={value!r}`")


def say(message: str, level: int = logging.INFO) -> None:
    """Tell what is being done, or was done. The work goes on if standard error is closed."""
    if level >= logging.WARNING and (notices := _COLLECTED.get()) is not None:
        notices.append(message)
    elif is_wanted(level) and is_routed():
        _LOGGER.log(level, printable(message))
    elif is_wanted(level):
        with suppress(OSError):
            print(printable(message), file=sys.stderr, flush=True)


def note(message: str) -> None:
    """Tell what permlm guessed, skipped, repaired or cut."""
    say(message, logging.WARNING)


def warn(message: str) -> None:
    """Tell that a result is probably not what the user wants. Python shows the line that called permlm."""
    if ON_COMMAND_LINE.get() or _COLLECTED.get() is not None:
        note(f"Warning: {message}")
    elif _is_first_process():
        modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_stack(sys._getframe())]
        outermost = max(depth for depth, name in enumerate(modules, 1) if name.startswith("permlm."))
        warnings.warn(printable(message), PermlmWarning, stacklevel=outermost + 1)


def is_wanted(level: int) -> bool:
    """Until the program gives our logger a level, progress counts as a notice, since logging would hide it."""
    is_shown = _is_first_process() and _COLLECTED.get() is None
    return is_shown and _LOGGER.isEnabledFor(level if _LOGGER.level else logging.WARNING)


@contextmanager
def collected_notices() -> Iterator[list[str]]:
    """Print and log nothing in this block, since a message may quote text. Notices and warnings go to the list."""
    notices: list[str] = []
    token = _COLLECTED.set(notices)
    try:
        yield notices
    finally:
        _COLLECTED.reset(token)


def is_routed() -> bool:
    """Whether the program has set up logging, which then decides what is shown, and where."""
    return _LOGGER.hasHandlers() and not ON_COMMAND_LINE.get()


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def excerpt(text: object, limit: int = 60) -> str:
    """Quote the start of a user's text in a message."""
    text = str(text)
    return repr(text if len(text) <= limit else text[:limit] + "…")


def listing(names: Sequence[str], limit: int = 20) -> str:
    """Quote the first of some columns or labels in a message."""
    return ", ".join(map(excerpt, names[:limit])) + (", …" if len(names) > limit else "")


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
            note(str(self))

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
