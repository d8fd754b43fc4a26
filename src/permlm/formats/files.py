"""A model's files, in a folder or on the Hugging Face hub, where each is fetched only when it is asked for."""

from pathlib import Path

from permlm.errors import PermlmError, require


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __str__(self) -> str:
        return str(self.path)

    def find(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None

    def first(self, *names: str) -> Path | None:
        return next(filter(None, map(self.find, names)), None)

    def need(self, *names: str) -> Path:
        path = self.first(*names)
        if path is None:
            raise PermlmError(f"{self} lacks {' or '.join(names)}")
        return path


class Hub(Folder):
    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._trouble: str | None = None  # why the hub did not answer

    def __str__(self) -> str:
        return self.name + (f" at revision {self.revision}" if self.revision else "")

    def find(self, name: str) -> Path | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            # After one failure only the cache is asked, so that a dead network is waited for once.
            cache_only = self._trouble is not None
            return Path(hf_hub_download(self.name, name, revision=self.revision, local_files_only=cache_only))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.RevisionNotFoundError as error:
            raise PermlmError(f"the hub has no revision {self.revision!r} of {self.name}") from error
        except Exception as error:  # the client lets its HTTP library's errors through
            cause = error.__cause__ or error
            status = getattr(getattr(cause, "response", None), "status_code", None)
            unreachable = f"the hub cannot be reached ({str(cause).partition(chr(10))[0][:120]})"
            refused = f"the hub refused it (HTTP {status}: no such model, or no permission)"
            self._trouble = self._trouble or (refused if status in (401, 403, 404) else unreachable)
            return None

    def need(self, *names: str) -> Path:
        path = self.first(*names)
        require(
            path or not self._trouble,
            f"cannot open {self}: it is no local file or folder, its {names[0]} is not in the Hugging Face cache, "
            f"and {self._trouble}",
        )
        return path or super().need(*names)
