"""Vectors for texts and for their tokens, from the content stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from permlm.runtime.batching import by_length, packed_batch
from permlm.runtime.model import Model
from permlm.runtime.windows import empty_memory, overlapping, window_of
from permlm.settings import check_choice
from permlm.text.tokenizer import Packed

Pooling = Literal["mean", "cls"]


@dataclass(frozen=True)
class TokenVectors:
    vectors: np.ndarray  # [tokens of all texts, width]
    offsets: np.ndarray  # [tokens of all texts, 3]: the text's index, and the token's start and end in it


class _Piece(NamedTuple):
    """One window's result."""

    text: int
    states: Tensor  # [T, D]
    own: slice  # the text's tokens that this window answers for
    cls: int | None


def embed(model: Model, texts: Sequence[str], pooling: Pooling) -> np.ndarray:
    check_choice("pooling", pooling, Pooling)
    totals, counts = np.zeros((len(texts), model.network.config.width)), np.zeros((len(texts), 1))
    rows = model.tokenizer.encode_batch(texts)
    for text, states, own, cls in _pieces(model, rows, with_cls=pooling == "cls"):
        if pooling == "cls":
            states = states[:0] if cls is None else states[cls, None]
        elif len(rows[text]) > _room(model):
            states = states[own]
        # Else the mean includes [CLS] and [SEP], as sentence-transformers' does.
        totals[text] += states.sum(0).numpy()
        counts[text] += len(states)
    return (totals / counts).astype(np.float32)


def embed_tokens(model: Model, texts: Sequence[str]) -> TokenVectors:
    tokens = [model.tokenizer.tokenize(text) for text in texts]
    offsets = [(text, *span) for text, row in enumerate(tokens) for span in row.offsets]
    vectors = np.empty((len(offsets), model.network.config.width), dtype=np.float32)
    next_row = np.cumsum([0] + [len(row.ids) for row in tokens])
    for text, states, own, _ in _pieces(model, [row.ids for row in tokens], with_cls=False):
        vectors[next_row[text] : next_row[text] + len(states[own])] = states[own].numpy()
        next_row[text] += len(states[own])
    return TokenVectors(vectors, np.array(offsets, dtype=np.int64).reshape(-1, 3))


def _room(model: Model) -> int:
    return window_of(model) - len(model.tokenizer.pack([]).ids)


def _pieces(model: Model, rows: Sequence[list[int]], with_cls: bool) -> Iterator[_Piece]:
    """The windows of one text come in their order."""
    room = _room(model)

    def packed(ids: list[int], ends_text: bool = True) -> Packed:
        if model.framed or (with_cls and ends_text) or not ids:
            return model.tokenizer.pack(ids)
        return Packed(ids, [0] * len(ids), (0, 0), -1)

    def piece(text: int, states: Tensor, window: Packed, start: int, stop: int) -> _Piece:
        own = slice(window.starts[0] + start, window.starts[0] + stop)
        cls = len(window.ids) - 1 if model.network.config.causal else window.cls  # only a decoder's last token sees all
        return _Piece(text, states[: len(window.ids)].float().cpu(), own, cls if cls >= 0 else None)

    short = [text for text, ids in enumerate(rows) if len(ids) <= room]
    for chosen in by_length([len(rows[text]) + 2 for text in short]):
        windows = [packed(rows[short[index]]) for index in chosen]
        with model.evaluating():
            states_BTD = model.network(model.send(packed_batch(windows))).content
        for index, states, window in zip(chosen, states_BTD, windows, strict=True):
            yield piece(short[index], states, window, 0, len(rows[short[index]]))

    for text, ids in enumerate(rows):
        if len(ids) <= room:
            continue
        memory = empty_memory(model) if model.network.config.supports_memory else None
        parts = [(range(start, min(len(ids), start + room)),) * 2 for start in range(0, len(ids), room)]
        for seen, kept in overlapping(len(ids), room) if memory is None else parts:
            window = packed(ids[seen.start : seen.stop], ends_text=memory is None or seen.stop == len(ids))
            with model.evaluating():
                output = model.network(model.send(packed_batch([window])), memory)
            memory = output.memory
            yield piece(text, output.content[0], window, kept.start - seen.start, kept.stop - seen.start)
