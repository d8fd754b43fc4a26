"""One value or many, wherever the interface takes either."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from permlm.data.reader import Source
from permlm.errors import SettingsError

PathLike = str | os.PathLike[str]
RowsInMemory = Iterable[Mapping[str, Any]]  # or a DataFrame


def listed(one_or_many: Any) -> list[Any]:
    is_many = isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str)
    return list(one_or_many) if is_many else [one_or_many]


def paths(one_or_many: Any) -> list[str]:
    many = listed(one_or_many)
    SettingsError.require(all(isinstance(path, str | os.PathLike) for path in many), "expected a path, or several")
    return [os.fspath(path) for path in many]


def sources(data: PathLike | Iterable[PathLike] | RowsInMemory) -> list[Source]:
    """Each path; or, as one source, rows in memory."""
    if hasattr(data, "iloc") or hasattr(data, "features"):
        return [data]  # type: ignore[list-item]
    many = listed(data)
    return [many] if many and isinstance(many[0], Mapping) else list(paths(many))
