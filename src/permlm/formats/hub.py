"""A model on the Hugging Face hub. Each file is fetched into the Hugging Face cache when it is first asked for.

There are up to two attempts. If the cache has some of the model, the hub gets a few seconds to answer, and the cache
is used if it does not. If that fails, permlm waits for the hub, and any file that it does not send is an error.
"""

import errno
import hashlib
import os
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from permlm.errors import FormatError, HubError, PermlmError, StorageError, UnsupportedError
from permlm.formats.files import Folder
from permlm.messages import warn

T = TypeVar("T")

_SECONDS_TO_ANSWER = 5.0


def read_from_hub(name: str, revision: str | None, read: Callable[["Hub"], T], any_revision: bool = False) -> T:
    """`any_revision` is for a `read` that checks the weights itself: if `revision` fails, others are tried."""
    failures = (HubError, FormatError, UnsupportedError) if any_revision else (HubError,)
    for files in _cached_revisions(name, revision, any_revision):
        try:
            found = read(files)
        except failures:
            continue
        files.warn_of_unknown_files()
        return found
    try:
        return read(Hub(name, revision))
    except _NoSuchRevision as error:
        if not (any_revision and revision):
            raise
        try:
            return read(Hub(name, None))  # a mirror may have nothing but the main branch
        except failures as other:
            raise HubError(f"{error}, and its main branch does not serve either: {other}") from other


class _NoSuchRevision(HubError):
    """The hub answered, but it does not give this model at this revision."""


