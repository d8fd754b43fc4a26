"""Reading and writing files as the commands do."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from permlm.api.arguments import PathLike
from permlm.data.textfile import TextFile
from permlm.errors import SettingsError
from permlm.tasks.common.sheet import write_sheet
from permlm.tasks.common.task import Prediction

Result = TypeVar("Result")


@dataclass(frozen=True)
class Row(Generic[Result]):
    """A row of an input file, with a model's result for it."""

    text: str  # what the model read; for a question about a passage, the question
    fields: dict[str, Any]  # the row's own columns
    result: Result


def read_lines(path: PathLike, encoding: str | None = None) -> Iterator[str]:
    """The lines of a text file without their ends, read as they are needed.

    Args:
        path: A file, gzipped or not, or "-" for standard input.
        encoding: By default UTF-8, or the best guess.

    Example:
        >>> next(permlm.read_lines("sentences.txt"))
        'The cat drinks milk.'
    """
    return TextFile(Path(path), encoding).lines()


def write_predictions(rows: Iterable[Row[Prediction]], out: PathLike) -> int:
    """Write predictions beside their inputs' columns, safe to open in a spreadsheet. Gives the number of rows.

    Args:
        rows: From `LanguageModel.predict_file`.
        out: A new .csv or .tsv file.

    Example:
        >>> permlm.write_predictions(classifier.predict_file("sentences.txt"), "predictions.csv")
        2
    """
    path = Path(out)
    message = f"--out {path} must end in .csv or .tsv; for JSON Lines, use --json"
    SettingsError.require(path.suffix.lower() in (".csv", ".tsv"), message)
    return write_sheet(path, ((row.fields, row.result) for row in rows))
