"""Tables whose rows are the parts of texts: a word or a region on each row, as studies of reading store them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from permlm.data.cells import are_texts, folded, is_wordy, plain_name
from permlm.data.columns import find_column, named_column, text_columns
from permlm.data.records import Record, Records
from permlm.data.sentences import WORD_COLUMNS, words_of
from permlm.errors import DataError
from permlm.messages import Tally, arg, excerpt, note, warn
from permlm.text.scripts import ends_sentence

# The plain names of columns, by what they usually hold.
_NO = "(id|idx|index|n|no|nr|num|number)"
_ITEMS = f"(item|story|stimulus|stim|passage|paragraph|doc|document){_NO}?|text{_NO}"
_SENTENCES = f"(sentence|sent){_NO}?"
_TRIALS = f"trial{_NO}?"
_READERS = f"(subject|subj|participant|worker|reader|list){_NO}?"
_CONDITIONS = rf"(condition|cond|context|version)(\d|name|label|code|{_NO})?"
_REGIONS = f"(region|roi|segment|chunk|part){_NO}?"
_POSITIONS = f"zone|position|pos|(word|token|ia)({_NO}|pos|position|order)(in.*)?"
_NUMBER = re.compile(r"(?i)(?:[rsw]|region|sentence:?|word)?[ _]?(-?\d+(?:\.\d+)?)")
_NO_COLUMN: dict[str, list[str] | None] = {"all": [], "none": None}  # the keys that these values of --join-by mean


class Part(NamedTuple):
    text: int  # from 1, in the order in which the texts first appear
    number: int  # from 1, in its text


@dataclass(frozen=True)
class _Table:
    """One way to read a table: `column` holds the parts, and rows that agree in `keys` are one text."""

    records: Records
    column: str
    keys: Sequence[str] = ()

    def named(self, pattern: str) -> list[str]:
        """The other columns whose names match. One that holds whole sentences is left out, since it is not an id."""
        found = [x for x in self.records.columns if re.fullmatch(pattern, plain_name(x)) and x != self.column]
        return [x for x in found if not all(len(cell.split()) > 2 for cell in filter(None, self.records.column(x)))]

    @cached_property
    def has_words(self) -> bool:
        return fmean(not is_wordy(cell) for cell in self.records.column(self.column)) >= 0.9

    @cached_property
    def texts(self) -> list[list[Record]]:
        """The rows of each text, in the file's order. Some files give a text's id on its first row only."""
        found: dict[tuple[str, ...], list[Record]] = {}
        key: tuple[str, ...] = ()
        for record in filter(lambda record: record.fields, self.records.sample):
            own = tuple(folded(record.cell(name)) for name in self.keys)
            found.setdefault(key := own if any(own) else key, []).append(record)
        return list(found.values())

    @cached_property
    def numbering(self) -> list[str]:
        """The columns that put a text's parts in order, from the coarsest to the finest."""
        kinds = [
            [x for x in self.named(pattern) if x not in self.keys and self._numbers_parts(x)]
            for pattern in (_SENTENCES, _REGIONS, _POSITIONS)
        ]
        return [max(kind, key=lambda name: len(set(self.records.column(name)))) for kind in kinds if kind]

    def _numbers_parts(self, column: str) -> bool:
        numbers = [[_number(row, column) for row in rows] for rows in self.texts]
        if all(len(own) == 1 for own in numbers) or fmean(x is not None for own in numbers for x in own) < 0.9:
            return False
        # "word_id" may be an id in a vocabulary. It is taken for a position only if a text's ids lie close together.
        distinct = [{number for number in own if number is not None} for own in numbers]
        is_dense = all(max(own) - min(own) < 2 * len(own) for own in distinct if own)
        return is_dense or not re.fullmatch("(word|token)id", plain_name(column))

    @cached_property
    def numbers_each_part(self) -> bool:
        """Whether each part has its own number. Rows with the same number are then one part, from several readers."""
        finest = _POSITIONS if self.has_words else f"{_POSITIONS}|{_REGIONS}"
        return bool(set(self.numbering) & set(self.named(finest)))

    def places(self, rows: list[Record]) -> list[tuple[float, ...]]:
        """For each row of a text, what to sort it by."""
        places = [tuple(_needed_number(row, name) for name in self.numbering) for row in rows]
        return places if self.numbers_each_part else [(*place, index) for index, place in enumerate(places)]

    def clash(self) -> str | None:
        """A message about two rows that have the same position in one text but differ, if there are any."""
        for rows in self.texts:
            firsts: dict[object, Record] = {}
            for place, row in zip(self.places(rows), rows, strict=True):
                if (other := firsts.setdefault(place, row).cell(self.column)) != row.cell(self.column):
                    return (
                        f"{row.place}: {excerpt(row.cell(self.column))} has the same "
                        f"{_listed([*self.keys, *self.numbering])} as {excerpt(other)} on an earlier row"
                    )
        return None

    def varies(self, column: str) -> bool:
        return any(len({row.cell(column) for row in rows} - {""}) > 1 for rows in self.texts)