class Hub(Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self.commit: str | None = None  # which the revision points to; known once a file has been found

    def __str__(self) -> str:
        return self.name + (f" at revision {self.revision}" if self.revision else "")

    def find(self, name: str) -> Path | None:
        # A branch may have moved, so the cache is trusted only for a commit.
        path, is_known = self._in_cache(name, self.commit) if self.commit else (None, False)
        if not is_known:
            path = self._fetch(name)
        if path:
            self.commit = path.parents[name.count("/")].name  # the cache keeps it as snapshots/COMMIT/name
        return path

    def need(self, *names: str) -> Path:
        path = self.first(*names)
        _NoSuchRevision.require(
            path or self.commit,
            f"cannot open {self}: it is no local file or folder, and the hub has no {' or '.join(names)} of it",
        )
        return path or super().need(*names)

    def has_cached(self, name: str) -> bool:
        """Without asking the hub."""
        return self._in_cache(name, self.commit or self.revision)[0] is not None

    def check_once(self, claim: str, check: Callable[[], None]) -> None:
        """Run a slow check of the fetched files, unless the same claim has passed it and they are unchanged since."""
        from huggingface_hub import constants

        files = sorted(Path(constants.HF_HUB_CACHE, _cache_name(self.name), "snapshots", self.commit or "").iterdir())
        identity = [claim, *((str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files)]
        mark = Path(constants.HF_ASSETS_CACHE, "permlm", "checked", hashlib.sha256(repr(identity).encode()).hexdigest())
        if not os.path.exists(mark):
            check()
            with suppress(OSError):  # a cache may be read-only
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def _in_cache(self, name: str, revision: str | None) -> tuple[Path | None, bool]:
        """The file, and whether the cache knows: it also records which files a model lacks."""
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, name, revision=revision)
        return Path(found) if isinstance(found, str) else None, found is not None

    def _fetch(self, name: str) -> Path | None:
        from huggingface_hub import hf_hub_download

        try:
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except Exception as error:  # the client lets its HTTP library's errors through
            if _says_no_such_file(error):
                return None
            raise self._explained(name, error) from error

    def _explained(self, name: str, error: Exception) -> PermlmError:
        from huggingface_hub import constants, errors

        if reason := _disk_failure(error):
            return StorageError(
                f"cannot put {name} of {self} in the Hugging Face cache, {constants.HF_HUB_CACHE}: {reason}. "
                "HF_HOME names another place for the cache"
            )
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            return HubError(f"{self.name} is gated: ask for access at https://huggingface.co/{self.name}, and {log_in}")
        if isinstance(error, errors.RevisionNotFoundError):
            return _NoSuchRevision(f"the hub has no revision {self.revision!r} of {self.name}")
        if self.commit:
            return HubError(f"cannot open {self} without its {name}: {_trouble(error)}. Try again")
        message = f"cannot open {self}: it is no local file or folder, it is not in the Hugging Face cache, and "
        if _status(error) in (401, 403, 404):
            return _NoSuchRevision(f"{message}{_trouble(error)}. If the model is private, {log_in}")
        return HubError(message + _trouble(error))


@dataclass
class _Connection:
    """Shared by all revisions that are tried, so that a dead network is waited for once."""

    trouble: str | None = None


class _CachedHub(Hub):
    """A model that may be whole in the cache, so that the hub is not worth waiting for."""

    def __init__(self, name: str, revision: str | None, connection: _Connection) -> None:
        super().__init__(name, revision)
        self._connection = connection
        self._trouble = connection.trouble
        self._unknown: list[str] = []  # the files of which neither the hub nor the cache says whether they exist

    def first(self, *names: str) -> Path | None:
        """If a later name is cached, the earlier ones were missing at its download, so they do not count as unknown."""
        n_unknown = len(self._unknown)
        if path := super().first(*names):
            del self._unknown[n_unknown:]
        return path

    def need(self, *names: str) -> Path:
        path = self.first(*names)
        HubError.require(path or not self._trouble, f"the cache lacks {' or '.join(names)} of {self}")
        return path or super().need(*names)

    def warn_of_unknown_files(self) -> None:
        if self._unknown:
            warn(
                f"{self} is opened from the cache, because {self._trouble}. The cache does not say whether "
                f"it has {', '.join(dict.fromkeys(self._unknown))}. If it does, results may differ"
            )

    def _fetch(self, name: str) -> Path | None:
        from huggingface_hub.file_download import REGEX_COMMIT_HASH

        path, is_known = self._in_cache(name, self.commit or self.revision)
        if not (is_known and REGEX_COMMIT_HASH.fullmatch(self.revision or "")) and self._hub_answers(name):
            return super()._fetch(name)
        self._unknown += [] if is_known else [name]
        return path

    def _hub_answers(self, name: str) -> bool:
        error = None if self._trouble else _ask_about(self.name, name, self.revision)
        if error and not _says_no_such_file(error):
            self._trouble = _trouble(error)
            self._connection.trouble = None if _status(error) else self._trouble
        return not self._trouble


def _cached_revisions(name: str, revision: str | None, any_revision: bool) -> Iterator[_CachedHub]:
    from huggingface_hub import constants

    folder = Path(constants.HF_HUB_CACHE, _cache_name(name))
    commits, connection = sorted(path.name for path in folder.glob("snapshots/*")), _Connection()
    if commits:
        for each in dict.fromkeys([revision, *commits] if any_revision else [revision]):
            yield _CachedHub(name, each, connection)


def _cache_name(name: str) -> str:
    from huggingface_hub.file_download import repo_folder_name

    return repo_folder_name(repo_id=name, repo_type="model")


def _ask_about(model: str, name: str, revision: str | None) -> Exception | None:
    """The error, if any. It runs in a thread: the client's timeout leaves out DNS, and restarts for each address."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url

    outcome: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

    def ask() -> None:
        try:
            get_hf_file_metadata(hf_hub_url(model, name, revision=revision), timeout=_SECONDS_TO_ANSWER)
            outcome.put(None)
        except Exception as error:
            outcome.put(error)

    threading.Thread(target=ask, daemon=True).start()
    try:
        return outcome.get(timeout=_SECONDS_TO_ANSWER)
    except queue.Empty:
        return TimeoutError("timed out")


def _status(error: BaseException | None) -> int | None:
    """The HTTP status of an error, or of its cause."""
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _says_no_such_file(error: Exception) -> bool:
    """The hub says what it did not find. A mirror may send a bare 404, whatever is missing."""
    from huggingface_hub import errors

    lacks_more = isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return isinstance(error, errors.RemoteEntryNotFoundError) or (_status(error) == 404 and not lacks_more)


def _trouble(error: Exception) -> str:
    if status := _status(error):
        return f"the hub {'refused it' if status in (401, 403, 404) else 'failed'} (HTTP {status})"
    return f"the hub cannot be reached ({str(error.__cause__ or error).partition(chr(10))[0][:120]})"


def _disk_failure(error: Exception) -> str | None:
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError | TimeoutError):
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    # The client's Xet downloader passes on the system's message, but not its number.
    return next((text for text in map(os.strerror, (errno.ENOSPC, errno.EDQUOT)) if text in str(error)), None)
