"""A unified diff of two files with equally many lines. Pairing the lines takes linear time, which difflib does not."""

import io
import os
import re
from pathlib import Path

_CONTEXT = 3


def patch(path: Path, old: bytes, new: bytes) -> bytes:
    """It names the file from the working directory. A symbolic link is followed, since git would refuse it."""
    pairs = list(zip(io.BytesIO(old), io.BytesIO(new), strict=True))
    hunks: list[range] = []
    for number in (number for number, (before, after) in enumerate(pairs) if before != after):
        start = hunks.pop().start if hunks and number - _CONTEXT <= hunks[-1].stop else max(0, number - _CONTEXT)
        hunks.append(range(start, min(len(pairs), number + _CONTEXT + 1)))
    name = os.fsencode(Path(os.path.relpath(path.resolve())).as_posix())
    lines = [b"--- " + _quoted(b"a/" + name), b"+++ " + _quoted(b"b/" + name)] if hunks else []
    for hunk in hunks:
        lines.append(b"@@ -%d,%d +%d,%d @@\n" % ((hunk.start + 1, len(hunk)) * 2))
        for before, after in pairs[hunk.start : hunk.stop]:
            lines += [b" " + before] if before == after else [b"-" + before, b"+" + after]
    return b"".join(line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n" for line in lines)


def _quoted(name: bytes) -> bytes:
    """As git writes a name: odd bytes in octal, and a tab after a name with a space."""
    escaped = re.sub(rb'[^ -~]|["\\]', lambda found: b"\\%03o" % found[0][0], name)
    return (name if escaped == name else b'"%s"' % escaped) + b"\t" * (b" " in name) + b"\n"
