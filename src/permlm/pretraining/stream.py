"""A token store, split into a training and a held-out stream. A stream is a ring: after its end comes its start."""

import hashlib
from dataclasses import dataclass
from typing import Self

import numpy as np

from permlm.messages import note
from permlm.text.store import TokenStore
from permlm.text.tokenizer import Tokenizer

HELD_OUT_SHARE = 0.05
HELD_OUT_TOKENS = (32, 100_000)  # at least, at most


class Stream:
    def __init__(self, tokens: np.ndarray, ranges: list[tuple[int, int]] | None = None) -> None:
        self._tokens = tokens
        starts, stops = np.array(ranges or [(0, len(tokens))], dtype=np.int64).T
        self._ends = np.cumsum(stops - starts)
        self._shifts = stops - self._ends

    def __len__(self) -> int:
        return int(self._ends[-1])

    def read(self, start: int, length: int, direction: int = 1) -> np.ndarray:
        return self.at(start + direction * np.arange(length))

    def sample(self, n_tokens: int, n_blocks: int) -> np.ndarray:
        """About so many tokens, in blocks at even distances; of a shorter stream, all."""
        length = min(len(self), n_tokens) // n_blocks + 1
        return np.concatenate([self.read(block * len(self) // n_blocks, length) for block in range(n_blocks)])

    def digest(self) -> bytes:
        """A hash that only someone with the text can compute. It reads a sample, since a corpus can be huge."""
        return hashlib.sha256(self.sample(1_000_000, 256).astype("<i8").tobytes()).digest()

    def at(self, index: np.ndarray) -> np.ndarray:
        index = index % len(self)
        return self._tokens[index + self._shifts[self._ends.searchsorted(index, side="right")]].astype(np.int64)


def hold_out(store: TokenStore) -> tuple[Stream, Stream]:
    """The training and the held-out stream. The choice ignores --seed, so that runs can be compared."""
    total, ends = len(store.tokens), store.document_ends
    wanted = int(np.clip(total * HELD_OUT_SHARE, *HELD_OUT_TOKENS))
    held, size = [], 0
    for document in np.random.default_rng(0).choice(len(ends), min(len(ends), 4096), replace=False):
        start, stop = int(ends[document - 1]) if document else 0, int(ends[document])
        if size < wanted and size + stop - start <= 2 * wanted:
            held.append((start, stop))
            size += stop - start
    if size < min(wanted // 2, 2000):
        note(f"The documents are too long to hold out whole ones, so the last {wanted:,} tokens are held out")
        held = [(total - wanted, total)]
    edges = [0, *(edge for span in sorted(held) for edge in span), total]
    return Stream(store.tokens, list(zip(edges[::2], edges[1::2], strict=True))), Stream(store.tokens, sorted(held))


@dataclass(frozen=True)
class Data:
    """A run's text."""

    tokenizer: Tokenizer
    training: Stream
    held_out: Stream
    counts: np.ndarray  # of each token in the training stream

    @classmethod
    def of(cls, store: TokenStore, valid: TokenStore | None) -> Self:
        if valid is not None:
            return cls(store.tokenizer, Stream(store.tokens), Stream(valid.tokens), store.counts)
        training, held_out = hold_out(store)
        held_counts = np.bincount(held_out.read(0, len(held_out)), minlength=len(store.counts))
        return cls(store.tokenizer, training, held_out, store.counts - held_counts)

    def unigram(self, vocab_size: int) -> np.ndarray:
        """Log-probabilities, with one added to every count."""
        smoothed = np.pad(self.counts, (0, vocab_size - len(self.counts))) + 1.0
        return np.log(smoothed / smoothed.sum())

    @property
    def text_end(self) -> int:
        """The commoner of the two marks: <eod> where every line is a document, else <eop>."""
        special = self.tokenizer.special
        return max(special.line_end, special.document_end, key=lambda token: self.counts[token])
