"""A project's own names and terms, one a line."""

import os
from pathlib import Path

from permlm.data.textfile import TextFile
from permlm.errors import StorageError

NAME = ".permlm-words.txt"


def word_list_of(document: Path) -> Path:
    """The nearest list in the folders above a document, within its repository; or else where a new one belongs."""
    folders = Path(os.path.abspath(document)).parents  # noqa: PTH100 (a link belongs to the project that holds it)
    found = (folder for folder in folders if os.path.exists(folder / NAME) or os.path.exists(folder / ".git"))
    return next(found, folders[0]) / NAME


def terms_for(document: Path) -> list[str]:
    return list(TextFile(path, "utf-8").lines()) if os.path.exists(path := word_list_of(document)) else []


def add_term(document: Path, term: str) -> None:
    if term not in terms_for(document):
        path = word_list_of(document)
        try:
            is_open = path.exists() and path.read_bytes()[-1:] not in (b"", b"\n")
            with path.open("a", encoding="utf-8") as file:
                file.write("\n" * is_open + term + "\n")
        except OSError as error:
            raise StorageError(f"cannot write {path}: {error.strerror}") from error
