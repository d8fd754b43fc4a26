"""Which columns of a table hold the texts and the label: by the flags, else by name, else by content."""

import re
from collections.abc import Sequence

from permlm.data.cells import are_classes, are_texts, is_number, plain_name
from permlm.data.records import ReadHints, Records
from permlm.data.sentences import SENTENCE_COLUMNS, WORD_COLUMNS
from permlm.errors import DataError, SettingsError
from permlm.messages import arg, either, listing

# Within each tuple the names are equally likely; earlier tuples win.
_LABELS = (
    ("label", "labels", "goldlabel", "标签"),
    ("class", "target", "category", "sentiment", "polarity", "intent", "quality", "isduplicate", "y", "类别", "分类"),
    ("score", "rating", "stars", "similarity", "value", "评分", "分数"),
)
_TEXTS = (
    "text",
    "sentence",
    "review",
    "content",
    "comment",
    "message",
    "tweet",
    "body",
    "sequence",
    "文本",
    "评论",
    "内容",
    "句子",
)
_PAIRS = (
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("text", "textpair"),
)
TAG_COLUMNS = ("nertags", "tags", "labels", "label", "tag", "nertag", "ner", "upos", "postags", "pos")
_OTHER_NAMES = ("sentence1", "text1", "texta", "question1", "context", "options", "choices", "answer")
_IDENTIFIER = re.compile(r"(?i)(^|[\W_])(id|idx|index|uid|guid|url|date|time|timestamp)$|^unnamed|^编号$|^序号$")
_TIME = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}\b.{0,24}")


def header_names(hints: ReadHints) -> set[str]:
    """The column names, as `plain_name` spells them, that mark a row as the header."""
    asked = [name for name in (*hints.texts, hints.label, *hints.likely_names) if name and not name.isdecimal()]
    usual = [*_TEXTS, *(name for names in _LABELS + _PAIRS for name in names), *_OTHER_NAMES]
    return {*usual, *WORD_COLUMNS, *SENTENCE_COLUMNS, *map(plain_name, asked)} - {""}


def find_column(records: Records, name: str) -> str | None:
    """By its name, or else by its number from 1."""
    for spelling in (str.strip, plain_name):
        matches = [column for column in records.columns if spelling(column) == spelling(name)]
        count = max(len(matches), sum(spelling(column) == spelling(name) for column in records.names))
        DataError.require(count <= 1, f"{records.source} has {count} columns named {name!r}; give the number of one")
        if matches:
            return matches[0]
    return records.columns[int(name) - 1] if name.isdecimal() and 1 <= int(name) <= len(records.columns) else None


def named_column(records: Records, name: str, setting: str) -> str:
    """`setting` is the argument that gave the name."""
    if (column := find_column(records, name)) is None:
        raise DataError(f"{arg(setting, name)}: {records.source} has no such column, only {listing(records.columns)}")
    return column


def label_columns(records: Records) -> list[str]:
    """The columns with a usual name for a label."""
    return [column for column in records.columns if plain_name(column) in _LABELS[0]]


def text_columns(records: Records) -> list[str]:
    """The columns with a usual name for a text."""
    return [column for column in records.columns if plain_name(column) in _TEXTS]


def choose_label(records: Records, name: str | None, texts: Sequence[str], numbers: bool = False) -> str:
    """`texts` are the columns that the user named as texts."""
    taken = [named_column(records, text, "text") for text in texts]
    if name:
        column = named_column(records, name, "label")
        SettingsError.require(column not in taken, f"{arg('text')} and {arg('label')} name the same column")
        return column

    def fits(column: str) -> bool:
        values = list(filter(None, records.column(column)))
        if not numbers:
            return are_classes(values)
        counts_rows = values in ([str(n + first) for n in range(len(values))] for first in (0, 1))
        return 2 * sum(map(is_number, values)) > len(values) and not counts_rows

    candidates = [column for column in records.columns if column not in (*taken, *records.hidden)]
    for names in _LABELS:
        named = [x for x in candidates if plain_name(x) in names and (names is _LABELS[0] or fits(x))]
        if len(named) > 1:
            raise _unclear(records, "labels", "label", named)
        if named:
            return named_column(records, named[0], "label")
    fitting = [x for x in candidates if not _IDENTIFIER.search(x) and plain_name(x) not in _TEXTS and fits(x)]
    fitting = [column for column in fitting if len(set(records.column(column))) > 1] or fitting
    fitting = [column for column in fitting if not are_texts(records.column(column))] or fitting
    if len(fitting) != 1:
        raise _unclear(records, "labels", "label", fitting)
    return fitting[0]


def choose_texts(
    records: Records, names: Sequence[str], count: int | None, without: Sequence[str] = (), setting: str = "text"
) -> list[str]:
    """One column, or two for a pair. `count` is how many are needed, where that is known."""
    how = either("once for a single text, or twice for a pair", "one column for a single text, or two for a pair")
    SettingsError.require(len(names) <= 2, f"give {arg('text')} {how}")
    if not records.has_columns:
        columns = ["text"]
    elif names:
        columns = [named_column(records, name, setting) for name in names]
    else:
        excluded = {*without, *records.hidden}
        columns = _guess_texts(records, [x for x in records.columns if x not in excluded], count, setting)
    if count not in (None, len(columns)):
        raise DataError(f"this model takes {count} text column(s); give {arg('text')} for each")
    return columns


def _guess_texts(records: Records, candidates: list[str], count: int | None, setting: str) -> list[str]:
    names = {plain_name(column): column for column in candidates if records.has_header}
    for first, second in _PAIRS if count != 1 else ():
        if first in names and second in names:
            return [names[first], names[second]]
    if "text" in names and count == 1:
        return [named_column(records, names["text"], setting)]
    words = [x for x in candidates if not all(is_number(y) or _TIME.fullmatch(y) or not y for y in records.column(x))]
    wordy = {column: None for column in words if not _IDENTIFIER.search(column) and are_texts(records.column(column))}
    numbered = [(name, re.sub(r"a$", "b", name.replace("1", "2"))) for name in names if names[name] in wordy]
    pairs = [[names[first], names[second]] for first, second in numbered if second != first and second in names]
    if len(pairs) == 1 and count != 1:
        return pairs[0]
    named = [named_column(records, column, setting) for name, column in names.items() if name in _TEXTS]
    found = named if named and count != 2 else list(wordy) or words
    if len(found) == (count or 1) or (len(found) == 2 and not records.has_header and count is None):
        return found
    raise _unclear(
        records, "text", setting, found, "" if count == 1 else either(" (twice for a pair)", " (two for a pair)")
    )


def _unclear(records: Records, what: str, setting: str, candidates: Sequence[str], remark: str = "") -> DataError:
    found = f"could be any of {listing(candidates)}" if candidates else f"is not clear among {listing(records.columns)}"
    return DataError(f"{records.source}: the column of {what} {found}; name it with {arg(setting)}{remark}")
