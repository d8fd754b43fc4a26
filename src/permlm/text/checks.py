"""Checking a string before a tokenizer gets it."""

import re
from typing import Any

from permlm.errors import DataError

SURROGATE = re.compile("[\ud800-\udfff]")  # also what an undecodable byte is escaped as


def check_text(text: Any, place: str) -> str:
    """Refuse what no tokenizer can take: something that is not a string, or half of a surrogate pair."""
    if not isinstance(text, str):
        raise DataError(f"{place} should be a string, not {'null' if text is None else type(text).__name__}")
    if not text.isascii() and (bad := SURROGATE.search(text)):
        raise DataError(f"{place} has the lone surrogate {bad[0]!a}, which is not a character")
    return text
