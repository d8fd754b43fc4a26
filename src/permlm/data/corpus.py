"""A corpus: files, folders and globs, read as lines that belong to documents."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from permlm.data.folders import find_files
from permlm.data.reader import Source, known_suffixes, layouts, name_of, read_records
from permlm.data.records import ReadHints
from permlm.data.textfile import TextFile
from permlm.data.texts import text_column, texts_in
from permlm.errors import DataError, SettingsError, StorageError
from permlm.messages import arg, note
from permlm.settings import CorpusOptions
from permlm.storage import digest
from permlm.text.store import Line

_LATER_OPTIONS = ("layout", "header", "quotes")  # hashed only if given, so that stored fingerprints stay valid
_PROSE = {"", ".txt", ".text", ".md", ".rst", ".jsonl", ".ndjson"}


class Corpus:
    def __init__(self, sources: Sequence[Source], options: CorpusOptions, without: "Corpus | None" = None) -> None:
        SettingsError.require(sources, "no corpus was given: name some files, folders or globs")
        self.name = ", ".join(map(name_of, sources[:3])) + (", …" if len(sources) > 3 else "")
        self.options = options
        # A table among text files is usually their index, and so is read only where there are none.
        suffixes = _PROSE.union(layouts()["fasta"].suffixes), known_suffixes()
        names = [source for source in sources if isinstance(source, str)]
        self._in_memory = [list(self._texts(source)) for source in sources if not isinstance(source, str)]
        paths = {path.resolve(): path for source in names for path in find_files(source, *suffixes)}
        for held_out in without.files if without else []:
            if paths.pop(held_out.path.resolve(), None):
                note(f"{held_out} is held out, so it is left out of the training text")
        DataError.require(paths or self._in_memory, f"{self.name} has no files besides those of {arg('valid')}")
        self.files: list[TextFile] = [TextFile(path, options.encoding) for path in paths.values()]

    def __iter__(self) -> Iterator[Line]:
        for texts in chain(self._in_memory, map(self._texts, self.files)):
            # One line is held back, until it is known whether its document goes on.
            held = None
            for text in texts:
                text = text.strip()
                if held:
                    yield Line(held, ends_document=not text)
                held = text
            if held:
                yield Line(held, ends_document=True)

    def fingerprint(self) -> str:
        """Changes with the files' content and with how they are read, but not when they move."""
        try:
            parts = [digest(file.path) for file in self.files]
        except OSError as error:
            raise StorageError(f"cannot read {error.filename}: {error.strerror}") from error
        parts += [hashlib.sha256(ascii(texts).encode()).hexdigest() for texts in self._in_memory]
        reading = [self.options.encoding, self.options.documents or "auto", self.options.text_field or "text"]
        reading += [f"{name}={value}" for name, value in self.options.given().items() if name in _LATER_OPTIONS]
        return hashlib.sha256(repr(parts + reading).encode()).hexdigest()

    def _texts(self, file: Source) -> Iterator[str]:
        """The file's lines, with an empty one wherever a document ends."""
        name = self.options.text_field
        records = read_records(file, ReadHints(self.options, likely_names=[name] if name else []))
        if records.layout != "lines" or not isinstance(file, TextFile):
            for row in texts_in(records, text_column(records, name, "text_field"), "text_field"):
                yield from filter(str.strip, row.text.replace("\r", "\n").split("\n"))
                yield ""
            return
        rule = self.options.documents or "auto"
        if rule == "auto":
            rule = "blank" if _has_inner_empty_line(file.lines()) else "line"
        for line in file.lines():
            if rule == "blank" or line.strip():
                yield line
            if rule == "line":
                yield ""


def _has_inner_empty_line(lines: Iterable[str]) -> bool:
    """Empty lines at the top or the bottom of a file separate nothing."""
    seen_text = seen_gap = False
    for line in lines:
        if line.strip() and seen_gap:
            return True
        seen_gap = seen_text and not line.strip()
        seen_text = seen_text or bool(line.strip())
    return False
