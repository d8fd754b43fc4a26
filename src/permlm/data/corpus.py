"""A corpus: files, folders and globs, read as lines that belong to documents."""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from permlm.console import say
from permlm.data.decoding import TextFile, text_field
from permlm.errors import DataError, SettingsError, StorageError
from permlm.settings import CorpusOptions
from permlm.storage import digest
from permlm.text.store import Line

JSON_LINES = {".jsonl", ".ndjson"}
JSON_SUFFIXES = JSON_LINES | {".json"}  # a .json file that is named outright may hold lines too
_FASTA = {".fasta", ".fa", ".faa", ".fna", ".fas"}
_IN_FOLDERS = {"", ".txt", ".text", ".md", ".rst"} | JSON_LINES | _FASTA
_OUR_FOLDERS = {"run.json", "store.json", "permlm.json"}  # a run inside the corpus folder is not part of the corpus


class Corpus:
    def __init__(self, sources: Sequence[str], options: CorpusOptions, without: "Corpus | None" = None) -> None:
        SettingsError.require(sources, "no corpus was given: name some files, folders or globs")
        self.name = ", ".join(sources[:3]) + (", …" if len(sources) > 3 else "")
        self.options = options
        paths = {path.resolve(): path for source in sources for path in _find(source)}
        for held_out in without.files if without else []:
            if paths.pop(held_out.path.resolve(), None):
                say(f"{held_out} is held out, so it is left out of the training text")
        DataError.require(paths, f"{self.name} has no files besides those of --valid")
        self.files: list[TextFile] = [TextFile(path, options.encoding) for path in paths.values()]

    def __iter__(self) -> Iterator[Line]:
        for file in self.files:
            # One line is held back, until it is known whether its document goes on.
            held = None
            for text in self._texts(file):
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
        reading = [self.options.encoding, self.options.documents or "auto", self.options.text_field or "text"]
        return hashlib.sha256(repr(parts + reading).encode()).hexdigest()

    def _texts(self, file: TextFile) -> Iterator[str]:
        """The file's lines, with an empty one wherever a document ends."""
        if file.suffix in JSON_SUFFIXES:
            for number, record in file.records():
                text = text_field(record, self.options.text_field or "text", file.at(number))
                yield from filter(str.strip, text.replace("\r", "\n").split("\n"))
                yield ""
        elif file.suffix in _FASTA:
            yield from _sequences(file)
        else:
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


def _sequences(file: TextFile) -> Iterator[str]:
    """Each FASTA record is a document of one line."""
    parts: list[str] | None = None
    for number, line in enumerate(map(str.strip, file.lines()), 1):
        if line.startswith(">"):
            yield from ("".join(parts or []), "")
            parts = []
        elif line and not line.startswith(";"):
            if parts is None:
                raise DataError(f"{file.at(number)}: a FASTA record starts with a '>' line")
            parts += line.split()
    yield "".join(parts or [])


def _find(source: str) -> Iterator[Path]:
    path = Path(source).expanduser()
    matches = [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))
    DataError.require(matches, f"{source} does not exist, and matches no file")
    for match in matches:
        if match.is_dir():
            yield from _in_folder(match)
        else:
            DataError.require(
                match.is_file(), f"{match} is not a regular file; a corpus is read twice, so save it first"
            )
            yield match


def _in_folder(folder: Path) -> list[Path]:
    found: list[Path] = []
    skipped: list[Path] = []
    for root, folders, names in os.walk(folder):
        ours = _OUR_FOLDERS.intersection(names)
        folders[:] = [] if ours else sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for path in [] if ours else sorted(Path(root, name) for name in names if not name.startswith(".")):
            (found if TextFile(path).suffix in _IN_FOLDERS and path.is_file() else skipped).append(path)
    kinds = ".txt, .md, .rst, .jsonl or FASTA"
    DataError.require(found, f"{folder} has no text files ({kinds}); files of other kinds must be named one by one")
    if skipped:
        say(f"Passing over {len(skipped)} file(s) in {folder} that are not {kinds}, such as {skipped[0].name}")
    return found
