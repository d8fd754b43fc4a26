"""Which tokens of a window are predicted."""

from typing import Any

import numpy as np

from permlm.text.scripts import SENTENCE_END
from permlm.text.tokenizer import Tokenizer

LONGEST_SPAN = 5  # words
_SPAN_WORDS = np.arange(1, LONGEST_SPAN + 1)
_SPAN_ODDS = np.cumsum(1 / _SPAN_WORDS) / np.sum(1 / _SPAN_WORDS)  # a span of n words is 1/n as likely as one word
_LONGEST_WORD = 16  # tokens; anything longer, such as a protein, is not a word


def word_starts(tokens: np.ndarray, tokenizer: Tokenizer, backwards: Any = False) -> np.ndarray:
    """True at the first token of each word, along the last axis. Where the script has no spaces, every token is one."""
    first, second = tokens[..., :-1], tokens[..., 1:]
    left, right = np.where(backwards, second, first), np.where(backwards, first, second)
    starts = np.ones(tokens.shape, dtype=bool)
    starts[..., 1:] = ~(tokenizer.spacing.open_ended[left] & tokenizer.spacing.suffix[right])
    word = starts.cumsum().reshape(tokens.shape)
    return starts | (np.bincount(word.ravel())[word] > _LONGEST_WORD)


def sentence_starts(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """True after a full stop, where the next word has a capital. A tokenizer without capitals needs none."""
    has_capitals = tokenizer.where(r"^ \p{Lu}").any()
    opens = tokenizer.where(r"^(?: \p{Lu}|\p{Lo})" if has_capitals else r"^[ \p{Lo}]")
    return np.append(False, tokenizer.where(SENTENCE_END)[tokens[:-1]] & opens[tokens[1:]])


def span_lengths(uniform: np.ndarray) -> np.ndarray:
    return _SPAN_WORDS[_SPAN_ODDS.searchsorted(uniform)]


def choose_spans(rng: np.random.Generator, starts: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` allowed indices, in spans of one to five whole words."""
    edges = [*np.flatnonzero(starts).tolist(), len(starts)]
    free = np.logical_and.reduceat(allowed, edges[:-1]).tolist()
    lengths = span_lengths(rng.random(len(free))).tolist()
    chosen: list[int] = []
    for first, length in zip(rng.permutation(len(free)).tolist(), lengths, strict=True):
        for word in range(first, min(first + length, len(free))):
            if not free[word] or len(chosen) + edges[word + 1] - edges[word] > count:
                break
            free[word] = False
            chosen += range(edges[word], edges[word + 1])
        if len(chosen) == count:
            break
    return np.array(chosen) if chosen else choose_tokens(rng, allowed, count)


def choose_tokens(rng: np.random.Generator, allowed: np.ndarray, count: int) -> np.ndarray:
    return rng.permutation(np.flatnonzero(allowed))[:count]
