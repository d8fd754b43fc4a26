"""Where words, sentences and lines start; and the choice of targets in spans of whole words."""

from typing import Any

import numpy as np

from permlm.text.scripts import SENTENCE_END
from permlm.text.tokenizer import Tokenizer

_SPAN_WORDS = np.arange(1, 6)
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


def ends_line(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    return (tokens == tokenizer.special.line_end) | (tokens == tokenizer.special.document_end)


def _span_lengths(uniform: np.ndarray) -> np.ndarray:
    return _SPAN_WORDS[_SPAN_ODDS.searchsorted(uniform)]


def span_times(times_BW: np.ndarray, uniform_BW: np.ndarray) -> np.ndarray:
    """Each word starts a span of one to five words at its own time. Gives the time at which a span first covers it."""
    lengths_BW, covered_BW = _span_lengths(uniform_BW), times_BW.copy()
    for offset in _SPAN_WORDS[:-1]:
        # A span's later words are a moment later, so that the span can be cut short between two words.
        reached_BW = np.where(lengths_BW[:, :-offset] > offset, times_BW[:, :-offset] + offset * 1e-12, np.inf)
        np.minimum(covered_BW[:, offset:], reached_BW, out=covered_BW[:, offset:])
    return covered_BW


def earliest(times_BT: np.ndarray, allowed_BT: np.ndarray, count: int) -> np.ndarray:
    """True at no more than `count` tokens in each row. Those that share a time are taken together or not at all."""
    times_BT = np.where(allowed_BT, times_BT, np.inf)
    return allowed_BT if count >= times_BT.shape[1] else times_BT < np.partition(times_BT, count, 1)[:, count, None]


def choose_spans(rng: np.random.Generator, starts: np.ndarray, allowed: np.ndarray, count: int) -> np.ndarray:
    """Up to `count` allowed indices, in spans of one to five whole words.

    These are the targets of the held-out loss, so any change here makes losses incomparable with earlier ones.
    """
    edges = [*np.flatnonzero(starts).tolist(), len(starts)]
    free = np.logical_and.reduceat(allowed, edges[:-1]).tolist()
    lengths = _span_lengths(rng.random(len(free))).tolist()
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
