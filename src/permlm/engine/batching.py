"""Cutting a long text into windows, and putting rows of any number and length into batches."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypeVar

import torch

from permlm.model.batch import Batch, pad, padding_mask
from permlm.text.tokenizer import Packed

T = TypeVar("T")

BATCH_TOKENS = 2048
_MOST_PADDING = 128  # tokens in a batch; past that, another pass through the weights costs less


def in_blocks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while block := list(islice(iterator, size)):
        yield block


def by_length(lengths: Sequence[int], budget: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """Indices in batches of like length, so that little is spent on padding."""
    batch: list[int] = []
    n_real = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        padding = len(batch) * lengths[index] - n_real
        if batch and ((len(batch) + 1) * lengths[index] > budget or padding > _MOST_PADDING):
            yield batch
            batch, n_real = [], 0
        batch.append(index)
        n_real += lengths[index]
    if batch:
        yield batch


def packed_batch(rows: Sequence[Packed]) -> Batch:
    ids, segments = [row.ids for row in rows], pad([row.segments for row in rows])
    return Batch(pad(ids), segments=segments if torch.any(segments) else None, real=padding_mask(ids))


class Overlap(NamedTuple):
    seen: range
    kept: range  # the part that this window answers for


def overlapping(length: int, size: int) -> Iterator[Overlap]:
    """Windows in which every token is kept once, with context on both sides of it where the text has any."""
    margin, kept = size // 4, 0
    while True:
        start = max(0, min(kept - margin, length - size))
        stop = min(length, start + size)
        yield Overlap(range(start, stop), range(kept, kept := length if stop == length else stop - margin))
        if kept == length:
            return
