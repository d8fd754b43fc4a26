"""What a cell holds: a number, a class, running text or a list."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Sequence
from typing import Any

from permlm.text.scripts import is_unspaced

_NUMBER = re.compile(r"[-+−]?((\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?|[1-9]\d{0,2}([.,'’ \xa0\u202f]\d{3})+([.,]\d+)?)")
SPREADSHEET_ERROR = re.compile(r"#(N/A|(DIV/0|VALUE|REF|NUM|NULL|SPILL|CALC)!|NAME\?)")


def plain_name(name: str) -> str:
    """A column's name without its letter case, spaces and punctuation."""
    return re.sub(r"[\W_]+", "", name.lower())


def folded(name: str) -> str:
    """A name in a form for comparing, without regard to letter case or Unicode form."""
    return unicodedata.normalize("NFKC", name).casefold()


def spelled(value: Any) -> str:
    """Any value as a cell of a CSV would hold it."""
    if isinstance(value, bool | list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None or value != value else str(value).strip()


def structured(value: Any) -> Any:
    """The list or object that a cell spells in JSON, or as pandas writes it. Any other value stays as it is."""
    if isinstance(value, str) and value[:1] + value[-1:] in ("[]", "{}"):
        for parse in (json.loads, ast.literal_eval):
            try:
                with warnings.catch_warnings(action="ignore"):
                    # NumPy prints no commas, and Python would join its strings into one.
                    return parse(value if parse is json.loads else re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", value))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return value


def distinct(names: Sequence[str]) -> list[str]:
    """Make columns' names unique, ignoring case: a repeated name gets `_N` appended, where N is its column's number."""
    taken, seen, found = {name.lower() for name in names}, set(), []
    for number, name in enumerate(names, 1):
        if name.lower() in seen:
            while name.lower() in taken:
                name += f"_{number}"
            taken.add(name.lower())
        seen.add(name.lower())
        found.append(name)
    return found


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))


def are_numbers(cells: Sequence[str]) -> bool:
    return bool(cells) and all(map(is_number, cells))


def are_classes(cells: Sequence[str]) -> bool:
    """Whether the cells look like class labels: a few short values that repeat."""
    return 0 < len(set(cells)) <= max(2, len(cells) // 2) and sum(map(len, cells)) < 40 * len(cells)


def is_wordy(cell: str) -> bool:
    return " " in cell or len(cell) > 40 or (len(cell) > 3 and is_unspaced(cell[-2]))


def are_texts(cells: Sequence[str]) -> bool:
    n_wordy = sum(is_wordy(cell) and cell[:1] + cell[-1:] not in ("[]", "{}") for cell in cells)
    return 2 * n_wordy > len(cells) and len(set(cells)) > min(2, len(cells) - 1)


def find_words(text: str, words: Sequence[str]) -> list[tuple[int, int]] | None:
    """The start and end of each word in a text that is made of them and of spaces. None for any other text."""
    spans, end = [], 0
    for word in (word or " " for word in words):
        start = text.find(word, end)
        if start < 0 or text[end:start].strip():
            return None
        spans.append((start, end := start + len(word)))
    return None if text[end:].strip() else spans


def join_words(words: Sequence[str]) -> tuple[str, list[tuple[int, int]]]:
    """The words joined into a sentence, and each word's start and end in it."""
    parts: list[str] = []
    spans, length = [], 0
    for word in words:
        space = " " if parts and not (is_unspaced(parts[-1][-1]) or is_unspaced(word[:1])) else ""
        parts.append(space + (word or " "))
        spans.append((length + len(space), length := length + len(parts[-1])))
    return "".join(parts), spans
