"""One value or many, wherever the interface takes either."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from permlm.data.reader import Source
from permlm.data.texts import input_texts
from permlm.errors import SettingsError
from permlm.settings import ReadOptions
from permlm.text.checks import check_text

PathLike = str | os.PathLike[str]
RowsInMemory = Iterable[Mapping[str, Any]]  # or a DataFrame


class Texts(list[dict[str, str]]):
    """Strings as a corpus, with one document each. A plain list of strings would mean paths.

    Args:
        texts: The documents.

    Example:
        >>> lm.evaluate(permlm.Texts(["The cat drinks milk."] * 20))["n_tokens"] > 100
        True
    """

    def __init__(self, texts: Iterable[str]) -> None:
        super().__init__({"text": check_text(text, "a text")} for text in listed(texts))


def listed(one_or_many: Any) -> list[Any]:
    if hasattr(one_or_many, "columns") and hasattr(one_or_many, "iloc"):  # a DataFrame would give its columns' names
        return one_or_many.to_dict("records")
    is_many = isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str)
    return list(one_or_many) if is_many else [one_or_many]


def taken(options: dict[str, Any], *names: str) -> dict[str, Any]:
    """Those of the names that were given. They are taken out of `options`."""
    return {name: options.pop(name) for name in names if name in options}


def paths(one_or_many: Any) -> list[str]:
    many = listed(one_or_many)
    is_paths = all(isinstance(path, str | os.PathLike) for path in many)
    SettingsError.require(is_paths, "expected a path, several paths, or rows in memory")
    return [os.fspath(path) for path in many]


def sources(data: PathLike | Iterable[PathLike] | RowsInMemory) -> list[Source]:
    """Each path; or, as one source, rows in memory."""
    if hasattr(data, "iloc") and not hasattr(data, "columns"):  # one column of a DataFrame
        many = listed(data)
        return [many if are_rows(many) else Texts(many)]
    if isinstance(data, Texts) or hasattr(data, "iloc") or hasattr(data, "features"):
        return [data]  # type: ignore[list-item]
    many = listed(data)
    return [many] if are_rows(many) else list(paths(many))


def source(data: PathLike | RowsInMemory) -> Source:
    found = sources(data)
    SettingsError.require(len(found) == 1, "expected one path, or rows in memory; give strings as permlm.Texts")
    return found[0]


def are_rows(many: list[Any]) -> bool:
    return bool(many) and isinstance(many[0], Mapping)


def texts_given(texts: Any) -> list[str]:
    """Strings; or rows in memory, whose column of text is found as in a file."""
    many = listed(texts)
    return [row.text for row in input_texts(many, ReadOptions(), None)] if are_rows(many) else many
