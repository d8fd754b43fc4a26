"""A file whose tensors are read one at a time, perhaps long after the model was loaded."""

import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from threading import RLock
from typing import Any

import safetensors
from torch import Tensor

from permlm.engine.weights import require_finite
from permlm.errors import FormatError
from permlm.lazy import LazyTensor

Opener = Callable[[Path], AbstractContextManager[Any]]


class WeightFile:
    """It is read, not mapped, and never after it has changed: a model must not change when its file does.

    An open file outlasts its name, as when a run saves anew. On Windows it would keep that run from saving, so there
    it is opened for each tensor.
    """

    def __init__(self, path: Path, opener: Opener | None = None, stays_open: bool = os.name != "nt") -> None:
        self.path, self._place, self._status = path, path.absolute(), path.stat()
        self._opener, self._stays_open = opener or partial(Path.open, mode="rb"), stays_open
        self._content: Any = None
        self._closing, self._lock = ExitStack(), RLock()
        weakref.finalize(self, self._closing.close)

    def lazy(self, name: str, like: Tensor, read: Callable[[Any], Tensor]) -> LazyTensor:
        """`read` is given what the opener gave."""
        return LazyTensor(like, partial(self.read, name, read))

    def read(self, name: str, read: Callable[[Any], Tensor]) -> Tensor:
        with self.opened() as content:
            tensor = read(content)
        return require_finite(tensor, name, self.path)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        with self._lock, ExitStack() as closing:
            try:
                if self._stays_open and self._content is None:
                    self._content = self._closing.enter_context(self._opener(self._place))
                yield self._content or closing.enter_context(self._opener(self._place))
            except (safetensors.SafetensorError, OSError) as error:
                raise FormatError(f"{self.path} is truncated or corrupt: {error}") from error
            finally:
                self._require_unchanged()

    def _require_unchanged(self) -> None:
        was, now = self._status, self._place.stat() if os.path.exists(self._place) else None
        if now and os.path.samestat(was, now):
            is_same = (now.st_size, now.st_mtime_ns) == (was.st_size, was.st_mtime_ns)
        else:
            is_same = self._content is not None
        FormatError.require(
            is_same, f"{self.path} has changed since the model was loaded, and its float32 weights were only there"
        )
