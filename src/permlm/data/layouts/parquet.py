"""Parquet, with the names that Hugging Face's `datasets` stores for numbered labels."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from permlm.data.records import Layout, Record, Records, Request
from permlm.data.textfile import TextFile
from permlm.errors import DataError, import_extra

_BATCH_ROWS = 256


class Parquet(Layout):
    title = "Parquet"
    suffixes = (".parquet", ".pq")

    @staticmethod
    def read(file: TextFile, request: Request) -> Records:
        arrow, parquet = import_extra("pyarrow", "parquet"), import_extra("pyarrow.parquet", "parquet")
        with _blaming(file, arrow):
            opened = parquet.ParquetFile(file.path, pre_buffer=False, buffer_size=2**20)
            return Records(str(file), _records(file, opened, arrow), label_names=_label_names(opened.schema_arrow))


@contextmanager
def _blaming(file: TextFile, arrow: Any) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, OverflowError, arrow.ArrowException) as error:
        raise DataError(f"cannot read {file} as Parquet: {error}") from error


def _records(file: TextFile, opened: Any, arrow: Any) -> Iterator[Record]:
    number = 0
    with opened, _blaming(file, arrow):
        for batch in opened.iter_batches(_BATCH_ROWS):
            # Python's own times have no nanoseconds.
            columns = [x.cast(arrow.string()) if arrow.types.is_temporal(x.type) else x for x in batch.columns]
            for values in zip(*(column.to_pylist() for column in columns), strict=True):
                number += 1
                yield Record(f"{file}, row {number}", dict(zip(batch.schema.names, map(_plain, values), strict=True)))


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
