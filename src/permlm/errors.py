"""The errors that are the caller's to fix. Code tells them apart by type; the message is for people."""

import importlib
from types import ModuleType
from typing import Self


class PermlmError(Exception):
    """The base of all errors below. The message names the cause and, where there is one, the fix."""

    @classmethod
    def require(cls, condition: object, message: str) -> None:
        if not condition:
            raise cls(message)

    def at(self, place: object) -> Self:
        """The same kind of error, with its place before the message."""
        return type(self)(f"{place}: {self}")


class SettingsError(PermlmError):
    """An option or argument is unknown, out of range, or contradicts another one or the run that it resumes."""


class DataError(PermlmError):
    """A text, a corpus or a file of examples cannot be used as it is."""


class FormatError(PermlmError):
    """A model, tokenizer, token store or run is missing, incomplete or damaged."""


class NewerFormatError(FormatError):
    """A later release of permlm wrote it."""


class UnsupportedError(PermlmError):
    """The input is sound, but this model, format or installation cannot do what was asked."""


class HubError(PermlmError):
    """The Hugging Face hub refused a model or could not be reached, and the cache lacks it."""


class StorageError(PermlmError):
    """A file cannot be read or written, or an output path is taken."""


class TrainingError(PermlmError):
    """A run had to stop: it diverged, ran out of memory or lost a process. Its checkpoints are whole."""


class PermlmWarning(UserWarning):
    """The call went through, but its result is probably not what you want."""


class CancelledError(PermlmError):
    """The event of `cancel_on` was set. The model is unchanged."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"this needs the '{extra}' extra ({error}). In permlm's source folder, run: pip install '.[{extra}]'"
        ) from error
