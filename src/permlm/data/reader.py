"""Reading a file, or rows in memory, as records. Every command's input goes through here.

A layout reads the file. Nested records are then flattened, and words that have a row each are joined into sentences.
"""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from permlm.data.cells import distinct
from permlm.data.folders import files_in, parquet_parts
from permlm.data.layouts.conll import Conll
from permlm.data.layouts.fasta import Fasta
from permlm.data.layouts.fasttext import Fasttext
from permlm.data.layouts.json import Json
from permlm.data.layouts.lines import Lines
from permlm.data.layouts.parquet import Parquet
from permlm.data.layouts.table import TABLE_SUFFIXES, Table
from permlm.data.layouts.xlsx import Xlsx
from permlm.data.nested import flattened
from permlm.data.pipe import LivePipe
from permlm.data.records import Layout, ReadHints, Record, Records
from permlm.data.sentences import as_sentences
from permlm.data.textfile import TextFile
from permlm.errors import DataError
from permlm.messages import arg
from permlm.settings import ReadOptions

T = TypeVar("T")
Source = str | os.PathLike[str] | TextFile | Iterable[Mapping[str, Any]]

_IN_MEMORY = "the data"


def read_records(source: Source, hints: ReadHints) -> Records:
    if isinstance(source, str | os.PathLike):
        source = TextFile(Path(os.path.expanduser(source)), hints.options.encoding)
    if not isinstance(source, TextFile):
        records = _in_memory(source)
    elif (is_folder := os.path.isdir(source.path)) and not parquet_parts(source.path):
        return _in_folder(source.path, hints)
    else:
        name = "parquet" if is_folder else hints.options.layout or _layout_of(source, hints)
        records = replace(layouts()[name].read(source, hints), layout=name, file=source)
    if not records.has_columns:
        return records
    return as_sentences(replace(records, stream=flattened(records.stream)), hints)


def live(source: Source, options: ReadOptions) -> Source:
    """The same source. But a pipe of lines or of JSON, whose layout needs no guess, is then never read ahead."""
    if options.layout not in ("lines", "json") or not isinstance(source, str | TextFile):
        return source
    file = TextFile(Path(os.path.expanduser(source)), options.encoding) if isinstance(source, str) else source
    file.live = LivePipe() if file.is_pipe else None
    return file if file.live else source


def bursts(source: Source, items: Iterable[T]) -> Iterable[Iterable[T]]:
    """`items` are made of the source's records. A job that batches them answers each burst before it takes the next."""
    return source.live.bursts(items) if isinstance(source, TextFile) and source.live else [items]


def name_of(source: Source) -> str:
    return str(source) if isinstance(source, str | os.PathLike | TextFile) else _IN_MEMORY


@cache
def layouts() -> dict[str, type[Layout]]:
    found = {layout.__name__.lower(): layout for layout in (Conll, Fasta, Fasttext, Json, Lines, Parquet, Table, Xlsx)}
    return dict(sorted(found.items(), key=lambda item: -item[1].precedence))


def known_suffixes() -> set[str]:
    return {*TABLE_SUFFIXES, *(suffix for layout in layouts().values() for suffix in layout.suffixes)}


def _layout_of(file: TextFile, hints: ReadHints) -> str:
    for name, layout in layouts().items():
        if file.suffix in layout.suffixes:
            return name
    usual = "table" if file.suffix in TABLE_SUFFIXES else hints.expected
    name = next((name for name, layout in layouts().items() if layout.recognises(file, hints)), "")
    if not name:
        return hints.expected if hints.expected == "conll" else usual
    if name != usual:
        hint = f"{arg('layout', usual)} reads it as {layouts()[usual].title}"
        file.note(f"it is read as {layouts()[name].title} ({hint})")
    return name


def _in_folder(folder: Path, hints: ReadHints) -> Records:
    """RACE has a file for each passage, and BLiMP one for each paradigm."""
    DataError.require(
        hints.folders, f"{folder} is a folder, where a file or a folder of only Parquet parts is expected"
    )
    paths = files_in(folder, {".txt", ".json", ".jsonl"}, known_suffixes())
    return Records(str(folder), (record for path in paths for record in read_records(path, hints)))


def _in_memory(rows: Any) -> Records:
    """Dicts, a DataFrame or a `datasets.Dataset`."""

    def records() -> Iterator[Record]:
        dicts = rows
        if hasattr(rows, "iloc"):
            dicts = rows.set_axis(distinct(list(map(str, rows.columns))), axis="columns").to_dict("records")
        for number, row in enumerate(dicts, 1):
            DataError.require(isinstance(row, Mapping), f"row {number} should be a dict, not {type(row).__name__}")
            fields = {str(key): value.tolist() if hasattr(value, "tolist") else value for key, value in row.items()}
            yield Record(f"row {number}", {key: None if value != value else value for key, value in fields.items()})

    DataError.require(isinstance(rows, Iterable), f"expected a path or rows, not {type(rows).__name__}")
    features = rows.features if isinstance(getattr(rows, "features", None), Mapping) else {}
    names = {column: getattr(getattr(kind, "feature", kind), "names", None) for column, kind in features.items()}
    return Records(_IN_MEMORY, records(), label_names={column: found for column, found in names.items() if found})
