"""Reading and writing files as the commands do."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from itertools import starmap
from pathlib import Path
from typing import Any, Generic, TypeVar

from permlm.api.arguments import PathLike
from permlm.data.sheet import write_sheet
from permlm.data.textfile import TextFile
from permlm.errors import SettingsError
from permlm.inference.filling.ranking import Filling
from permlm.inference.score import Score
from permlm.inference.score_rows import PartScore
from permlm.merging import input_columns
from permlm.notebook import columns_of
from permlm.tasks.common.task import Prediction

Result = TypeVar("Result")


@dataclass(frozen=True)
class Row(Generic[Result]):
    """A row of an input file, with a model's result for it."""

    text: str  # what the model read; for a question about a passage, the question
    fields: dict[str, Any]  # the row's own columns
    result: Result
    column: str | None = None  # the one of them that holds the text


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

    def cells(row: Row[Prediction]) -> dict[str, Any]:
        prefix = "predicted_"
        while any(prefix + name in row.fields for name in row.result):  # the input may be an earlier output
            prefix = "new_" + prefix
        return row.fields | {prefix + name: value for name, value in row.result.items()}

    return write_sheet(Path(out), map(cells, rows))


def write_fillings(rows: Iterable[Row[list[Filling]]], out: PathLike) -> int:
    """Write a table with one row for each filling, beside its text's columns. Gives the number of fillings.

    Args:
        rows: From `LanguageModel.fill_file`.
        out: A new .csv or .tsv file.

    Example:
        >>> permlm.write_fillings(lm.fill_file([{"text": "The cat drinks <mask>."}], top=3), "fillings.csv")
        3
    """

    def cells(number: int, row: Row[list[Filling]], rank: int, filling: Filling) -> dict[str, Any]:
        own = {"row": number, "rank": rank} | columns_of(filling, without=("ids", "targets", "order", "steps"))
        return input_columns(row.fields, own) | own

    numbered = ((n, row, *each) for n, row in enumerate(rows, 1) for each in enumerate(row.result, 1))
    return write_sheet(Path(out), starmap(cells, numbered))


def write_scores(rows: Iterable[Row[Score] | Score], out: PathLike) -> int:
    """Write a table with one row for each text: its columns and its score. Gives the number of rows.

    Args:
        rows: From `LanguageModel.score` or `score_file`.
        out: A new .csv or .tsv file.

    Example:
        >>> permlm.write_scores(lm.score_file("sentences.txt"), "scores.csv")
        2
    """
    return write_sheet(Path(out), (columns_of(row, without=("tokens", "words")) for row in rows))


def write_word_scores(rows: Iterable[Row[Score] | Score], out: PathLike) -> int:
    """Write a tidy table with one row for each word, beside its text's columns. Gives the number of words.

    Args:
        rows: From `LanguageModel.score` or `score_file`, with `per_word`.
        out: A new .csv or .tsv file.

    Example:
        >>> permlm.write_word_scores(lm.score_file("sentences.txt", per_word=True), "words.csv")
        8
    """
    return write_sheet(Path(out), word_rows(rows))


def word_rows(rows: Iterable[Row[Score] | Score]) -> Iterator[dict[str, Any]]:
    for text_number, row in enumerate(rows, 1):
        score, fields = (row.result, row.fields) if isinstance(row, Row) else (row, {})
        words = getattr(score, "words", None)
        SettingsError.require(words is not None, "the rows have no words: score them with per_word=True")
        place = {"text_number": text_number}
        if isinstance(score, PartScore):
            place = {"text_number": score.text_number, "part_number": score.part_number}
        for word_number, word in enumerate(words or [], 1):
            own = place | {"word_number": word_number} | asdict(word)
            yield input_columns(fields, own) | own
