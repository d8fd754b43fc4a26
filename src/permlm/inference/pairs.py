"""Minimal pairs: how often a model prefers the better of two texts."""

import math
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import tee
from pathlib import Path
from typing import Any

from permlm.data.cells import folded
from permlm.data.pairs import Pair
from permlm.data.sheet import write_sheet
from permlm.errors import DataError
from permlm.inference.score import Scorer, TextInParts
from permlm.merging import input_columns
from permlm.messages import report, say

_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class PairAccuracy:
    group: str | None  # None for the total
    accuracy: float
    n_pairs: int
    low: float  # Wilson's 95% interval
    high: float


def pair_accuracies(scorer: Scorer, pairs: Iterable[Pair], out: Path | None = None) -> list[PairAccuracy]:
    """One for each group, and then the total. A tie counts as wrong. `out` gets a row for each pair."""
    pairs, again = tee(pairs)
    scores = scorer(TextInParts([text], pair.context) for pair in pairs for text in (pair.better, pair.worse))
    n_right, n_pairs, ties = Counter[str | None](), Counter[str | None](), []
    spellings: dict[str, str] = {}  # a group is named as its first pair spells it

    def counted() -> Iterator[dict[str, Any]]:
        for better, (*_, group, record) in zip(scores, again, strict=True):
            name = group and spellings.setdefault(folded(group), group)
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


def _accuracy(group: str | None, n_right: int, n_pairs: int) -> PairAccuracy:
    centre = (n_right + _Z**2 / 2) / (n_pairs + _Z**2)
    reach = _Z * math.sqrt(n_right * (n_pairs - n_right) / n_pairs + _Z**2 / 4) / (n_pairs + _Z**2)
    return PairAccuracy(group, n_right / n_pairs, n_pairs, max(0.0, centre - reach), min(1.0, centre + reach))
