"""Progress: a bar on a terminal, one line that changes in a notebook, and elsewhere a message now and then."""

import logging
import sys
import time
from typing import Any, Self

from permlm.messages import is_routed, is_wanted, say


class Meter:
    PLAIN_SECONDS, NOTEBOOK_SECONDS = 10, 0.3

    def __init__(self, title: str) -> None:
        self._title, self._last_line = title, time.monotonic()
        self._bar = None
        self._line: Any = None
        in_notebook = hasattr(sys.modules.get("IPython") and sys.modules["IPython"].get_ipython(), "kernel")
        if is_wanted(logging.INFO) and in_notebook:
            self._line = sys.modules["IPython.display"].display({"text/plain": title}, raw=True, display_id=True)
        elif is_wanted(logging.INFO) and sys.stderr.isatty() and not is_routed():
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TextColumn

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
