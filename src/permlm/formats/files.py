"""A model's files, by name. `hub.py` has the same for a model on the Hugging Face hub."""

from pathlib import Path
from typing import Any

from permlm.errors import FormatError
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
