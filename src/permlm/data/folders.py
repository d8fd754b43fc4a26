"""Finding the files that a path, a glob or a folder stands for."""

import glob
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from permlm.data.textfile import TextFile
from permlm.errors import DataError, StorageError
from permlm.messages import report

_OUR_FOLDERS = {"run.json", "store.json", "permlm.json"}  # a run inside a corpus's folder is not part of the corpus
PARQUET_SUFFIXES = (".parquet", ".pq")
_BESIDE_PARTS = ("_", ".", "README", "LICENSE")  # such as _SUCCESS, _temporary/, checksums and a data set's card


def find_files(source: str, *suffixes: Collection[str]) -> Iterator[Path]:
    path = Path(os.path.expanduser(source))
    matches = [path] if os.path.exists(path) else sorted(map(Path, glob.glob(str(path), recursive=True)))
    hint = ". In Python, give the texts themselves as permlm.Texts" * (" " in source and not path.suffix[1:].isalnum())
    DataError.require(matches, f"{source} does not exist, and matches no file{hint}")
    for match in matches:
        if match.is_dir():
            yield from parquet_parts(match) or files_in(match, *suffixes)
        else:
            DataError.require(
                match.is_file(), f"{match} is not a regular file; a corpus is read twice, so save it first"
            )
            yield match


def files_in(folder: Path, *suffixes: Collection[str]) -> list[Path]:
    """The files with the first set of `suffixes` that the folder has any of. The others are counted."""
    paths = _all_files(folder)
    for wanted in suffixes:
        if found := [path for path in paths if TextFile(path).suffix in wanted and path.is_file()]:
            others = sorted(str(path.relative_to(folder)) for path in set(paths) - set(found))
            report(f"{folder}: passed over", "other file", others)
            return found
    raise DataError(f"{folder} has no text files or tables; files of other kinds must be named one by one")


def parquet_parts(folder: Path) -> list[Path]:
    """The parts of one table, as Spark, Dask and pandas write them. Empty if the folder holds other data too."""

    def is_data(name: str) -> bool:
        return not name.startswith(_BESIDE_PARTS) or "=" in name

    parts = [path for path in _all_files(folder) if all(map(is_data, path.relative_to(folder).parts))]
    if not all(path.suffix.lower() in PARQUET_SUFFIXES for path in parts):
        return []
    DataError.require(
        not (folder / "_delta_log").is_dir(),
        f"{folder} is a Delta table, whose parts also hold deleted rows; export it as plain Parquet",
    )
    return parts


def _all_files(folder: Path) -> list[Path]:
    def refuse(error: OSError) -> None:
        raise StorageError(f"cannot read the folder {error.filename}: {error.strerror}") from error

    paths: list[Path] = []
    for root, folders, names in os.walk(folder, onerror=refuse):
        ours = _OUR_FOLDERS.intersection(names)
        folders[:] = [] if ours else sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        links = [name for name in folders if Path(root, name).is_symlink()]  # not followed, since they may loop
        paths += [] if ours else sorted(Path(root, name) for name in names + links if not name.startswith("."))
    return paths
