"""One value or many, wherever the interface takes either."""

import os
from collections.abc import Iterable
from typing import Any

PathLike = str | os.PathLike[str]


def listed(one_or_many: Any) -> list[Any]:
    is_many = isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str)
    return list(one_or_many) if is_many else [one_or_many]


def paths(one_or_many: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(path) for path in listed(one_or_many)]
