"""The three things that a job can ask of the engine: to score tokens, to decode them, and to give their states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from permlm.model.decoding import DecodeState as DecodeState
from permlm.model.memory import Memory


@dataclass(eq=False)
class Stream:
    """One long text that is read a window at a time. Each request that names it sees the earlier ones in memory."""

    backwards: bool = False  # the windows come from right to left
    # The engine keeps these two up to date.
    memory: Memory | None = None
    unkept: list[int] = field(default_factory=list)  # the last tokens, which the next window reads again


@dataclass(frozen=True)
class ScoringRequest:
    """How likely are these tokens, in this order, given the others?"""

    ids: np.ndarray
    order: np.ndarray  # indices of the targets, in the order of prediction; all other tokens are context
    n_shared: int = 0  # leading tokens that other requests may start with too, and that see none of the rest
    is_rough: bool = False  # a target need not see the earlier ones, so that any model takes one short pass
    stream: Stream | None = None


# What to report of each target. It takes [P, V] log-probabilities and the [P, 1] true tokens, and gives [P] or [P, K].
Measure = Callable[[Tensor, Tensor], Tensor]


def log_prob_of_label(log_probs_PV: Tensor, labels_P1: Tensor) -> Tensor:
    return log_probs_PV.gather(1, labels_P1)[:, 0]


def whole_distribution(log_probs_PV: Tensor, labels_P1: Tensor) -> Tensor:
    return log_probs_PV


class Choice(NamedTuple):
    """The rows to go on with. A row may be dropped or repeated, as in a beam search. With none, the request is done."""

    rows: Sequence[int] = ()
    tokens: Sequence[int] = ()  # one for each, at the current target
    places: Sequence[int] = ()  # in a free order: for each, the number of that target among its open ones


@dataclass(frozen=True)
class DecodeRequest:
    """Fill the targets of `start` one after another. It begins as one row."""

    start: DecodeState
    # It takes the step, from 0, and [rows, P, V] logits: of the next target, or in a free order of each open one.
    choose: Callable[[int, Tensor], Choice]
    most_rows: int = 1  # that a choice keeps
    stream: Stream | None = None


@dataclass(frozen=True)
class StatesRequest:
    """The content stream of these tokens. By default each sees every other, or in a decoder those on its left."""

    ids: Sequence[int]
    segments: Sequence[int] | None = None
    ranks: Sequence[int] | None = None
    stream: Stream | None = None
