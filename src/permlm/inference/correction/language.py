"""What a language gives the search: proposals, and the cost of each kind of mistake."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from functools import cached_property
from typing import NamedTuple

from permlm.engine.engine import Engine
from permlm.inference.correction.clues import Clues
from permlm.inference.correction.passages import Passage


class Mistake(NamedTuple):
    kind: str  # as the user sees it
    cost: float  # in nats: how much likelier a suggestion must make the text. It stands for how rare the mistake is
    to_be_sure: float = 4.0  # how many more nats make it an edit
    doubt: float = 0.4  # times the new tokens' surprise is added to the cost
    is_certain: bool = False  # the word is wrong whatever its context, as one that no dictionary has


class Proposal(NamedTuple):
    start: int  # characters of the passage
    end: int
    new: str
    mistake: Mistake
    estimate: float  # of its gain, from the clues
    extra_cost: float = 0.0  # of this one, beyond its kind's

    @property
    def cost(self) -> float:
        return self.mistake.cost + self.extra_cost


class Language(ABC):
    """One is made for each document."""

    letters = r"\p{L}"  # of its script
    least_share = 0.0  # of a vocabulary's tokens with letters. A model with fewer in this script was not made for it

    def __init__(self, engine: Engine, document: str) -> None:
        self.engine, self.document = engine, document

    @cached_property
    def is_known(self) -> bool:
        """A model that barely reads a language finds right text unlikely too, so its gains prove nothing."""
        where = self.engine.tokenizer.where
        return bool(where(self.letters).sum() >= self.least_share * where(Language.letters).sum())

    @abstractmethod
    def variety(self, passage: Passage) -> Hashable:
        """Something true if the passage is in this language. It holds all that the proposals need from the document."""

    @abstractmethod
    def propose(self, clues: Clues, variety: Hashable) -> Iterator[Proposal]: ...

    @abstractmethod
    def times_used(self, passage: Passage, proposal: Proposal) -> int:
        """How often the document has the term that this would change. Common words are no terms."""