def find_parts(records: Records, column: str, join_by: Sequence[str], context: str | None) -> list[Part] | None:
    """Each record's place in a text, or None if every row is a text of its own. A table of parts is read whole."""
    context = context if context in records.columns else None
    if not join_by:
        keys = _likely_keys(_Table(records, column), context)
    elif len(join_by) == 1 and join_by[0] in _NO_COLUMN and not find_column(records, join_by[0]):
        keys = _NO_COLUMN[join_by[0]]
    else:
        keys = [named_column(records, name, "join_by") for name in join_by]
    if keys is None:
        return None
    table = _Table(records.whole(), column, keys)
    if clash := table.clash():
        raise _unclear(clash)
    if context and table.varies(context):
        raise _unclear(f"{records.source}: the rows of one text differ in {context!r}, which is their context")
    if not join_by:
        hint = f"{arg('join_by')} names others, or none"
        note(f"{records.source}: rows with the same {_listed(keys)} are one text ({hint})")
    return _numbered(table)


def word_column(records: Records) -> str | None:
    """The column of a table with a word on each row, unless another column holds each row's own text."""
    word = next((column for column in records.columns if plain_name(column) in WORD_COLUMNS), None)
    if word is None or any(words_of(record.get(word)) is not None for record in records.sample):
        return None
    words, named = records.column(word), text_columns(records)
    for column in records.columns:
        cells = records.column(column)
        if column == word or all(map(_NUMBER.fullmatch, filter(None, cells))) or plain_name(column) == "context":
            continue
        repeats = 2 * len(set(cells)) < len(cells)
        if column in named and not (repeats and fmean(map(str.__contains__, cells, words)) > 0.9):
            return None
        if are_texts(cells) and not repeats:
            return None
    return word


def _likely_keys(table: _Table, context: str | None) -> list[str] | None:
    """The columns that identify a text, if it is clear that rows are parts of texts, and which columns those are."""
    records = table.records
    items, sentences, trials = table.named(_ITEMS), table.named(_SENTENCES), table.named(_TRIALS)
    conditions = [name for name in table.named(_CONDITIONS) if name != context]
    ids = items + sentences or trials
    table = replace(table, keys=ids + conditions)
    # If the parts are not numbered, or readers saw different versions, each reader's rows are a text of their own.
    if ids and (not table.numbers_each_part or table.clash()):
        table = replace(table, keys=list(dict.fromkeys([*table.keys, *trials, *table.named(_READERS)])))
    has_parts = bool(ids) and any(len(set(table.places(rows))) > 1 for rows in table.texts)
    if context and not (has_parts and table.numbers_each_part and not table.varies(context)):
        return None  # the rows are endings of their contexts
    if not (has_parts and _are_parts(table)):
        if _run_on(table):
            raise _unclear(f"{records.source}: its rows read as parts of texts, but no column clearly says of which")
        if has_parts and table.named(f"{_REGIONS}|{_POSITIONS}"):
            hint = f"{arg('join_by')} names the columns that identify a text"
            note(f"{records.source}: each row is scored alone ({hint})")
        return None
    table = replace(table, records=records.whole())
    if doubt := _doubt(table, items, sentences):
        raise _unclear(doubt)
    return list(table.keys)


