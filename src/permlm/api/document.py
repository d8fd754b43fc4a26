"""A corrected document: its findings, its lines, and the ways to put the edits into its file."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import pairwise, tee

from permlm.api.files import Row
from permlm.documents.files import DocumentFile
from permlm.documents.patch import patch
from permlm.documents.proofreader import Findings, joined
from permlm.documents.wordlist import add_term
from permlm.errors import DataError
from permlm.inference.correction.findings import Correction, Edit
from permlm.notebook import results_html
from permlm.text.checks import check_text


class Document(Iterator[Row[Correction]]):
    """What `correct_document` gives. `text`, `corrected`, `edits` and `suggestions` are those of the whole file.

    It is also an iterator, with a row for each line, whose offsets count from the start of that line.
    """

    def __init__(self, file: DocumentFile, found: Iterable[Findings]) -> None:
        self.name, self.text = file.name, file.text
        self._file, (self._found, for_rows) = file, tee(found)
        self._starts = [0, *(end.end() for end in re.finditer(r"\r\n?|\n", self.text))]
        self._rows = (Row(line.text, {}, line, "text") for line in self._lines(for_rows))

    @cached_property
    def _whole(self) -> Correction:
        return joined(self.text, list(copy(self._found)))

    @property
    def corrected(self) -> str:
        return self._whole.corrected

    @property
    def edits(self) -> list[Edit]:
        return self._whole.edits

    @property
    def suggestions(self) -> list[Edit]:
        return self._whole.suggestions

    def __next__(self) -> Row[Correction]:
        return next(self._rows)

    def place(self, edit: Edit) -> tuple[int, int]:
        """The line and the column of a finding, in characters from 1.

        Args:
            edit: One of `edits` or `suggestions`.

        Example:
            >>> document = lm.correct_document("notes.md", caution=-5)
            >>> document.place(document.edits[0])
            (3, 18)
        """
        line = bisect_right(self._starts, edit.start)
        return line, edit.start - self._starts[line - 1] + 1

    def to_bytes(self, edits: Iterable[Edit] | None = None) -> bytes:
        """The corrected file, in which every byte outside an edit is as it was.

        Args:
            edits: The findings to make. By default `edits`.

        Example:
            >>> lm.correct_document("notes.md", caution=-5).to_bytes().splitlines()[2]
            b'The *cat* drinks milk.'
        """
        return self._file.edited(self.edits if edits is None else edits)

    def diff(self, edits: Iterable[Edit] | None = None) -> bytes:
        """A patch that `git apply` takes in the working directory. It is empty if nothing changes.

        Args:
            edits: As for `to_bytes`.

        Example:
            >>> lm.correct_document("notes.md", caution=-5).diff().splitlines()[-1]
            b'+The *cat* drinks milk.'
        """
        is_binary = self._file.is_gzipped or self._file.encoding.startswith(("utf-16", "utf-32"))
        DataError.require(not is_binary, f"{self.name} is gzipped or in UTF-16 or UTF-32, so git takes it for binary")
        return patch(self._file.path, self._file.content, self.to_bytes(edits))

    def write(self, edits: Iterable[Edit] | None = None) -> None:
        """Replace the file atomically. If it has changed since it was read, that is an error, and it is left alone.

        Args:
            edits: As for `to_bytes`.

        Example:
            >>> document = lm.correct_document("notes.md")
            >>> document.write(edit for edit in document.edits if edit.gain > 100)
        """
        self._file.replace(self.to_bytes(edits))

    def protect(self, term: str) -> None:
        """Add a term to the project's word list, so that later calls leave it alone.

        Args:
            term: A name, a word or a phrase.

        Example:
            >>> lm.correct_document("notes.md").protect("Tibbles")
        """
        add_term(self._file.path, " ".join(check_text(term, "a term").split()))

    def _lines(self, found: Iterator[Findings]) -> Iterator[Correction]:
        """A line is given once a paragraph that starts after it has come."""
        waiting, reached = defaultdict[int, Findings](lambda: Findings(0, 0, [], [])), 0
        for number, (start, end) in enumerate(pairwise([*self._starts, len(self.text)]), 1):
            while reached < end and (own := next(found, None)):
                reached = own.start
                for level in ("edits", "suggestions"):
                    for edit in getattr(own, level):
                        line, column = self.place(edit)
                        in_line = replace(edit, start=column - 1, end=column - 1 + len(edit.old))
                        getattr(waiting[line], level).append(in_line)
            if start < end:
                yield joined(self.text[start:end].rstrip("\r\n"), [waiting.pop(number)] if number in waiting else [])

    def _repr_html_(self) -> str:
        lines = enumerate(self._lines(copy(self._found)), 1)
        return results_html([Row(x.text, {"line": number}, x) for number, x in lines if x.edits or x.suggestions])
