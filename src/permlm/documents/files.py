"""A document's file: which format it has, and how an edited text becomes its bytes again."""

import codecs
import gzip
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress

from pygments.lexers import TextLexer, find_lexer_class_for_filename

from permlm.data.reader import known_suffixes, layouts
from permlm.data.records import ReadHints
from permlm.data.textfile import TextFile
from permlm.documents.formats import FORMATS, format_named, format_shown
from permlm.errors import DataError, StorageError
from permlm.inference.correction.findings import Edit
from permlm.merging import with_parts
from permlm.messages import arg, either
from permlm.settings import ReadOptions
from permlm.storage import claimed, read_bytes, staged


def format_of(file: TextFile, options: ReadOptions) -> str | None:
    """None for a table, or any other layout of data."""
    if options.layout:
        return options.layout if options.layout in FORMATS else None
    if os.path.isdir(file.path) or file.suffix in known_suffixes():
        return None
    if named := format_named(file.suffix):
        return named
    if file.is_pipe:
        file.whole()  # since it cannot be read again after a look at its start
    if shown := format_shown("\n".join(file.start()) + "\n"):
        file.note(f"it is read as {shown} ({arg('layout', 'text')} reads it as plain text)")
        return shown
    return None if any(layout.recognises(file, ReadHints(options)) for layout in layouts().values()) else "text"


def format_unless_rows(file: TextFile, options: ReadOptions, column: str | None) -> str | None:
    """As `format_of`. But a named column means a table, and a pipe of lines is answered as each line arrives."""
    is_rows = (column and not options.layout) or (file.is_pipe and options.layout == "lines")
    return None if is_rows else format_of(file, options)


def document_format(file: TextFile, options: ReadOptions) -> str:
    """As `format_of`, but data and code are errors, since the file may be about to change."""
    plain = f"{arg('layout', 'text')} reads it as plain text"
    DataError.require(not os.path.isdir(file.path), f"{file} is a folder; name the files in it")
    if not (options.layout or format_named(file.suffix) or file.suffix in known_suffixes()):
        code = find_lexer_class_for_filename(file.path.name)
        if code and code is not TextLexer:
            raise DataError(f"{file} is {code.name} by its name, and permlm cannot find the prose in that; {plain}")
    if (format := format_of(file, options)) is None:
        rows = either("--json", "`correct_file`")
        raise DataError(f"{file} holds data, not a document; {rows} gives its rows, and {plain}")
    return format


class DocumentFile:
    def __init__(self, file: TextFile, format: str) -> None:
        self.path, self.name, self.format, self._stored = file.path, str(file), format, file.whole()
        for _ in file.lines():  # this finds the encoding, and names the line of any bad byte
            pass
        self.is_gzipped = self._stored.startswith(b"\x1f\x8b")
        self.content = gzip.decompress(self._stored) if self.is_gzipped else self._stored
        # The codecs that handle a byte-order mark would write their own, and their own order of bytes.
        self.encoding = codecs.lookup(file.encoding or "utf-8").name.removesuffix("-sig")
        if self.encoding in ("utf-16", "utf-32"):
            self.encoding += "-be" if self.content.startswith("\ufeff".encode(f"{self.encoding}-be")) else "-le"
        whole = self.content.decode(self.encoding)
        self.text = whole.removeprefix("\ufeff")
        self._mark = whole[: len(whole) - len(self.text)]

    def can_write(self, text: str) -> bool:
        return text.encode(self.encoding, "replace").decode(self.encoding) == text

    def edited(self, edits: Iterable[Edit]) -> bytes:
        """The bytes between the edits are copied, since some encodings have two spellings of one character."""
        edits = sorted(edits, key=lambda edit: (edit.start, edit.end))
        parts, done, start, at = [], 0, 0, len(self._mark.encode(self.encoding))
        for edit in edits:
            fits = edit.start >= done and self.text[edit.start : edit.end] == edit.old
            DataError.require(fits, f"{self.name}: the edit of {edit.old!r} overlaps another, or is not of this text")
            DataError.require(self.can_write(edit.new), f"{self.name}: {self.encoding} cannot spell {edit.new!r}")
            at += len(self.text[done : edit.start].encode(self.encoding))
            parts += [self.content[start:at], edit.new.encode(self.encoding)]
            start = at = at + len(edit.old.encode(self.encoding))
            done = edit.end
        content = b"".join(parts) + self.content[start:]
        wanted = self._mark + with_parts(self.text, ((edit.start, edit.end, edit.new) for edit in edits))
        DataError.require(
            content.decode(self.encoding, "replace") == wanted,
            f"{self.name}: a file in {self.encoding} cannot be edited in place; convert it to UTF-8",
        )
        return content

    def replace(self, content: bytes) -> None:
        """Atomically, and only if the file is still as it was read."""
        StorageError.require(self.name != "standard input" and self.path.is_file(), f"{self.name} is not a file")
        if content == self.content:
            return
        StorageError.require(os.access(self.path, os.W_OK), f"cannot write {self.name}: it is read-only")
        stored, status = gzip.compress(content) if self.is_gzipped else content, self.path.stat()
        with claimed(self.path), staged(self.path) as draft:
            draft.touch(0o600)  # the file may be private
            with draft.open("wb") as file:
                file.write(stored)
                file.flush()
                os.fsync(file.fileno())  # the slow step goes before the check below
            for owner in ((-1, status.st_gid), (status.st_uid, -1)):
                with suppress(OSError, AttributeError):  # only root can give a file away, and Windows has no chown
                    os.chown(draft, *owner)
            shutil.copystat(self.path, draft)  # its mode, and any access list
            os.utime(draft)
            if read_bytes(self.path) != self._stored:
                raise StorageError(f"{self.name} has changed since it was read, so it is left as it is; run again")
        self._stored = stored
