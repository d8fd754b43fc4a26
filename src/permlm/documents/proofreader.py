"""Correcting texts and documents: their prose goes to the corrector, and its findings come back to what was typed."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, tee

import regex

from permlm.documents.files import DocumentFile
from permlm.documents.formats import FORMATS, format_shown
from permlm.documents.paragraph import Paragraph, paragraphs
from permlm.errors import DataError
from permlm.inference.correction.findings import Correction, Edit, Prose
from permlm.merging import with_parts
from permlm.messages import printable
from permlm.progress import Meter
from permlm.text.checks import check_text

_LONE_RETURN = regex.compile(r"\r(?!\n)")


@dataclass(frozen=True)
class Findings:
    """Those of one paragraph. All offsets count characters from the start of the whole text, with its markup."""

    start: int
    end: int
    edits: list[Edit]
    suggestions: list[Edit]


@dataclass(frozen=True)
class Proofreader:
    corrector: Callable[[str], Callable[[Iterable[Prose]], Iterator[Correction]]]  # for the paragraphs of a document

    def texts(self, texts: Iterable[str], format: str | None = None) -> Iterator[Correction]:
        """Each is a document of its own. Those of one paragraph are corrected in batches."""
        read = ((text, list(_paragraphs(text, format))) for text in texts)
        for document, group in groupby(read, lambda each: each[0] if len(each[1]) > 1 else ""):
            ahead, behind = tee(group)
            found = self.corrector(document)(paragraph.prose for _, own in ahead for paragraph in own)
            for text, own in behind:
                yield joined(text, [_findings(paragraph, next(found)) for paragraph in own])
            next(found, None)  # the corrector gives its notices at its end

    def stream(self, text: str, format: str | None) -> Iterator[Findings]:
        """The corrector gets one paragraph at a time, so that none waits for later ones."""
        read, corrector = _paragraphs(text, format), self.corrector(text)
        return (_findings(paragraph, found) for paragraph in read for found in list(corrector([paragraph.prose])))

    def file(self, file: DocumentFile) -> Iterator[Findings]:
        try:
            ahead, behind = tee(_paragraphs(file.text, file.format))
        except DataError as error:
            raise error.at(file.name) from error
        found = zip(behind, self.corrector(file.text)(paragraph.prose for paragraph in ahead), strict=True)
        return _with_progress((_findings(*each, file.can_write) for each in found), file)


def joined(text: str, found: list[Findings]) -> Correction:
    edits = sorted((edit for own in found for edit in own.edits), key=_place)
    suggestions = sorted((edit for own in found for edit in own.suggestions), key=_place)
    return Correction(text, with_parts(text, ((x.start, x.end, x.new) for x in edits)), edits, suggestions)


def _paragraphs(text: str, format: str | None) -> Iterator[Paragraph]:
    lines = _LONE_RETURN.sub("\n", check_text(text, "a text"))
    return paragraphs(text, FORMATS[format or format_shown(lines) or "text"].pieces(lines))


def _findings(paragraph: Paragraph, found: Correction, can_write: Callable[[str], bool] = lambda _: True) -> Findings:
    """An edit that cannot be made in the source becomes a suggestion."""
    edits, suggestions = list[Edit](), list(filter(None, map(paragraph.in_source, found.suggestions)))
    for edit in sorted(filter(None, map(paragraph.in_source, found.edits)), key=_place):
        is_made = edit.new != edit.old and can_write(edit.new) and not (edits and edit.start < edits[-1].end)
        (edits if is_made else suggestions).append(edit)
    return Findings(paragraph.start, paragraph.end, edits, sorted(suggestions, key=_place))


def _with_progress(found: Iterator[Findings], file: DocumentFile) -> Iterator[Findings]:
    meter, name, done = Meter("Correcting"), printable(file.name), 0.0
    while True:
        with meter:  # the bar is gone while the caller prints
            own = next(found, None)
            done = max(done, own.end / len(file.text)) if own else 1
            meter.show(f"{name}, {done:.0%}", done)
        if own is None:
            return
        yield own


def _place(edit: Edit) -> tuple[int, int]:
    return edit.start, edit.end
