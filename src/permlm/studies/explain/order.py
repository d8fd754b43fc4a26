"""A text in one order: its factors and its masks, worked out by the functions that the network uses."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import regex
import torch

from permlm.errors import DataError, SettingsError
from permlm.messages import arg, excerpt
from permlm.model.ranks import TokenIndex, ranks_of, visible
from permlm.settings import check_number
from permlm.text.scripts import UNSPACED_CHARACTER, is_unspaced

MAX_TOKENS = 64


@dataclass(frozen=True)
class Order:
    tokens: list[str]
    indices: list[int]  # from 0, in the order of prediction
    cut: int = 0  # so many come first as context, and are not predicted

    @property
    def targets(self) -> list[int]:
        return self.indices[self.cut :]

    @cached_property
    def content_mask(self) -> np.ndarray:
        return visible(self._index(), self._index())[0].numpy()

    @cached_property
    def query_mask(self) -> np.ndarray:
        return visible(self._index().strictly_earlier(), self._index())[0].numpy()

    def _index(self) -> TokenIndex:
        length = len(self.tokens)
        return TokenIndex(torch.from_numpy(ranks_of(length, self.targets))[None], torch.arange(length)[None])

    def seen_by(self, index: int) -> list[int]:
        return np.flatnonzero(self.query_mask[index]).tolist()

    def as_json(self) -> dict[str, Any]:
        """Positions count from 1 here, as in --order."""
        return {
            "tokens": self.tokens,
            "order": [index + 1 for index in self.indices],
            "cut": self.cut,
            "factors": [{"target": at + 1, "sees": [seen + 1 for seen in self.seen_by(at)]} for at in self.targets],
            "content_mask": self.content_mask.astype(int).tolist(),
            "query_mask": self.query_mask.astype(int).tolist(),
        }


def split_text(text: str) -> list[str]:
    """Words, or characters where there are no spaces. Chinese that comes with spaces keeps its words."""
    words = text.split()
    if len(words) > 1 and all(is_unspaced(word[0]) and is_unspaced(word[-1]) for word in words):
        return words
    tokens = regex.findall(rf"(?={UNSPACED_CHARACTER})\X|(?:(?!{UNSPACED_CHARACTER})\S)+", text)
    return regex.findall(r"\X", tokens[0]) if len(tokens) == 1 else tokens


def read_orders(tokens: list[str], spellings: Sequence[str], cut: int, seed: int) -> list[Order]:
    """With no spellings, one order is drawn."""
    DataError.require(tokens, "the text is empty")
    DataError.require(
        len(tokens) <= MAX_TOKENS, f"the text has {len(tokens):,} tokens, and explain draws at most {MAX_TOKENS}"
    )
    check_number("cut", cut, 0, len(tokens) - 1)
    check_number("seed", seed, 0)
    orders = [_indices(spelling, tokens) for spelling in spellings]
    return [Order(tokens, x, cut) for x in orders or [np.random.default_rng(seed).permutation(len(tokens)).tolist()]]


def _indices(spelling: str, tokens: list[str]) -> list[int]:
    parts = [part for part in re.split(r"[\s,，、]+", spelling) if part]
    indices = [int(part) - 1 if part.isdecimal() and len(part) < 9 else -1 for part in parts]
    numbered = ", ".join(f"{number} {excerpt(token, 20)}" for number, token in enumerate(tokens, 1))
    SettingsError.require(
        sorted(indices) == list(range(len(tokens))),
        f"{arg('order')} {excerpt(spelling)} must give each position from 1 to {len(tokens)} once, "
        f"with commas between. The tokens are {numbered}",
    )
    return indices
