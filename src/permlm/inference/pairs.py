"""Minimal pairs: how often a model prefers the better of two texts."""

import math
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any

from permlm.console import input_columns, report, say
from permlm.data.columns import find_column, named_column
from permlm.data.reader import Source, read_records
from permlm.data.records import Record, Request
from permlm.data.sheet import write_sheet
from permlm.errors import DataError, SettingsError
from permlm.inference.score import Scorer
from permlm.settings import ReadOptions

_NAMES = [("sentence_good", "sentence_bad"), ("good", "bad"), ("better", "worse"), ("grammatical", "ungrammatical")]
_BLIMP_GROUP = "UID"
_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class PairAccuracy:
    group: str | None  # None for the total
    accuracy: float
    n_pairs: int
    low: float  # Wilson's 95% interval
    high: float


def pair_accuracies(
    scorer: Scorer,
    sources: Sequence[Source],
    texts: Sequence[str],
    group: str | None,
    options: ReadOptions,
    out: Path | None = None,
) -> list[PairAccuracy]:
    """One for each group, and then the total. A tie counts as wrong. `out` gets a row for each pair."""
    SettingsError.require(len(texts) in (0, 2), "give --text twice: for the better text, and then for the worse")
    pairs, again = tee(pair for source in sources for pair in _pairs(source, texts, group, options))
    scores = scorer((text, record.cell("context")) for record, _, *both in pairs for text in both)
    n_right, n_pairs, ties = Counter[str | None](), Counter[str | None](), []

    def counted() -> Iterator[dict[str, Any]]:
        for better, (record, name, *_) in zip(scores, again, strict=True):
            worse = next(scores)
            # Two texts that the tokenizer spells alike differ by rounding alone.
            if is_tie := math.isclose(better.log_prob, worse.log_prob, rel_tol=1e-6):
                ties.append(record.place)
            is_right = int(better.log_prob > worse.log_prob and not is_tie)
            n_pairs.update({name, None})
            n_right.update(dict.fromkeys({name, None}, is_right))
            own = {"better_log_prob": better.log_prob, "worse_log_prob": worse.log_prob, "right": is_right}
            yield input_columns(record.fields, own) | own
        DataError.require(n_pairs, "there are no pairs to score")

    if out:
        say(f"Wrote {write_sheet(out, counted()):,} pair(s) to {out}")
    else:
        deque(counted(), 0)
    report("Counted as wrong, with equal scores:", "pair", ties)
    return [_accuracy(name, n_right[name], n_pairs[name]) for name in [*filter(None, n_pairs), None]]


def _pairs(
    source: Source, texts: Sequence[str], group: str | None, options: ReadOptions
) -> Iterator[tuple[Record, str | None, str, str]]:
    """Each record, with its group and its two texts."""
    likely = [name for names in _NAMES for name in names]
    records = read_records(source, Request(options, "table", texts, group, likely, folders=True))
    if not records.sample:
        return
    named = next((names for names in _NAMES if all(find_column(records, name) for name in names)), ())
    if not (texts or named):
        listed = ", ".join(map(repr, records.columns[:20]))
        raise DataError(f"{records.source} has the columns {listed}; name the two with --text BETTER --text WORSE")
    better, worse = (named_column(records, name, "--text") for name in texts or named)
    is_blimp = better == _NAMES[0][0] and _BLIMP_GROUP in records.columns
    column = named_column(records, group, "--group") if group else _BLIMP_GROUP if is_blimp else None
    if not texts:
        say(f"{records.source}: {better!r} should score higher than {worse!r} (--text names others)")
    for record in records:
        both = record.cell(better), record.cell(worse)
        DataError.require(all(both), f"{record.place}: one text of the pair is empty")
        yield record, column and (record.cell(column) or "(none)"), *both


def _accuracy(group: str | None, n_right: int, n_pairs: int) -> PairAccuracy:
    centre = (n_right + _Z**2 / 2) / (n_pairs + _Z**2)
    reach = _Z * math.sqrt(n_right * (n_pairs - n_right) / n_pairs + _Z**2 / 4) / (n_pairs + _Z**2)
    return PairAccuracy(group, n_right / n_pairs, n_pairs, max(0.0, centre - reach), min(1.0, centre + reach))
