"""Records: what every file, in whatever layout, becomes before a command uses it."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from typing import Any, ClassVar, NamedTuple, Self

from permlm.data.cells import spelled, structured
from permlm.data.textfile import TextFile, sample_of
from permlm.errors import DataError
from permlm.messages import Tally, excerpt, note
from permlm.settings import ReadOptions
from permlm.text.checks import check_text


class Record(NamedTuple):
    place: str  # file and line, for messages
    fields: dict[str, Any]  # as the file has them: strings, and in JSON or Parquet any value
    word_places: Sequence[str] = ()  # each word's place, if the file had a line for each word

    def get(self, column: str) -> Any:
        key = field_named(self.fields, column)
        return None if key is None else self.fields[key]

    def cell(self, column: str) -> str:
        return check_text(spelled(self.get(column)), self.place)

    def text(self, column: str) -> str | None:
        """With its spaces, or None if there is no such field. A null or a number is read as a CSV would spell it."""
        if (key := field_named(self.fields, column)) is None:
            return None
        value = self.fields[key]
        is_cell = value is None or type(value) in (int, float)
        return spelled(value) if is_cell else check_text(value, f"{self.place}: the field {key!r}")


@dataclass
class Records:
    """A stream of records that can be read once. The first are kept in `sample`, to guess the columns from."""

    source: str
    stream: Iterable[Record]
    names: Sequence[str] = ()  # of the columns, where the file lists them
    has_header: bool = True  # without one, the columns are named "1", "2", …
    separator: str = ""  # of a CSV's cells
    label_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for columns that hold label ids
    layout: str = ""
    has_columns: bool = True  # False for a layout with fixed fields, such as FASTA, where "text" is always the text
    hidden: Sequence[str] = ()  # the columns that a workbook does not show
    file: TextFile | None = None  # None for rows in memory

    @cached_property
    def sample(self) -> list[Record]:
        self.stream = iter(self.stream)
        ready = next(self.file.live.bursts(self.stream), ()) if self.file and self.file.live else self.stream
        return sample_of(ready, lambda record: sum(len(str(value)) + 20 for value in record.fields.values()))

    def __iter__(self) -> Iterator[Record]:
        sample = self.file.live.replayed(self.sample) if self.file and self.file.live else self.sample
        return chain(sample, self.stream)

    def whole(self) -> Self:
        """Hold all of them in memory, so that every row counts when the columns are chosen."""
        self.sample.extend(self.stream)
        return self

    @cached_property
    def columns(self) -> list[str]:
        names: dict[str, str] = {}
        for name in dict.fromkeys(name for record in self.sample for name in record.fields):
            names.setdefault(name.strip().lower(), name)
        return list(names.values())

    def column(self, name: str) -> list[str]:
        return [spelled(record.get(name)) for record in self.sample if record.fields]

    def note(self, notice: str | Tally) -> None:
        """A file gives each notice once, however often it is read."""
        if self.file:
            self.file.note(notice)
        elif isinstance(notice, str) or notice.count:
            note(f"{self.source}: {notice}")


@dataclass(frozen=True)
class ReadHints:
    """What a command knows about a file before it is read."""

    options: ReadOptions
    expected: str = "lines"  # the layout of a file whose name and content suggest none
    texts: Sequence[str] = ()  # the columns that the user named
    label: str | None = None
    likely_names: Sequence[str] = ()  # other names of columns, which help to recognise a header
    folders: bool = False  # whether a folder stands for all its files
    empty_lines: bool = False  # whether an empty line of JSON Lines is a record
    keeps_rows: bool = False  # whether rows of one word each stay separate, and are not joined into sentences


class Layout(ABC):
    """One way to lay records out in a file. A new one is a file in `layouts/`, named after its class."""

    title: ClassVar[str]
    suffixes: ClassVar[tuple[str, ...]] = ()  # a file with one of these is always read in this layout
    precedence: ClassVar[int] = 0  # of the layouts that recognise a file, the highest is taken

    @staticmethod
    def recognises(file: TextFile, hints: ReadHints) -> bool:
        """Whether a file's content is clearly in this layout. It is asked if the suffix does not decide."""
        return False

    @staticmethod
    @abstractmethod
    def read(file: TextFile, hints: ReadHints) -> Records: ...


def field_named(fields: Mapping[str, Any], name: str) -> str | None:
    """The key that equals `name`, ignoring letter case and surrounding spaces."""
    if name in fields:
        return name
    return next((key for key in fields if str(key).strip().lower() == name.strip().lower()), None)


def pick(fields: Any, place: str, kind: Any, *names: str, optional: bool = False) -> Any:
    """The first of the fields `names` that an object has, which must be of the type `kind`."""
    if not isinstance(fields, Mapping):
        raise DataError(f"{place}: expected an object with the field '{names[0]}'")
    for name in names:
        if (key := field_named(fields, name)) is not None and (value := fields[key]) is not None:
            if not isinstance(value, kind) and not isinstance(value := structured(value), kind):
                raise DataError(f"{place}: the field '{key}' cannot be a {type(value).__name__}")
            return value
    if not optional:
        raise DataError(f"{place}: the field '{names[0]}' is missing")


def pick_offset(fields: Any, place: str, *names: str) -> int:
    """As `pick`, for a whole number that may have been written 4.0 or "4"."""
    value = pick(fields, place, int | float | str, *names)
    if not re.fullmatch(r"-?\d{1,12}(\.0*)?", str(value).strip()):
        raise DataError(f"{place}: the field '{names[0]}' must be a whole number, not {excerpt(value)}")
    return int(float(value))
