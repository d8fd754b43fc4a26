"""What every tokenizer offers, whichever library is behind it."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import regex

from permlm.errors import SettingsError
from permlm.storage import staged, write_json
from permlm.text.normalise import Span
from permlm.text.scripts import is_word_character
from permlm.text.templates import FIRST, SECOND, Templates, usual_templates

XLNET_SPECIALS = ["<unk>", "<s>", "</s>", "<cls>", "<sep>", "<pad>", "<mask>", "<eod>", "<eop>"]
SETTINGS_FILE = "permlm_tokenizer.json"
# Version 2 adds a decoder's tokens, and version 3 special tokens and templates that are not the usual ones.
# A tokenizer is written as the lowest version that holds it.
FORMAT_VERSION = 3


@dataclass(frozen=True)
class Specials:
    unknown: int | None
    cls: int
    sep: int
    pad: int
    mask: int
    line_end: int
    document_end: int
    all: frozenset[int]  # ids that stand for no text
    # A decoder has only a start token, which is `cls`, and an end token, which serves for all the rest.
    layout: Literal["xlnet", "bert", "roberta", "decoder"] = "xlnet"


class Tokens(NamedTuple):
    ids: list[int]
    offsets: list[Span]  # start and end of each token in the text as it was typed


class Packed(NamedTuple):
    ids: list[int]
    segments: list[int]
    starts: tuple[int, int]  # where the first text begins, and the second
    cls: int  # the index of <cls>


class Spacing(NamedTuple):
    """One flag for each token."""

    spaced: np.ndarray  # it starts with a space
    suffix: np.ndarray  # it continues the word before it
    open_ended: np.ndarray  # a suffix after it is part of the same word
    blank: np.ndarray  # it is only white space
    broken: np.ndarray  # it holds only some of a character's bytes


class Tokenizer(ABC):
    file_name: str
    vocab_size: int
    special: Specials
    # pieces: a space is part of the next token. tokens: it is a token itself. dropped: WordPiece keeps none.
    spaces: Literal["pieces", "tokens", "dropped"]

    def encode(self, text: str) -> list[int]:
        """Token ids, with no special token added.

        Args:
            text: Any string. A literal `<sep>` in it is ordinary text.

        Example:
            >>> len(lm.tokenizer.encode("The cat"))
            2
        """
        return self.encode_batch([text])[0]

    def decode(self, ids: Iterable[int]) -> str:
        """The text of the ids, as the tokenizer normalised it.

        Args:
            ids: Token ids.

        Example:
            >>> lm.tokenizer.decode(lm.tokenizer.encode("The  cat"))
            'The cat'
        """
        return self._decode(checked_ids(ids, self.vocab_size))

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def tokenize(self, text: str, *, continues: bool = False) -> Tokens:
        """`ids`, and their `offsets`: each token's start and end in the text as it was typed.

        Args:
            text: Any string.
            continues: It goes on from another text, so it starts a new word only if it starts with a space.

        Example:
            >>> lm.tokenizer.tokenize("The cat").offsets[0]
            (0, 3)
        """

    @abstractmethod
    def piece(self, token: int) -> str:
        """The token as the vocabulary spells it.

        Args:
            token: An id.

        Example:
            >>> lm.tokenizer.piece(6)
            '<mask>'
        """

    @abstractmethod
    def with_terms(self, terms: Sequence[str]) -> "Tokenizer":
        """A copy with a new token for each term, after all the others."""

    @abstractmethod
    def serialised(self) -> bytes: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    def settings(self) -> dict[str, Any]:
        return {"format_version": 1, "file": self.file_name}

    def save(self, folder: Path) -> None:
        with staged(folder / self.file_name) as draft:
            draft.write_bytes(self.serialised())
        write_json(folder / SETTINGS_FILE, self.settings())

    def fingerprint(self) -> str:
        return hashlib.sha256(self.serialised() + repr(self._identity()).encode()).hexdigest()

    def _identity(self) -> dict[str, Any]:
        """The settings on which stored tokens depend."""
        return self.settings()

    @cached_property
    def templates(self) -> Templates:
        return usual_templates(self.special.layout, self.special.cls, self.special.sep)

    def pack(self, first: Sequence[int], second: Sequence[int] | None = None) -> Packed:
        """Lay out one text or two with their separators, as the model was pretrained to see them."""
        texts, ids, segments, starts = {FIRST: first, SECOND: () if second is None else second}, list[int](), [], [0, 0]
        for token, segment in self.templates.single if second is None else self.templates.pair:
            if token in texts:
                starts[token == SECOND] = len(ids)
            ids.extend(part := texts.get(token, [token]))
            segments += [segment] * len(part)
        if not ids:  # a decoder's empty text
            ids, segments = [self.special.cls], [0]
        return Packed(ids, segments, (starts[0], starts[1]), len(ids) - 1 if self.special.layout == "xlnet" else 0)

    @property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens that a BERT or a decoder expects before a text, and those after it."""
        return [self.special.cls], [] if self.special.layout == "decoder" else [self.special.sep]

    def continuation(self, ids: Sequence[int]) -> str:
        """The text that `ids` add in the middle of a text, with the space before it if there is one."""
        anchor, length = self._anchor
        return self._decode([anchor, *ids])[length:]

    def readable(self, token: int) -> str:
        """For people: the text that the token adds, and never `ĠYork`. A special token goes by its name."""
        return self.piece(token) if token in self.special.all else self.continuation([token])

    @cached_property
    def _anchor(self) -> tuple[int, int]:
        ordinary = [token for token in range(self.vocab_size) if token not in self.special.all]
        tests = [lambda x: x.isalnum() and x.isascii(), lambda x: x.isalnum() or x.isascii(), lambda _: True]
        token = next(token for test in tests for token in ordinary if test(self.piece(token)))
        return token, len(self._decode([token]))

    @cached_property
    def surfaces(self) -> list[str]:
        """The text that each token adds in the middle of a text; empty for special tokens."""
        return ["" if token in self.special.all else self.continuation([token]) for token in range(self.vocab_size)]

    @cached_property
    def where(self) -> Callable[[str], np.ndarray]:
        """`where(pattern)` says for each token whether its surface has the pattern. Callers share the cached array."""
        surfaces = self.surfaces
        return lru_cache(256)(lambda pattern: np.array(list(map(regex.compile(pattern).search, surfaces)), dtype=bool))

    @cached_property
    def spacing(self) -> Spacing:
        def where(test: Callable[[str], bool], part: slice = slice(None)) -> np.ndarray:
            return np.array(list(map(test, map(itemgetter(part), self.surfaces))))

        is_letter, first = cache(is_word_character), slice(1)
        blank, suffix, spaced = where(str.isspace), where(is_letter, first), where(str.isspace, first)
        if self.spaces == "dropped":  # WordPiece decodes a space before punctuation too, which the text need not have
            spaced &= where(is_letter, slice(1, 2))
            suffix = np.array([self.piece(token).startswith("##") for token in range(self.vocab_size)])
        open_ended = where(is_letter, slice(-1, None)) | (blank & (self.spaces == "pieces"))
        return Spacing(spaced, suffix, open_ended, blank, where(lambda text: "\ufffd" in text))


def checked_ids(ids: Iterable[int], vocab_size: int) -> list[int]:
    ids = whole_numbers(ids, "ids")
    for token in ids:
        if not 0 <= token < vocab_size:
            raise SettingsError(f"id {token} is outside the vocabulary, which has ids 0 to {vocab_size - 1}")
    return ids


def whole_numbers(values: Any, name: str) -> list[int]:
    try:
        return [operator.index(value) for value in (values.tolist() if hasattr(values, "tolist") else values)]
    except TypeError as error:
        raise SettingsError(f"{name} must be one sequence of whole numbers: {error}") from error