def _are_parts(table: _Table) -> bool:
    """Whether the rows are words, numbered regions, or pieces of which only a text's last one ends a sentence."""
    if table.has_words or set(table.numbering) & set(table.named(_REGIONS)):
        return True
    ends = [[bool(ends_sentence(row.cell(table.column))) for row in rows] for rows in table.texts]
    return fmean(len(own) > 1 and own[-1] and not own[0] for own in ends) > 0.5


def _run_on(table: _Table) -> bool:
    """Whether sentences run from row to row: a row starts with a capital after a full stop, and otherwise not."""
    cells = table.records.column(table.column)
    steps = list(pairwise(cells))
    opening = [not cell[:1].islower() for before, cell in steps if ends_sentence(before)]
    inside = [not cell[:1].isupper() for before, cell in steps if not ends_sentence(before)]
    share = fmean(bool(ends_sentence(cell)) for cell in cells)
    is_cut_up = table.has_words or (table.named(f"{_REGIONS}|{_POSITIONS}") and any(x[:1].islower() for x in cells))
    if not (is_cut_up and len(inside) > 3 and 0.01 < share < 0.5):
        return False
    return fmean(opening or [True]) > 0.8 and fmean(inside) > 0.5


def _doubt(table: _Table, items: list[str], sentences: list[str]) -> str | None:
    """Why the likely columns may not be those that identify a text."""
    source = table.records.source
    by_item = replace(table, keys=[name for name in table.keys if name not in sentences])
    if items and len(by_item.texts) < len(table.texts):
        return f"{source}: a text could be a whole {items[0]!r}, or one {sentences[0]!r} of it"
    if table.numbers_each_part:
        return None
    for rows in table.texts:
        for column in (name for name in table.records.columns if name != table.column):
            changes = [(a, b) for a, b in pairwise(rows) if a.cell(column) != b.cell(column) != ""]
            first = rows[0].cell(table.column)
            if 0 < 2 * len(changes) < len(rows) and all(
                ends_sentence(a.cell(table.column)) or b.cell(table.column) == first for a, b in changes
            ):
                return f"{changes[0][1].place}: a new text seems to start where {column!r} changes"
    line = {id(record): number for number, record in enumerate(x for x in table.records.sample if x.fields)}
    strays = (b for rows in table.texts for a, b in pairwise(rows) if line[id(b)] > line[id(a)] + 1)
    if not table.numbering and (stray := next(strays, None)):
        return f"{stray.place}: an earlier text had the same {_listed(table.keys)}"
    return None


def _numbered(table: _Table) -> list[Part]:
    parts: dict[int, Part] = {}  # by the identity of a record
    gaps = Tally("a word may be missing, since the numbers skip before", "row")
    for text, rows in enumerate(table.texts, 1):
        places = table.places(rows)
        numbers = {place: number for number, place in enumerate(sorted(set(places)), 1)}
        parts |= {id(row): Part(text, numbers[place]) for row, place in zip(rows, places, strict=True)}
        for before, place in pairwise(numbers) if table.numbers_each_part and table.has_words else ():
            if before[:-1] == place[:-1] and place[-1] - before[-1] > 1:
                gaps.add(rows[places.index(place)].place if not gaps.count else "")
    if gaps.count:
        warn(str(gaps))
    # An empty line of JSON Lines is an empty text, after all the others.
    return [parts.get(id(record), Part(len(table.texts) + 1, 1)) for record in table.records.sample]


def _number(row: Record, column: str) -> float | None:
    return float(match[1]) if (match := _NUMBER.fullmatch(row.cell(column))) else None


def _needed_number(row: Record, column: str) -> float:
    if (number := _number(row, column)) is None:
        raise _unclear(f"{row.place}: {column!r} orders the parts of a text, but holds {excerpt(row.cell(column))}")
    return number


def _listed(columns: Sequence[str]) -> str:
    return " and ".join(map(repr, columns))


def _unclear(cause: str) -> DataError:
    return DataError(
        f"{cause}. Give {arg('join_by')} for each column that identifies a text; "
        f"{arg('join_by', 'all')} for one text, or {arg('join_by', 'none')} to score each row alone"
    )
