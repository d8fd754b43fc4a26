"""Reading another library's settings strictly: one that permlm ignores is refused, unless known to be harmless."""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from permlm.errors import UnsupportedError

_LONGEST_VALUE = 60  # characters, in a message


class StrictSettings(Mapping[str, Any]):
    """It remembers which keys were looked up. A reader that looks one up must follow it or refuse it."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values, self._unread = values, set(values)

    def __getitem__(self, key: str) -> Any:
        self._unread.discard(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def unfollowed(self, harmless: str = "", neutral: Mapping[str, Any] | None = None) -> list[str]:
        """`key = value` for each setting that was never looked up and may change a result.

        `harmless` lists keys, with * as a wildcard, and `neutral` has the one value at which each of its keys does
        nothing. Nulls, and keys that start with _, are always ignored.
        """
        return [
            f"{key} = {_brief(value)}"
            for key, value in self._values.items()
            if key in self._unread
            and value not in (None, (neutral or {}).get(key))
            and not matches(key, f"_* {harmless}")
        ]


def matches(name: str, patterns: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns.split())


def refuse(unfollowed: list[str]) -> None:
    UnsupportedError.require(
        not unfollowed,
        f"permlm does not follow {', '.join(unfollowed)}, so its results could be wrong. "
        "If you know that a setting changes no result, remove it from a copy of the model's folder",
    )


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
