"""Examples from tables: one text or a pair in each row, with labels or a number."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from permlm.data.columns import choose_label, choose_texts, find_column
from permlm.data.reader import Source, read_records
from permlm.data.records import ReadHints, Records, pick
from permlm.errors import DataError
from permlm.messages import Tally, arg, note
from permlm.model.heads import HeadConfig
from permlm.settings import ColumnOptions
from permlm.tasks.common.sequence import SequenceTask
from permlm.tasks.common.task import Example
from permlm.text.checks import check_text


@dataclass(frozen=True, kw_only=True)
class TableExample(Example):
    label: Any = None
    columns: dict[str, Any] = field(default_factory=dict, repr=False)  # where its texts and its label were found


class ExampleTable:
    """A table of examples. If it has the columns that the model was trained on, those are used."""

    def __init__(self, source: Source, options: ColumnOptions, head: HeadConfig | None, labelled: bool) -> None:
        settings = head.settings if head else {}
        self._texts, self._label = settings.get("text_columns", []), settings.get("label_column", "")
        self._options, names = options, [*self._texts, *filter(None, [self._label])]
        expected = "table" if labelled or options.text or len(self._texts) > 1 else "lines"
        self.records: Records = read_records(
            source, ReadHints(options, expected, options.text or [], options.label, names)
        )
        if labelled:
            DataError.require(self.records.whole().sample, f"{self.records.source} has no rows: it is empty")

    def _has(self, *names: str) -> bool:
        return all(name and not name.isdecimal() and find_column(self.records, name) for name in names)

    def label_column(self, numbers: bool = False) -> str:
        name = self._options.label or (self._label if self._has(self._label) else None)
        return choose_label(self.records, name, self._options.text or [], numbers)

    def examples(self, labels: Sequence[str] = ()) -> Iterator[TableExample]:
        """The rows' texts. `labels` names the columns of the labels, which the caller reads."""
        records = self.records
        if not records.sample:
            return
        names = self._options.text or (self._texts if self._has(*self._texts) else [])
        texts = choose_texts(records, names, len(self._texts) or None, without=labels)
        columns: dict[str, Any] = {"text_columns": texts} | ({"label_column": labels[0]} if len(labels) == 1 else {})
        if records.has_columns:
            found = f"text in column {' and '.join(map(repr, texts))}"
            if labels:
                found = f"{len(records.sample):,} rows; {found}, label in column {', '.join(map(repr, labels))}"
            others = f"and {arg('label')} name others" if labels else "names another"
            note(f"{records.source}: {found} ({arg('text')} {others})")
            for column in texts:
                has_text = any(records.column(column)) or (records.file and records.file.live)  # more rows may come
                DataError.require(has_text, f"{records.source}: the column {column!r} has no text in any row")
        empty = Tally("Keeping", "empty text")
        for record in records:
            own = (record.fields["text"],) if records.layout == "lines" else tuple(map(record.cell, texts))
            if records.has_columns and not all(own):
                empty.add(record.place)
            yield TableExample(texts=own, place=record.place, fields=record.fields, columns=columns)
        empty.report()


class TableTask(SequenceTask[TableExample]):
    def inputs(self, source: Source, options: ColumnOptions) -> Iterator[TableExample]:
        return ExampleTable(source, options, self.head.config, labelled=False).examples()

    def example(self, value: Any) -> TableExample:
        names = self.settings.get("text_columns")
        if isinstance(value, Mapping):
            value = [pick(value, "an input", str, name) for name in names or ["text"]]
        texts = tuple(value) if isinstance(value, list | tuple) else (value,)
        expected = "a pair of strings" if names and len(names) == 2 else "one string"
        DataError.require(
            len(texts) in ([len(names)] if names else [1, 2]), f"this model takes {expected} for each prediction"
        )
        return TableExample(texts=tuple(check_text(text, "a text") for text in texts))
