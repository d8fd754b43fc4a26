"""From the scores of tokens to the scores of words, as studies of reading and of grammar use them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex
import torch
from torch import Tensor

from permlm.engine.engine import Engine
from permlm.text.normalise import Span
from permlm.text.scripts import UNSPACED_CHARACTER, split_words
from permlm.text.tokenizer import Tokenizer

_WORD = rf"{UNSPACED_CHARACTER}\p{{M}}*|(?:(?!{UNSPACED_CHARACTER})\S)+"
_SEGMENTED = regex.compile(rf"{UNSPACED_CHARACTER} +{UNSPACED_CHARACTER}").search
_LONGEST_MEAN_WORD = 4  # characters, where someone has put spaces between the words of a script that has none
LOG_PROB, ENTROPY, RANK, BOUNDARY, LIKELIEST = range(5)  # the columns that `TokenMeasures` gives


@dataclass(frozen=True)
class WordScore:
    word: str  # as it was typed, with any punctuation that touches it
    start: int  # characters of the text
    end: int
    log_prob: float  # in nats
    surprisal: float  # the same in bits, and positive
    entropy: float | None  # in bits, of the prediction of its first token
    rank: int | None  # of its first token in that prediction, from 1


class TokenMeasures:
    """For each target: its log-probability, the entropy, its rank, and the probability that a word ends before it.

    From the column `LIKELIEST` on come the `top` likeliest tokens: first their log-probabilities, and then their ids.
    """

    def __init__(self, engine: Engine, with_boundaries: bool, top: int = 0) -> None:
        self.boundary_V, self.top, self.n_tokens = None, top, engine.tokenizer.vocab_size
        if with_boundaries:
            tokenizer = engine.tokenizer
            self.boundary_V = torch.zeros(engine.abilities.vocab_size)
            self.boundary_V[: tokenizer.vocab_size] = torch.from_numpy(tokenizer.spacing.spaced)
            self.boundary_V[[tokenizer.special.line_end, tokenizer.special.document_end]] = 1

    def __call__(self, log_probs_PV: Tensor, labels_P1: Tensor) -> Tensor:
        own_P1, probs_PV = log_probs_PV.gather(1, labels_P1), log_probs_PV.exp()
        entropy_P = -(probs_PV * log_probs_PV).sum(1) / math.log(2)
        boundary_P = (
            entropy_P * 0 if self.boundary_V is None else (probs_PV * self.boundary_V.to(probs_PV.device)).sum(1)
        )
        own_P4 = torch.stack([own_P1[:, 0], entropy_P, 1 + (log_probs_PV > own_P1).sum(1), boundary_P], 1)
        return torch.cat([own_P4, *log_probs_PV[:, : self.n_tokens].topk(self.top)], 1) if self.top else own_P4


def with_boundaries(measures: np.ndarray, ids: np.ndarray, tokenizer: Tokenizer, opens_text: bool) -> np.ndarray:
    """The log-probabilities of a text's tokens and of its end, where each word pays for its own end.

    A tokenizer that leads with a space puts the news that a word has ended into the next word's first token. This
    moves it back to the word that ended (Oh and Schuler 2024; Pimentel and Meister 2024).
    """
    spacing, boundaries = tokenizer.spacing, measures[:, BOUNDARY].clip(1e-30, 1 - 1e-7)
    starts_word = np.r_[spacing.spaced[ids[:-1]] & ~np.r_[False, spacing.blank[ids[:-1]]][:-1], True]
    moved = np.where(starts_word, np.log(boundaries), 0)
    log_probs = measures[:, LOG_PROB] - moved + np.r_[moved[1:], 0]
    if opens_text and not starts_word[0]:  # the first word competes only with others that have no space
        log_probs[0] -= math.log1p(-boundaries[0])
    return log_probs


def word_scores(text: str, offsets: Sequence[Span], log_probs: np.ndarray, measures: np.ndarray) -> list[WordScore]:
    """`log_probs` and `measures` have a row for each of `offsets`."""
    words = _words(text, offsets)
    if not words:
        return []
    ends = [end for _, end in words]
    # A token of spaces belongs to the word after it.
    last_characters = (end if text[start:end].strip() else end + 1 for start, end in offsets)
    owners = np.array([min(bisect_left(ends, end), len(words) - 1) for end in last_characters], dtype=np.int64)
    totals = np.bincount(owners, log_probs[: len(owners)], len(words)).astype(float)
    firsts = dict(zip(*(found.tolist() for found in np.unique(owners, return_index=True)), strict=True))
    scores = []
    for word, ((start, end), log_prob) in enumerate(zip(words, totals.tolist(), strict=True)):
        first = measures[firsts[word]].tolist() if word in firsts else None  # None if the tokenizer drops the word
        entropy, rank = (first[ENTROPY], round(first[RANK])) if first else (None, None)
        scores.append(WordScore(text[start:end], start, end, log_prob, bits(log_prob), entropy, rank))
    return scores


def bits(log_prob: float) -> float:
    """The surprisal."""
    return 0.0 - log_prob / math.log(2)


def _words(text: str, offsets: Sequence[Span]) -> list[Span]:
    """Characters that share a token have no scores of their own, so they count as one word."""
    inner = {index for start, end in offsets for index in range(end - len(text[start:end].lstrip()) + 1, end)}
    words: list[Span] = []
    is_segmented = _SEGMENTED(text) and np.mean([*map(len, text.split())]) <= _LONGEST_MEAN_WORD
    for start, end in split_words(text, r"\S+" if is_segmented else _WORD):
        if words and start in inner:
            words[-1] = (words[-1][0], end)
        elif not text[start].isspace():
            words.append((start, end))
    return words
