"""Which encoding a file has: UTF-8 unless it clearly is not, and then the one that chardet finds."""

import codecs
import re
from functools import partial
from typing import IO

import chardet

_LONE_BAD_BYTE = re.compile("\ufffd(?<![^\0-\x7f].)(?![^\0-\x7f])")  # with ASCII on both sides


def encoding_of(stream: IO[bytes]) -> str | None:
    """None for a binary file."""
    stream.seek(0)
    if is_utf8(stream):
        return "utf-8"
    stream.seek(0)
    data = stream.read(2**24) + stream.readline(2**16)
    if b"\0" not in data:  # so it is not UTF-16, whose characters this could split
        # Among lines of ASCII, chardet takes a few of GBK for cp1252.
        data = b"".join(line for line in data.splitlines(keepends=True) if not line.isascii())
    return chardet.detect(data, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]


def is_utf8(stream: IO[bytes]) -> bool:
    """Whether it is UTF-8, or would be but for some damaged bytes, which would mislead chardet.

    Other encodings spell characters of UTF-8 only by chance. GBK, whose bytes come in runs, does so once for about four
    bad bytes. cp1252 and UTF-16, whose bad bytes and NULs stand alone between ASCII letters, hardly ever do.
    """
    n_valid = n_in_runs = n_alone = 0
    for text in codecs.iterdecode(iter(partial(stream.read, 2**16), b""), "utf-8", errors="replace"):
        if text.startswith("\ufeff"):
            return True
        n_bad, n_lone_bad = text.count("\ufffd"), len(_LONE_BAD_BYTE.findall(text))
        n_valid += len(text) - len(text.encode("ascii", errors="ignore")) - n_bad
        n_in_runs += n_bad - n_lone_bad
        n_alone += n_lone_bad + text.count("\0")
    return n_valid >= n_in_runs + n_alone / 10
