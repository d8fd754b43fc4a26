"""Vectors for texts and for their tokens, from the content stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from permlm.console import Tally, excerpt
from permlm.engine.batching import by_length, packed_batch
from permlm.engine.model import Model
from permlm.engine.provenance import Embedding
from permlm.engine.windows import empty_memory, overlapping, window_of
from permlm.errors import UnsupportedError
from permlm.settings import check_choice
from permlm.text.checks import check_text
from permlm.text.tokenizer import Packed
from permlm.text.unknown import UnknownTokens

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


class Embedder:
    """It counts what it cut or could not spell, over all its calls."""

    def __init__(self, model: Model, pooling: Pooling | None = None) -> None:
        """With no `pooling`, it follows the model's own settings, if it has any."""
        if pooling is not None:
            check_choice("pooling", pooling, Pooling)
        self.model, self.settings = model, Embedding(pooling) if pooling else model.embedding or Embedding()
        self._follows_folder = self.settings is model.embedding
        self._unknown = UnknownTokens(model.tokenizer)
        limit = f"Cut to the model's max_seq_length of {self.settings.max_tokens} tokens (--pooling reads all):"
        self._cut = Tally(limit, "text")

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        model, pooling = self.model, self.settings.pooling
        UnsupportedError.require(
            not self.settings.unfollowed,
            f"permlm does not follow this sentence-transformers model's {', '.join(self.settings.unfollowed)}, so its "
            "vectors would differ. --pooling gives those of its encoder alone",
        )
        rows, room, n_skipped = self._encoded(texts), _room(model), self._n_unpooled()
        is_first = np.ones(len(texts), dtype=bool)
        pooled = np.full((len(texts), model.network.config.width), -np.inf if pooling == "max" else 0.0)
        counts = np.zeros((len(texts), 1))
        for text, states, own, cls in _pieces(model, rows, with_cls=pooling == "cls" or self._follows_folder):
            start, is_first[text] = min(n_skipped, len(states) - 1) * is_first[text], False
            if pooling == "cls":
                states = states[:0] if cls is None else states[max(cls, start), None]
            elif len(rows[text]) > room:
                states = states[max(own.start, start) : own.stop]
            else:  # [CLS] and [SEP] count too, as they do in sentence-transformers
                states = states[start:]
            if pooling == "max":
                pooled[text], counts[text] = np.maximum(pooled[text], states.amax(0).numpy()), 1
            else:
                pooled[text] += states.sum(0).numpy()
                counts[text] += len(states)
        lengths = np.linalg.norm(pooled, axis=1, keepdims=True).clip(1e-12) if self.settings.normalise else counts
        return (pooled / lengths).astype(np.float32)

    def tokens(self, texts: Sequence[str]) -> TokenVectors:
        model, tokens = self.model, [self.model.tokenizer.tokenize(text) for text in texts]
        for text, row in zip(texts, tokens, strict=True):
            self._unknown.add_encoded(text, row.ids)
        offsets = [(text, *span) for text, row in enumerate(tokens) for span in row.offsets]
        vectors = np.empty((len(offsets), model.network.config.width), dtype=np.float32)
        next_row = np.cumsum([0] + [len(row.ids) for row in tokens])
        for number, states, own, _ in _pieces(model, [row.ids for row in tokens], with_cls=False):
            vectors[next_row[number] : next_row[number] + len(states[own])] = states[own].numpy()
            next_row[number] += len(states[own])
        return TokenVectors(vectors, np.array(offsets, dtype=np.int64).reshape(-1, 3))

    def report(self) -> None:
        self._unknown.report()
        self._cut.report()

    def _prompted(self, text: str) -> str:
        text = self.settings.prompt + check_text(text, "a text")
        return text.lower() if self.settings.lower_case else text

    def _n_unpooled(self) -> int:
        """The prompt's tokens and the start token, where the model leaves them out of its pooling."""
        if self.settings.include_prompt or not self.settings.prompt:
            return 0
        tokenizer = self.model.tokenizer
        ids = tokenizer.pack(tokenizer.encode(self._prompted(""))).ids
        return len(ids) - bool(tokenizer.templates.after)

    def _encoded(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer, limit = self.model.tokenizer, self.settings.max_tokens
        texts = [self._prompted(text) for text in texts]
        rows, n_added = tokenizer.encode_batch(texts), _n_added(self.model)
        for text, ids in zip(texts, rows, strict=True):
            if limit and len(ids) + n_added > limit:
                self._cut.add(excerpt(text))
                del ids[max(1, limit - n_added) :]
            self._unknown.add_encoded(text, ids)
        return rows


def _n_added(model: Model) -> int:
    return len(model.tokenizer.templates.single) - 1


def _room(model: Model) -> int:
    return window_of(model) - _n_added(model)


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
