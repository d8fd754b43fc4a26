"""The one error that is the caller's to fix."""

import importlib
from types import ModuleType


class PermlmError(Exception):
    """Bad input, settings or files. The message names the cause and, where there is one, the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise PermlmError(message)


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise PermlmError(
            f"this needs the '{extra}' extra ({error}). In permlm's source folder, run: pip install '.[{extra}]'"
        ) from error
