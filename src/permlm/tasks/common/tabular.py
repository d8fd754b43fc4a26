"""Examples from tables: one text or a pair in each row, with a class or a number."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from permlm.console import report, say
from permlm.data.columns import LIKELY_NAMES, choose_columns, find_column
from permlm.data.decoding import TextFile
from permlm.data.rows import input_rows
from permlm.data.tables import TABLE_SUFFIXES, Table, read_table
from permlm.errors import DataError
from permlm.model.heads import HeadConfig
from permlm.settings import DataOptions
from permlm.tasks.common.sequence import SequenceTask
from permlm.tasks.common.task import Example, pick
from permlm.text.checks import check_text


@dataclass(frozen=True, kw_only=True)
class TableExample(Example):
    label: Any = None
    columns: dict[str, Any] = field(default_factory=dict, repr=False)  # where its texts and its label were found


def table_examples(
    file: TextFile, options: DataOptions, head: HeadConfig | None, labels: str | None
) -> tuple[Table, list[TableExample]]:
    """Labels are still the cells' text. The columns of training are used again where the table has them."""
    earlier = head.settings if head else {}
    earlier_texts, earlier_label = earlier.get("text_columns", []), earlier.get("label_column")
    names = [*(options.text or []), options.label, *earlier_texts, earlier_label]
    table = read_table(file, LIKELY_NAMES + [name for name in names if name])

    def still_there(*names: str) -> bool:
        return all(name and not name.isdecimal() and find_column(table, name) is not None for name in names)

    texts = options.text or (earlier_texts if still_there(*earlier_texts) else None)
    label = (options.label or (earlier_label if still_there(earlier_label) else None)) if labels else None  # type: ignore[arg-type]
    chosen = choose_columns(table, texts, label, labels=labels, n_texts=len(earlier_texts) or None)
    columns: dict[str, Any] = {"text_columns": [table.columns[index] for index in chosen.texts]}
    found = f"{file}: {len(table.rows):,} rows; text in column {' and '.join(map(repr, columns['text_columns']))}"
    if chosen.label is not None:
        columns["label_column"] = table.columns[chosen.label]
        found += f", label in column {columns['label_column']!r}"
    say(found)
    examples = [
        TableExample(
            texts=tuple(row.cells[index] for index in chosen.texts),
            label=None if chosen.label is None else row.cells[chosen.label],
            place=table.at(row),
            fields=dict(zip(_distinct(table.columns), row.cells, strict=True)),
            columns=columns,
        )
        for row in table.rows
    ]
    for example in examples if labels else []:
        DataError.require(example.label, f"{example.place}: the label is missing")
    for index in chosen.texts:
        DataError.require(
            any(table.column(index)), f"{file}: the column {table.columns[index]!r} has no text in any row"
        )
    report("Keeping", "empty text", [example.place for example in examples if not all(example.texts)])
    return table, examples


def _distinct(names: Sequence[str]) -> list[str]:
    return [name if name not in names[:index] else f"{name}_{index + 1}" for index, name in enumerate(names)]


def text_inputs(file: TextFile, options: DataOptions, head: HeadConfig) -> Iterator[TableExample]:
    """A table, or one text a line."""
    n_texts = len(options.text or head.settings.get("text_columns", [""]))
    is_piped = str(file.path) == "-"
    if file.suffix in TABLE_SUFFIXES or n_texts > 1 or (options.text and not is_piped):
        yield from table_examples(file, options, head, labels=None)[1]
        return
    for row in input_rows(file, options.text[0] if options.text else None):
        yield TableExample(texts=(row.text,), place=row.place, fields=row.fields or {"text": row.text})


class TableTask(SequenceTask[TableExample]):
    def inputs(self, file: TextFile, options: DataOptions) -> Iterator[TableExample]:
        return text_inputs(file, options, self.head.config)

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
