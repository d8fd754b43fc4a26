"""Flags and output that the commands share."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, TypeVar

from cyclopts import Parameter

import permlm
from permlm.merging import input_columns
from permlm.messages import printable
from permlm.settings import LoadOptions, Options

T = TypeVar("T")
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")

Flags = Annotated[T | None, Parameter(name="*")]  # one flag for each field of an Options class
Model = Annotated[
    str,
    Parameter(help="english, chinese, a permlm or transformers folder, a Hugging Face name, or a TensorFlow release."),
]
Corpus = Annotated[list[str], Parameter(help="Files, folders or globs of text, in any layout; or a prepared store.")]
Text = Annotated[
    str, Parameter(allow_leading_hyphen=True, help="The text, or - for one text a line of standard input.")
]
Input = Annotated[str, Parameter(allow_leading_hyphen=True, help="A file, or - for standard input.")]
Switch = Annotated[bool, Parameter(negative=())]
Json = Annotated[bool, Parameter(name="--json", negative=(), help="Print one JSON object a line.")]
Encoding = Annotated[str | None, Parameter(help="Of the input. Default: UTF-8, or the best guess.")]
TextColumn = Annotated[str | None, Parameter(help="The column of text, by name or by number from 1.")]


def given(options: Options | None) -> dict[str, Any]:
    return {} if options is None else options.given()


def open_model(name: str, options: LoadOptions | None) -> "permlm.LanguageModel":
    return permlm.load(name, **given(options))


def texts_of(text: str, encoding: str | None) -> Iterable[str]:
    """The texts of a TEXT argument."""
    return permlm.read_lines("-", encoding) if text == "-" else [text]


def print_json(row: dict[str, Any]) -> None:
    line = json.dumps(row, ensure_ascii=False, default=str)
    # What JSON allows but a terminal obeys, or some readers take for a line end.
    print(_UNSAFE.sub(lambda match: f"\\u{ord(match[0]):04x}", line))


def print_columns(*cells: object) -> None:
    print("\t".join(map(one_line, cells)))


def one_line(cell: object) -> str:
    return printable(str(cell)).replace("\n", "\\n")


def beside(row: "permlm.Row[Any]", result: dict[str, Any]) -> dict[str, Any]:
    """The input's columns and the result."""
    return input_columns(row.fields, result, row.column) | result
