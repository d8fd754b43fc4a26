"""Files and folders that are complete or invisible, and JSON files that carry a format version."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from permlm.errors import FormatError, NewerFormatError, PermlmError, SettingsError, StorageError

PARTIAL = ".partial"


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Give a place to write a file or a folder, which takes the name `path` once it is whole and on the disk."""
    path = path.resolve()
    draft = path.with_name(f".{path.name}{PARTIAL}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove(draft)
        yield draft
        for written in [*draft.rglob("*"), draft]:
            _sync(written)
        if path.is_dir() and path.samefile("."):
            # Replacing the working directory would leave the user's shell in a deleted folder.
            for written in draft.iterdir():
                written.replace(path / written.name)
        else:
            if path.is_dir():
                path.rmdir()
            draft.replace(path)
        _sync(path.parent)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def discard(folder: Path) -> None:
    """Remove a folder. It is hidden first, so that it is never seen half deleted."""
    remove(hidden := folder.with_name(f".{folder.name}{PARTIAL}"))
    remove(folder.rename(hidden))


def _sync(path: Path) -> None:
    if path.is_dir() and os.name == "nt":  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def require_unused(path: Path) -> None:
    """Refuse an output path that holds anything, or that cannot be made."""
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise StorageError(f"{path} already holds something else; choose another --out, or remove it")
    parent = next(folder for folder in path.absolute().parents if folder.exists())
    StorageError.require(
        parent.is_dir() and os.access(parent, os.W_OK), f"cannot write {path}: {parent} is not a writable folder"
    )


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error
    FormatError.require(isinstance(content, dict), f"{path} should hold a JSON object")
    return content


def write_json(path: Path, content: dict[str, Any]) -> None:
    with staged(path) as draft:
        draft.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def read_versioned(path: Path, newest: int) -> dict[str, Any]:
    content = read_json(path)
    version = content.get("format_version")
    FormatError.require(
        isinstance(version, int) and version >= 1, f"{path} has no format_version: permlm did not write it"
    )
    NewerFormatError.require(
        content["format_version"] <= newest,
        f"{path} has format version {version}, and this permlm reads up to {newest}: upgrade permlm",
    )
    return content


@contextmanager
def fields_of(path: Path, kind: type[PermlmError] = FormatError) -> Iterator[None]:
    """Blame `path` for a missing or mistyped field met while its content is interpreted."""
    try:
        yield
    except KeyError as error:
        raise kind(f"{path} lacks the field {error}") from error
    except (TypeError, ValueError, AttributeError, SettingsError) as error:
        raise kind(f"{path}: {error}") from error
    except PermlmError as error:
        raise error.at(path) from error


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
