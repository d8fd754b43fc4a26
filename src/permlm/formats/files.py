"""A model's files, in a folder or on the Hugging Face hub, where each is fetched only when it is asked for."""

from pathlib import Path
from typing import Any

from permlm.console import say
from permlm.errors import FormatError, HubError, StorageError
from permlm.storage import read_json


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def settings(self, name: str, kind: type = dict) -> Any:
        """The content of a JSON file that a model need not have, or None."""
        path = self.find(name)
        return None if path is None else read_json(path, kind)

    def first(self, *names: str) -> Path | None:
        return next(filter(None, map(self.find, names)), None)

    def need(self, *names: str) -> Path:
        path = self.first(*names)
        if path is None:
            raise FormatError(f"{self} lacks {' or '.join(names)}")
        return path


class Hub(Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._trouble: str | None = None  # why the hub did not answer
        self._exists = False
        self._unknown: set[str] = set()  # the files of which the hub did not say whether they exist
        self._unreachable = False  # then only the cache is asked, so that a dead network is waited for once

    def __str__(self) -> str:
        return self.name + (f" at revision {self.revision}" if self.revision else "")

    def find(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            path = hf_hub_download(self.name, name, revision=self.revision, local_files_only=self._unreachable)
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise HubError(f"the hub has no revision {self.revision!r} of {self.name}") from error
        except Exception as error:  # the client lets its HTTP library's errors through
            if isinstance(error, OSError) and error.filename:
                raise StorageError(
                    f"cannot put {name} of {self} in the Hugging Face cache: {error.filename}: {error.strerror}. "
                    "HF_HOME names another place for the cache"
                ) from error
            self._note(name, error.__cause__ or error)
            return None
        self._exists = True
        return Path(path)

    def settings(self, name: str, kind: type = dict) -> Any:
        from huggingface_hub import try_to_load_from_cache

        found = super().settings(name, kind)
        if name in self._unknown and try_to_load_from_cache(self.name, name, revision=self.revision) is None:
            say(f"Warning: {self} is opened without its {name}, if it has one, because {self._trouble}")
        return found

    def _note(self, name: str, cause: BaseException) -> None:
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if status == 404 and self._exists:  # a mirror's way to say that just this file is absent
            return
        self._unknown.add(name)
        if status in (401, 403, 404):
            self._trouble = f"the hub refused it (HTTP {status}: no such model or revision, or no permission)"
        elif not self._unreachable:
            self._unreachable = True
            self._trouble = f"the hub cannot be reached ({str(cause).partition(chr(10))[0][:120]})"

    def need(self, *names: str) -> Path:
        path = self.first(*names)
        HubError.require(
            path or not self._trouble,
            f"cannot open {self}: it is no local file or folder, its {names[0]} is not in the Hugging Face cache, "
            f"and {self._trouble}",
        )
        return path or super().need(*names)
