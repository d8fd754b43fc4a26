"""What the corrector takes and gives."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from permlm.notebook import Shown
from permlm.text.normalise import Span


class Prose(NamedTuple):
    """A paragraph as a reader sees it: with no markup, and on one line."""

    text: str
    fixed: Sequence[Span] = ()  # what is read but never changed, such as an address or what stands for a formula


@dataclass(frozen=True)
class Edit:
    start: int  # characters of the text as it was typed
    end: int
    old: str
    new: str  # the same as `old` where a word is unknown, and has no good replacement
    # In nats: how much likelier this edit alone makes the text. An estimate if the number of tokens changes.
    gain: float
    kind: str = "spelling"  # in plain words
    alternatives: list[str] = field(default_factory=list)  # for `new`, the best first


@dataclass(frozen=True)
class Correction(Shown):
    text: str
    corrected: str
    edits: list[Edit]  # are sure, and are made in `corrected`
    suggestions: list[Edit] = field(default_factory=list)  # are only shown
