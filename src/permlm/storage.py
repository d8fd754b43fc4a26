"""Writing files and folders atomically, and JSON files that carry a format version."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from permlm.errors import FormatError, NewerFormatError, PermlmError, SettingsError, StorageError
from permlm.messages import either

PARTIAL = ".partial"
_LOCK = ".lock"
# Inside an output folder that exists already: the draft, and the names of the files that are being moved out of it.
_DRAFT, _MOVING = f".permlm{PARTIAL}", ".permlm.moving"
_CANNOT_SYNC = {errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM}


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Give a place to write a file or a folder, which appears at `path` once it is whole and on the disk.

    An empty folder is filled, not replaced: it may be a mount point, the working directory, or in a read-only parent.
    """
    path = path.resolve()
    try:
        with (_filling if os.path.isdir(path) else _replacing)(path) as draft:
            yield draft
            for written in [*draft.rglob("*"), draft]:
                _sync(written)
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _replacing(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft := path.with_name(f".{path.name}{PARTIAL}"))
    try:
        yield draft
        draft.replace(path)
        _sync(path.parent)
    finally:
        remove(draft)


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    """Files cannot all move at once, so a list of them is written first. While it exists, they count as unfinished."""
    require_unused(folder)
    _remove_unfinished(folder)
    try:
        yield (draft := folder / _DRAFT)
        if not draft.is_dir():
            raise _folder_for_file(folder)
        require_unused(folder)
        # The largest file goes last, so that a folder which is half filled has no weights and does not open.
        files = sorted(draft.iterdir(), key=lambda file: file.stat().st_size)
        (folder / _MOVING).write_bytes(b"\0".join(os.fsencode(file.name) for file in files))
        _sync(folder / _MOVING)
        for file in files:
            file.replace(folder / file.name)
        draft.rmdir()
        _sync(folder)
        (folder / _MOVING).unlink()
        _sync(folder)
    finally:
        _remove_unfinished(folder)


def _unfinished(folder: Path) -> list[Path]:
    """The files that an unfinished or killed command has put in `folder`. The list of moved files comes last."""
    listed = (folder / _MOVING).read_bytes().split(b"\0") if os.path.isfile(folder / _MOVING) else []
    return [*(file for file in folder.iterdir() if os.fsencode(file.name) in listed), folder / _DRAFT, folder / _MOVING]


def _remove_unfinished(folder: Path) -> None:
    for path in _unfinished(folder):
        remove(path)


@contextmanager
def claimed(path: Path) -> Iterator[None]:
    """Lock an output path against other commands. If this command is killed, the system frees the lock."""
    resolved = path.resolve()
    is_folder = os.path.isdir(resolved)
    lock = filelock.FileLock(resolved / _LOCK if is_folder else resolved.with_name(f".{resolved.name}{_LOCK}"))
    try:
        resolved.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
        if is_folder:
            _remove_unfinished(resolved)
    except filelock.Timeout as error:
        out = either("--out", "path")
        raise StorageError(f"another command is writing {path}; wait for it, or choose another {out}") from error
    except OSError as error:
        raise StorageError(f"cannot write {path}: {error.strerror or error}") from error
    try:
        yield
    finally:
        with suppress(OSError):  # Windows cannot remove an open file, and its lock removes itself
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def new_output(path: Path) -> Iterator[Path]:
    """`staged`, for a path that the user chose: it replaces nothing, and one command alone can write it."""
    require_unused(path)
    with claimed(path):
        require_unused(path)  # another command may have finished just now
        with staged(path) as draft:
            yield draft


def remove(path: Path) -> None:
    if os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    elif os.path.exists(path):
        path.unlink()


def discard(folder: Path) -> None:
    """Remove a folder. It is hidden first, so that it is never seen half deleted."""
    remove(hidden := folder.with_name(f".{folder.name}{PARTIAL}"))
    remove(folder.rename(hidden))


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Windows, and some network and container file systems, cannot sync a folder.
        if not path.is_dir() or error.errno not in _CANNOT_SYNC:
            raise


def require_unused(path: Path) -> None:
    """Refuse an output path that holds anything, or that cannot be made."""
    if os.path.lexists(os.path.realpath(path)) and not (path.is_dir() and _is_empty(path)):
        raise StorageError(f"{path} already holds something; choose another {either('--out', 'path')}, or remove it")
    nearest = next(folder for folder in (path, *path.absolute().parents) if os.path.exists(folder))
    StorageError.require(
        nearest.is_dir() and os.access(nearest, os.W_OK), f"cannot write {path}: {nearest} is not a writable folder"
    )


def require_unused_file(path: Path) -> None:
    """As `require_unused`, for an output that is one file."""
    if os.path.isdir(path):
        raise _folder_for_file(path)
    require_unused(path)


def _folder_for_file(path: Path) -> StorageError:
    give = either("give --out", "give")
    return StorageError(f"{path} is a folder, and this output is a file; {give} a file's name in that folder")


def _is_empty(folder: Path) -> bool:
    """A newly formatted volume has a `lost+found`."""
    try:
        return set(folder.iterdir()) <= {*_unfinished(folder), folder / _LOCK, folder / "lost+found"}
    except OSError as error:
        raise StorageError(f"cannot write {folder}: {error.strerror}") from error


def read_bytes(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StorageError(f"cannot read {path}: {error.strerror}") from error


def read_json(path: Path, kind: type = dict) -> Any:
    try:
        content = json.loads(read_bytes(path))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is not valid JSON: {error}") from error
    FormatError.require(isinstance(content, kind), f"{path} should hold a JSON {'list' if kind is list else 'object'}")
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
    """Turn a missing or mistyped field, met while a file's content is interpreted, into an error that names `path`."""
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
