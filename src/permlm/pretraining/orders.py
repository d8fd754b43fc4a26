"""The order in which a training row's targets are predicted: a built-in one, or a function of the user's."""

import hashlib
import pkgutil
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from permlm.errors import SettingsError
from permlm.messages import arg, excerpt
from permlm.settings import suggest

OrderFunction = Callable[[np.ndarray, np.random.Generator], Iterable[int]]


def _outside_in(targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The first, the last, the second, the last but one, and so on."""
    return np.stack([targets, targets[::-1]], axis=1).ravel()[: len(targets)]


BUILT_IN: dict[str, OrderFunction] = {
    "random": lambda targets, rng: rng.permutation(targets),
    "left-to-right": lambda targets, rng: targets,
    "right-to-left": lambda targets, rng: targets[::-1],
    "outside-in": _outside_in,
}
_PROBES = 16  # rows on which a function is tried before training


@dataclass(frozen=True)
class Order:
    name: str
    function: OrderFunction

    @classmethod
    def of(cls, order: str | OrderFunction) -> Self:
        """From a built-in order's name, MODULE:FUNCTION, or the function itself."""
        if isinstance(order, str) and order in BUILT_IN:
            return cls(order, BUILT_IN[order])
        function = _imported(order) if isinstance(order, str) else order
        return cls(getattr(function, "__name__", type(function).__name__), function)

    def __call__(self, targets: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """`targets` are ascending positions."""
        result = self.function(targets.copy(), rng)
        positions = list(result) if isinstance(result, Iterable) else result
        order = np.asarray(positions)
        if order.dtype.kind not in "iu" or order.ndim != 1 or not np.array_equal(np.sort(order), targets):
            raise SettingsError(
                f"the order {self.name} must return each of the positions that it is given once, but for "
                f"{excerpt(str(targets.tolist()))} it returned {excerpt(str(order.tolist()))}"
            )
        return order.astype(np.int64)

    def fingerprint(self, seq_len: int) -> str | None:
        """A hash of what a user's function does, since it can be edited and keep its name.

        None for a built-in order, and for a function whose result does not follow from its arguments.
        """
        if self.function in BUILT_IN.values():
            return None
        first, second = self._probe(seq_len), self._probe(seq_len)
        return first if first == second else None

    def _probe(self, seq_len: int) -> str:
        checksum = hashlib.sha256()
        for row in range(_PROBES):
            rng, count = np.random.default_rng(row), 1 + (seq_len - 2) * row // _PROBES
            targets = np.sort(rng.permutation(np.arange(1, seq_len))[:count])
            checksum.update(str(self(targets, rng).tolist()).encode())
        return checksum.hexdigest()


def _imported(name: str) -> OrderFunction:
    if ":" not in name:
        known = f"{', '.join(BUILT_IN)}, or MODULE:FUNCTION"
        raise SettingsError(f"{arg('order')} must be one of {known}, not {name!r}{suggest(name, BUILT_IN)}")
    sys.path.insert(0, folder := str(Path.cwd()))  # `python` looks here, but an installed command does not
    try:
        function = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise SettingsError(f"cannot import {arg('order', name)}: {error}. For f in mine.py, give mine:f") from error
    finally:
        sys.path.remove(folder)
    SettingsError.require(callable(function), f"{arg('order', name)} is not a function")
    return function
