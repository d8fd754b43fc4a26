"""Minimal pairs in a table: a better text and a worse one on each row."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from permlm.data.columns import find_column, named_column
from permlm.data.contexts import context_column
from permlm.data.reader import Source, read_records
from permlm.data.records import ReadHints, Record
from permlm.errors import DataError, SettingsError
from permlm.messages import arg, either, listing, note
from permlm.settings import ReadOptions

_NAMES = [("sentence_good", "sentence_bad"), ("good", "bad"), ("better", "worse"), ("grammatical", "ungrammatical")]
_BLIMP_GROUP = "UID"


class Pair(NamedTuple):
    better: str
    worse: str
    context: str | None
    group: str | None
    record: Record


def read_pairs(
    source: Source, options: ReadOptions, texts: Sequence[str], group: str | None, context: str | None
) -> Iterator[Pair]:
    """`texts`, `group` and `context` name columns."""
    twice = either("--text twice", "`text` two columns")
    SettingsError.require(len(texts) in (0, 2), f"give {twice}: for the better text, and then for the worse")
    likely = [name for names in _NAMES for name in names]
    records = read_records(source, ReadHints(options, "table", texts, group, likely, folders=True))
    if not records.sample:
        return
    named = next((names for names in _NAMES if all(find_column(records, name) for name in names)), ())
    if not (texts or named):
        how = either("--text BETTER --text WORSE", "`text=[better, worse]`")
        raise DataError(f"{records.source} has the columns {listing(records.columns)}; name the two with {how}")
    better, worse = (named_column(records, name, "text") for name in texts or named)
    is_blimp = better == _NAMES[0][0] and _BLIMP_GROUP in records.columns
    column = named_column(records, group, "group") if group else _BLIMP_GROUP if is_blimp else None
    if not texts:
        note(f"{records.source}: {better!r} should score higher than {worse!r} ({arg('text')} names others)")
    before = context_column(records, context, [better, worse])
    for record in records:
        both = record.cell(better), record.cell(worse)
        DataError.require(all(both), f"{record.place}: one text of the pair is empty")
        yield Pair(
            *both, None if before is None else record.text(before), column and (record.cell(column) or "(none)"), record
        )
