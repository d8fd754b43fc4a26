"""From the scores of tokens to the scores of words, as studies of reading and of grammar use them."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import regex
import torch
from torch import Tensor

from permlm.runtime.model import Model
from permlm.text.normalise import Span
from permlm.text.scripts import UNSPACED_CHARACTER, split_words

_WORD = rf"{UNSPACED_CHARACTER}\p{{M}}*|(?:(?!{UNSPACED_CHARACTER})\S)+"
_SEGMENTED = regex.compile(rf"{UNSPACED_CHARACTER} +{UNSPACED_CHARACTER}").search
_LONGEST_MEAN_WORD = 4  # characters, where someone has put spaces between the words of a script that has none
LOG_PROB, ENTROPY, RANK, BOUNDARY = range(4)  # the columns that `TokenMeasures` gives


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
    """For each target: its log-probability, the entropy, its rank, and the probability that a word ends before it."""

    def __init__(self, model: Model, with_boundaries: bool) -> None:
        self.boundary_V = None
        if with_boundaries:
            tokenizer = model.tokenizer
            self.boundary_V = torch.zeros(model.network.config.vocab_size)
            self.boundary_V[: tokenizer.vocab_size] = torch.from_numpy(tokenizer.spacing.spaced)
            self.boundary_V[[tokenizer.special.line_end, tokenizer.special.document_end]] = 1

    def __call__(self, log_probs_PV: Tensor, labels_P1: Tensor) -> Tensor:
        own_P1, probs_PV = log_probs_PV.gather(1, labels_P1), log_probs_PV.exp()
        entropy_P = -(probs_PV * log_probs_PV).sum(1) / math.log(2)
        boundary_P = (
            entropy_P * 0 if self.boundary_V is None else (probs_PV * self.boundary_V.to(probs_PV.device)).sum(1)
        )
        return torch.stack([own_P1[:, 0], entropy_P, 1 + (log_probs_PV > own_P1).sum(1), boundary_P], 1)


def word_scores(text: str, offsets: Sequence[Span], measures: np.ndarray, spaced: np.ndarray | None) -> list[WordScore]:
    """`measures` has a row for each of `offsets`. With `spaced`, a flag for each, it has one more for the text's end.

    A tokenizer that leads with a space puts the news that a word has ended into the next word's first token. With
    `spaced`, it goes back to the word that ended (Oh and Schuler 2024; Pimentel and Meister 2024).
    """
    words = _words(text, offsets)
    if not words:
        return []
    ends = [end for _, end in words]
    # A token of spaces belongs to the word after it.
    last_characters = (end if text[start:end].strip() else end + 1 for start, end in offsets)
    owners = np.array([min(bisect_left(ends, end), len(words) - 1) for end in last_characters], dtype=np.int64)
    log_probs = np.bincount(owners, measures[: len(owners), LOG_PROB], len(words)).astype(float)
    firsts = dict(zip(*(found.tolist() for found in np.unique(owners, return_index=True)), strict=True))
    if spaced is not None and firsts:
        boundaries, before = measures[:, BOUNDARY].clip(1e-30, 1 - 1e-7), None
        for word, token in firsts.items():
            if spaced[token]:
                log_probs[word] -= math.log(boundaries[token])
                if before is not None:
                    log_probs[before] += math.log(boundaries[token])
            elif before is None:
                log_probs[word] -= math.log1p(-boundaries[token])
            before = word
        log_probs[before] += math.log(boundaries[len(owners)])
    scores = []
    for word, ((start, end), log_prob) in enumerate(zip(words, log_probs.tolist(), strict=True)):
        first = measures[firsts[word]].tolist() if word in firsts else None  # None if the tokenizer drops the word
        entropy, rank = (first[ENTROPY], round(first[RANK])) if first else (None, None)
        scores.append(WordScore(text[start:end], start, end, log_prob, -log_prob / math.log(2), entropy, rank))
    return scores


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
