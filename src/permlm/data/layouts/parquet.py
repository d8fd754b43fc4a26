"""A Parquet file or a folder of parts, with the names that Hugging Face's `datasets` stores for numbered labels."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from permlm.data.cells import distinct
from permlm.data.folders import PARQUET_SUFFIXES, parquet_parts
from permlm.data.records import Layout, ReadHints, Record, Records
from permlm.data.textfile import TextFile
from permlm.errors import DataError, import_extra

_BATCH_ROWS = 256
_SPLIT = re.compile(r"(?:^|/)(train|validation|valid|dev|test)(?:[-_./])")


class Parquet(Layout):
    title = "Parquet"
    suffixes = PARQUET_SUFFIXES

    @staticmethod
    def read(file: TextFile, hints: ReadHints) -> Records:
        parts = _parts(file.path) if os.path.isdir(file.path) else [file.path]
        label_names = []
        for part in parts:
            with _opened(part) as opened:
                label_names.append(_label_names(opened.schema_arrow))
            DataError.require(label_names[-1] == label_names[0], f"{part} names its labels otherwise than {parts[0]}")
        records = (record for part in parts for record in _records(part, _partition(part.relative_to(file.path))))
        return Records(str(file), records, label_names=label_names[0])


def _parts(folder: Path) -> list[Path]:
    """In the order of their numbers, which Dask does not pad."""
    names = {part: part.relative_to(folder).as_posix() for part in parquet_parts(folder)}
    splits = sorted({found[1] for name in names.values() if (found := _SPLIT.search(name))})
    DataError.require(
        len(splits) < 2, f"{folder} holds the splits {' and '.join(splits)}; name one file, or a folder with one split"
    )
    return sorted(names, key=lambda part: re.sub(r"\d+", lambda number: number[0].zfill(20), names[part]))


def _partition(part: Path) -> dict[str, Any]:
    """A folder named key=value holds the rows with that value, which its parts then leave out."""
    pairs = (map(unquote, name.split("=", 1)) for name in part.parent.parts if "=" in name)
    return {key: None if value == "__HIVE_DEFAULT_PARTITION__" else value for key, value in pairs}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as opened:
            yield opened
    except (OSError, ValueError, OverflowError, arrow.ArrowException) as error:
        raise DataError(f"cannot read {path} as Parquet: {error}") from error


def _records(path: Path, partition: dict[str, Any]) -> Iterator[Record]:
    import pyarrow as arrow

    number = 0
    with _opened(path) as opened:
        for batch in opened.iter_batches(_BATCH_ROWS):
            # Python's own times have no nanoseconds.
            columns = [x.cast(arrow.string()) if arrow.types.is_temporal(x.type) else x for x in batch.columns]
            names = distinct(batch.schema.names)
            shared = {key: value for key, value in partition.items() if key not in names}
            for values in zip(*(column.to_pylist() for column in columns), strict=True):
                number += 1
                yield Record(f"{path}, row {number}", dict(zip(names, map(_plain, values), strict=True)) | shared)


def _plain(value: Any) -> Any:
    """Some writers store text as bytes."""
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    if isinstance(value, bytes):
        with suppress(UnicodeDecodeError):
            return value.decode()
    return None if value != value else value


def _label_names(schema: Any) -> dict[str, list[str]]:
    names = {}
    with suppress(KeyError, TypeError, ValueError, AttributeError):
        for column, feature in json.loads(schema.metadata[b"huggingface"])["info"]["features"].items():
            feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
            if feature.get("_type") == "ClassLabel":
                names[column] = list(map(str, feature["names"]))
    return names
