"""Sentences that come as words: a list in one row, or a row for each word. Each gets its `text`."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

from permlm.data.cells import join_words, plain_name, structured
from permlm.data.records import ReadHints, Record, Records
from permlm.merging import input_columns
from permlm.messages import arg, note

WORD_COLUMNS = ("tokens", "words", "token", "word", "form")
SENTENCE_COLUMNS = ("sentenceid", "sentid", "sentenceidx", "sentenceno", "sentence")
_SENTENCE_ID = re.compile(r"(?i)(sentence:? )?[!-~]*")


def words_of(value: Any) -> list[str] | None:
    words = structured(value)
    return words if isinstance(words, list) and all(isinstance(word, str) for word in words) else None


def as_sentences(records: Records, hints: ReadHints) -> Records:
    names = {plain_name(column): column for column in records.columns}
    word = next((names[name] for name in WORD_COLUMNS if name in names), None)
    if word is None:
        return records
    if all(words_of(record.get(word)) is not None for record in records.sample if record.fields):
        if names.keys() & {"text", "sentence"}:
            return records
        return replace(records, stream=(_with_text(record, word) if record.fields else record for record in records))
    sentence = next((names[name] for name in SENTENCE_COLUMNS if name in names), None)
    wants_rows = hints.keeps_rows or hints.options.layout or (hints.texts and hints.expected != "conll")
    if sentence is None or wants_rows or not _numbers_sentences(records.column(sentence)):
        return records
    hint = f"{arg('layout', records.layout)} keeps each row"
    note(f"{records.source}: rows with the same {sentence!r} are one sentence ({hint})")
    return replace(records, stream=_grouped(records, sentence, word))


def _numbers_sentences(cells: list[str]) -> bool:
    """Only a sentence's first row need have its id."""
    n_repeats = sum(cell in ("", before) for before, cell in pairwise(cells))
    return 2 * n_repeats >= len(cells) and all(map(_SENTENCE_ID.fullmatch, cells))


def _with_text(record: Record, column: str) -> Record:
    words = words_of(record.get(column))
    if words is None:
        return record
    text = {"text": join_words(words)[0]}
    return record._replace(fields=input_columns(record.fields, text) | text)


def _grouped(records: Records, sentence: str, word: str) -> Iterator[Record]:
    def joined(rows: list[Record]) -> Record:
        fields: dict[str, Any] = {column: [row.cell(column) for row in rows] for column in records.columns}
        fields[sentence] = rows[0].get(sentence)
        return _with_text(Record(rows[0].place, fields, [row.place for row in rows]), word)

    rows: list[Record] = []
    for record in records:
        if rows and record.cell(sentence) not in ("", rows[0].cell(sentence)):
            yield joined(rows)
            rows = []
        if record.fields:
            rows.append(record)
    yield joined(rows)
