"""Labelled spans of characters, as spaCy, doccano, Prodigy, Label Studio and CLUENER write them."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from permlm.data.cells import spelled
from permlm.data.records import pick, pick_offset
from permlm.errors import DataError
from permlm.messages import Tally, excerpt
from permlm.tasks.common.chunks import Chunk

_BLANK = "\u200b\u200e\u200f\u2060\ufeff"  # besides white space


class SpanReader:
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
