"""Objectives, tasks and file layouts are found by the names of their files, so that a new one needs no other edit."""

import importlib
import pkgutil
from pathlib import Path
from typing import Any

OBJECTIVES, TASKS, LAYOUTS = "model.objectives", "tasks", "data.layouts"


def names_in(package: str) -> tuple[str, ...]:
    """Without importing anything, so that the command line's help can list them at once."""
    folder = Path(__file__).parent.joinpath(*package.split("."))
    return tuple(found.name for found in pkgutil.iter_modules([str(folder)]) if not found.ispkg)


def class_in(package: str, name: str) -> Any:
    """The class `Name` of the file `name.py`."""
    return getattr(importlib.import_module(f"permlm.{package}.{name}"), name.title().replace("_", ""))
