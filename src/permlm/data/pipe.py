"""A pipe whose writer may wait for an answer before it sends more, so that nothing can be read ahead."""

import io
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any, TypeVar

T = TypeVar("T")

_BURST_BYTES = 2**20


class LivePipe(io.RawIOBase):
    """It reads whatever has arrived, which is a burst, and knows when all of a burst's lines have been taken."""

    def __init__(self) -> None:
        self.stream: Any = None  # set when the file is opened
        self.n_taken = 0  # lines
        self._burst, self._n_arrived, self._last_lines, self._n_held = io.BytesIO(), 0, range(0), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if size := self._burst.readinto(buffer):
            return size
        data = self.stream.read1(_BURST_BYTES)
        self._burst, self._n_arrived = io.BytesIO(data), self._n_arrived + data.count(b"\n")
        # A burst's last record may be followed by empty lines, which some layouts skip.
        whole = data[: data.rfind(b"\n") + 1]
        self._last_lines = range(self._n_arrived + 1 - whole.count(b"\n", len(whole.rstrip())), self._n_arrived + 1)
        return self._burst.readinto(buffer)

    def bursts(self, items: Iterable[T]) -> Iterator[Iterator[T]]:
        """What is made of the lines, cut wherever the next item might have to be waited for."""
        rest = iter(items)

        def arrived() -> Iterator[T]:
            while (self._n_held or self.n_taken not in self._last_lines) and (item := list(islice(rest, 1))):
                yield from item

        return (chain([first], arrived()) for first in rest)

    def replayed(self, sample: list[T]) -> Iterator[T]:
        """Items that were read ahead. Their lines are taken already, but the burst goes on until the last of them."""
        for number, item in enumerate(sample, 1):
            self._n_held = len(sample) - number
            yield item
