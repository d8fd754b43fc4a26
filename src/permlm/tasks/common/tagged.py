"""Tagged text: words with a tag each, or a text with labelled spans."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from permlm.data.cells import find_words, join_words, plain_name, spelled, structured
from permlm.data.columns import TAG_COLUMNS, choose_texts, named_column
from permlm.data.labels import label_names
from permlm.data.reader import Source, read_records
from permlm.data.records import ReadHints, Record, Records, pick, pick_offset
from permlm.data.sentences import WORD_COLUMNS, words_of
from permlm.errors import DataError
from permlm.messages import Tally, arg, excerpt, note, report
from permlm.model.heads import HeadConfig
from permlm.settings import ColumnOptions, DataOptions
from permlm.tasks.common.chunks import Chunk, Scheme, chunks_of, scheme_of, standard_tags, stray_tags
from permlm.tasks.common.classes import matched
from permlm.tasks.common.task import Example
from permlm.text.checks import check_text
from permlm.text.normalise import Span

_SPAN_COLUMNS = ("spans", "entities", "labels", "label", "ner")
_BLANK = "\u200b\u200e\u200f\u2060\ufeff"  # besides white space


@dataclass(frozen=True, kw_only=True)
class TagExample(Example):
    spans: list[Chunk] | None = None  # in characters
    words: list[Span] | None = None  # where the file has split the text itself; then it is scored word by word
    scheme: Scheme = "iob2"


def untagged(source: Source, options: ColumnOptions) -> Iterator[TagExample]:
    expected = "table" if options.text else "lines"
    records = read_records(source, ReadHints(options, expected, options.text or [], options.label))
    if not records.sample:
        return
    words = _word_column(records, options)
    text = None if words else choose_texts(records, options.text or [], 1)[0]
    if text and len(records.columns) > 1:
        note(f"{records.source}: text in column {text!r} ({arg('text')} names another)")
    for record in records:
        if text:
            yield TagExample(texts=(_text(record, text),), place=record.place, fields=record.fields)
            continue
        tokens, fields = _words(record, words or ""), record.fields
        own = join_words(tokens)[0] if record.get("text") is None else _text(record, "text")
        spans = find_words(own, tokens)
        if spans is None and records.layout == "conll":  # each word of a contraction such as "du" gets a tag
            own, spans = join_words(tokens)
            fields = fields | {"text": own}
        yield TagExample(texts=(own,), words=spans, place=record.place, fields=fields)


def read_tagged(source: Source, options: DataOptions, head: HeadConfig | None) -> list[TagExample]:
    records = read_records(source, ReadHints(options, "conll", options.text or [], options.label)).whole()
    if not records.sample:
        return []
    asked = [named_column(records, options.label, "label")] if options.label and records.has_columns else []
    spans = next((x for x in asked or _columns(records, _SPAN_COLUMNS) if _holds_spans(records, x)), None)
    words, tags = _word_column(records, options), next(iter(asked or _columns(records, TAG_COLUMNS)), None)
    if spans and (not words or any(record.get(spans) for record in records)):
        examples = _from_spans(records, options, spans)
    elif words and tags:
        examples = _from_words(records, options, words, tags, head)
    else:
        raise DataError(
            f"{records.sample[0].place}: expected words with their tags, or a text with its spans, but found only "
            f"{', '.join(records.columns[:20])}; {arg('text')} and {arg('label')} name the columns"
        )
    return examples and _with_known_labels(examples, head)


def _columns(records: Records, names: Sequence[str]) -> list[str]:
    found = {plain_name(column): column for column in records.columns}
    return [found[name] for name in names if name in found]


def _word_column(records: Records, options: ColumnOptions) -> str | None:
    asked = [named_column(records, options.text[0], "text")] if options.text and records.has_columns else []
    columns = asked or _columns(records, WORD_COLUMNS)
    return next((column for column in columns if words_of(records.sample[0].get(column)) is not None), None)


def _holds_spans(records: Records, column: str) -> bool:
    values = [value for record in records if (value := structured(record.get(column)))]
    return all(isinstance(x, dict) or (isinstance(x, list) and isinstance(x[0], dict | list)) for x in values[:1])


def _text(record: Record, column: str) -> str:
    """Not stripped, because offsets count its spaces too."""
    return check_text(pick(record.fields, record.place, str, column), record.place)


def _words(record: Record, column: str) -> list[str]:
    return [check_text(word, f"{record.place}: a word") for word in pick(record.fields, record.place, list, column)]


def _from_spans(records: Records, options: DataOptions, column: str) -> list[TagExample]:
    [text_column] = choose_texts(records, options.text or [], 1, without=[column])
    examples, reader, unlabelled, bare = [], _SpanReader(), [], []
    for record in records:
        text, entries = _text(record, text_column), record.get(column)
        if entries is None and column in record.fields:
            unlabelled.append(record.place)
            continue
        if entries in (None, ""):  # Label Studio leaves the field out
            bare.append(record.place)
        spans = reader.read(
            text, [] if entries in (None, "") else pick(record.fields, record.place, list | dict, column), record.place
        )
        examples.append(TagExample(texts=(text,), spans=spans, place=record.place))
    report(f"Skipped, with null for {column!r}:", "unlabelled row", unlabelled)
    report(f"Read as having no spans, with nothing for {column!r}:", "row", bare)
    reader.report()
    return examples


def _from_words(
    records: Records, options: DataOptions, word_column: str, tag_column: str, head: HeadConfig | None
) -> list[TagExample]:
    rows = [list(map(spelled, pick(record.fields, record.place, list, tag_column))) for record in records]
    found = {tag for tags in rows for tag in tags}
    names = label_names(records, tag_column, options)
    if found and all(map(str.isdecimal, found)):
        numbered = f"{records.source}: the tags are numbers"
        if head and found <= set(head.labels):  # it was trained on the numbers
            names = {}
        elif head and not head.settings and not names:  # a foreign checkpoint
            note(f"{numbered}, taken in the model's order ({arg('label_names')} gives another)")
            names = {str(number): label for number, label in enumerate(head.labels)}
        elif not names:
            note(f"{numbered} with no names, so each word is a span; give {arg('label_names')}")
    if records.has_columns:
        hint = f"or give {arg('text')} and {arg('label')}"
        note(f"{records.source}: words in column {word_column!r}, tags in {tag_column!r} ({hint})")
    usual = standard_tags({names.get(tag, tag) for tag in found})
    spelling = {tag: usual[names.get(tag, tag)] for tag in found}
    strays, scheme = stray_tags(set(spelling.values())), scheme_of(set(spelling.values()))
    examples = []
    for record, tags in zip(records, rows, strict=True):
        text, words = join_words(_words(record, word_column))
        DataError.require(len(words) == len(tags), f"{record.place} has {len(words)} words, but {len(tags)} tags")
        for index, tag in enumerate(tags):
            if tag in ("", "_") or spelling[tag] in strays:
                problem = (
                    "the label is missing"
                    if tag in ("", "_")
                    else f"the tag {tag!r} is not O, and has no prefix such as B- as the others do"
                )
                raise DataError(f"{record.word_places[index] if record.word_places else record.place}: {problem}")
        chunks = chunks_of([spelling[tag] for tag in tags], scheme)
        spans = [Chunk(words[first][0], words[last - 1][1], label) for first, last, label in chunks]
        examples.append(TagExample(texts=(text,), spans=spans, words=words, scheme=scheme, place=record.place))
    return examples


def _with_known_labels(examples: list[TagExample], head: HeadConfig | None) -> list[TagExample]:
    if head:
        tags = list(standard_tags(head.labels).values())
        scheme = scheme_of(tags)
        kinds = [chunk.label for tag in tags for chunk in chunks_of([tag], scheme)]
        head = replace(head, labels=list(dict.fromkeys(kinds)) or tags)
    rows = [[span.label for span in example.spans or []] for example in examples]
    # Plain tags are not respelled, because in some tag sets two differ only in letter case.
    if {label for row in rows for label in row} <= set(head.labels) if head else examples[0].scheme == "plain":
        return examples
    labels = matched(rows, [example.place for example in examples], {}, head)
    return [
        replace(
            example, spans=[span._replace(label=label) for span, label in zip(example.spans or [], row, strict=True)]
        )
        for example, row in zip(examples, labels, strict=True)
    ]


class _SpanReader:
    """Labelled spans of characters, as spaCy, doccano, Prodigy, Label Studio and CLUENER write them."""

    def __init__(self) -> None:
        self._trimmed = Tally("Trimmed the spaces of", "span")
        self._moved = Tally("Repaired, from its own text, the offsets of", "span")
        self._absent = Tally("Kept the offsets, though the text does not have the span's own, of", "span")

    def read(self, text: str, entries: list[Any] | dict[str, Any], place: str) -> list[Chunk]:
        listed = _cluener(entries, place) if isinstance(entries, dict) else entries
        spans = sorted({self._span(text, entry, place) for entry in listed})
        for first, second in pairwise(spans):
            DataError.require(
                first.end <= second.start, f"{place}: the spans {first[:2]} and {second[:2]} overlap, and tags cannot"
            )
        return spans

    def report(self) -> None:
        for tally in (self._moved, self._absent, self._trimmed):
            tally.report()

    def _span(self, text: str, entry: Any, place: str) -> Chunk:
        if isinstance(entry, list | tuple):
            entry = dict(zip(("start", "end", "label"), entry, strict=False))
        start, end = pick_offset(entry, place, "start", "start_offset"), pick_offset(entry, place, "end", "end_offset")
        label = pick(entry, place, str | int | list, "label", "type", "entity", "labels")
        if isinstance(label, list):
            DataError.require(len(label) == 1, f"{place}: the span {start}-{end} has {len(label)} labels, not one")
            [label] = label
        if isinstance(own := entry.get("text"), str) and own.strip() and text[start:end].strip() != own.strip():
            start, end = self._repaired(text, start, end, own, place)
        inner = text[start:end].translate(dict.fromkeys(map(ord, _BLANK), " "))
        DataError.require(
            0 <= start < end <= len(text) and inner.strip(),
            f"{place}: the span {start}-{end} covers no text, or leaves it",
        )
        if inner != inner.strip():
            self._trimmed.add(f"{place}, {excerpt(text[start:end])}")
        return Chunk(end - len(inner.lstrip()), start + len(inner.rstrip()), spelled(label))

    def _repaired(self, text: str, start: int, end: int, own: str, place: str) -> tuple[int, int]:
        """JavaScript counts an emoji as two characters, and some tools count bytes."""
        found = [match.start() for match in re.finditer(f"(?={re.escape(own)})", text)]
        (self._moved if found else self._absent).add(f"{place}, {excerpt(own)}")
        if not found:
            return start, end
        counted = (at for at in found if start in (len(text[:at].encode("utf-16-le")) // 2, len(text[:at].encode())))
        start = start if start in found else next(counted, min(found, key=lambda at: abs(at - start)))
        return start, start + len(own)


def _cluener(entries: dict[str, Any], place: str) -> Iterator[dict[str, Any]]:
    """{label: {text: [[first, last], …]}}, where the last character is part of the span."""
    for label in entries:
        for own in (mentions := pick(entries, place, dict, label, optional=True) or {}):
            for pair in pick(mentions, place, list, own, optional=True) or []:
                DataError.require(isinstance(pair, list) and len(pair) == 2, f"{place}: {own!r} needs [first, last]")
                end = pick_offset({"end": pair[1]}, place, "end") + 1
                yield {"start": pair[0], "end": end, "label": label, "text": own}
