"""Vectors for texts and for their tokens, from the content stream."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from permlm.engine.batching import overlapping
from permlm.engine.engine import Engine
from permlm.engine.provenance import DENSE_ACTIVATIONS, Embedding
from permlm.engine.requests import StatesRequest, Stream
from permlm.errors import SettingsError, UnsupportedError
from permlm.messages import Tally, arg, excerpt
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
    states: np.ndarray  # [T, D]
    own: slice  # the text's tokens that this window answers for
    cls: int | None


class Embedder:
    """It counts what it cut or could not spell, over all its calls."""

    def __init__(self, engine: Engine, pooling: Pooling | None = None, prompt_name: str | None = None) -> None:
        """With no `pooling`, it follows the model's own settings, if it has any."""
        if pooling is not None:
            check_choice("pooling", pooling, Pooling)
        self.engine, self.tokenizer, own = engine, engine.tokenizer, engine.model.embedding
        self.settings = Embedding(pooling) if pooling else own or Embedding()
        self._follows_folder = self.settings is own
        if prompt_name is not None:
            known = ", ".join(self.settings.prompts) or f"none, or {arg('pooling')} sets them aside"
            SettingsError.require(
                prompt_name in self.settings.prompts, f"there is no prompt {prompt_name!r}; the model has {known}"
            )
            self.settings = replace(self.settings, default_prompt_name=prompt_name)
        last = self.settings.dense_weights.get(f"{len(self.settings.dense) - 1}.weight")
        self.width = engine.abilities.width if last is None else len(last)  # of a text's vector
        self._n_added = len(self.tokenizer.templates.single) - 1  # such as [CLS] and [SEP]
        self._room = engine.abilities.window - self._n_added
        self._unknown = UnknownTokens(self.tokenizer)
        limit = f"Cut to the model's max_seq_length of {self.settings.max_tokens} tokens ({arg('pooling')} reads all):"
        self._cut = Tally(limit, "text")

    def texts(self, texts: Sequence[str]) -> np.ndarray:
        pooling = self.settings.pooling
        UnsupportedError.require(
            not self.settings.unfollowed,
            f"permlm does not follow this sentence-transformers model's {', '.join(self.settings.unfollowed)}, so its "
            f"vectors would differ. {arg('pooling')} gives those of its encoder alone",
        )
        rows, n_skipped = self._encoded(texts), self._n_unpooled()
        is_first = np.ones(len(texts), dtype=bool)
        pooled = np.full((len(texts), self.engine.abilities.width), -np.inf if pooling == "max" else 0.0)
        counts = np.zeros((len(texts), 1))
        for text, states, own, cls in self._pieces(rows, with_cls=pooling == "cls" or self._follows_folder):
            start, is_first[text] = min(n_skipped, len(states) - 1) * is_first[text], False
            if pooling == "cls":
                states = states[:0] if cls is None else states[max(cls, start), None]
            elif len(rows[text]) > self._room:
                states = states[max(own.start, start) : own.stop]
            else:  # [CLS] and [SEP] count too, as they do in sentence-transformers
                states = states[start:]
            if pooling == "max":
                pooled[text], counts[text] = np.maximum(pooled[text], states.max(0)), 1
            else:
                pooled[text] += states.sum(0, dtype=np.float64)
                counts[text] += len(states)
        vectors = torch.from_numpy(pooled / counts)
        weights = {name: x.double() for name, x in self.settings.dense_weights.items()}
        for number, activation in enumerate(self.settings.dense):
            vectors = F.linear(vectors, weights[f"{number}.weight"], weights.get(f"{number}.bias"))
            vectors = DENSE_ACTIVATIONS[activation]()(vectors)
        return (F.normalize(vectors) if self.settings.normalise else vectors).float().numpy()

    def tokens(self, texts: Sequence[str]) -> TokenVectors:
        tokens = [self.tokenizer.tokenize(text) for text in texts]
        for text, row in zip(texts, tokens, strict=True):
            self._unknown.add_encoded(text, row.ids)
        offsets = [(text, *span) for text, row in enumerate(tokens) for span in row.offsets]
        vectors = np.empty((len(offsets), self.engine.abilities.width), dtype=np.float32)
        next_row = np.cumsum([0] + [len(row.ids) for row in tokens])
        for number, states, own, _ in self._pieces([row.ids for row in tokens], with_cls=False):
            vectors[next_row[number] : next_row[number] + len(states[own])] = states[own]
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
        tokenizer = self.tokenizer
        ids = tokenizer.pack(tokenizer.encode(self._prompted(""))).ids
        return len(ids) - bool(tokenizer.templates.after)

    def _encoded(self, texts: Sequence[str]) -> list[list[int]]:
        limit, n_added = self.settings.max_tokens, self._n_added
        texts = [self._prompted(text) for text in texts]
        rows = self.tokenizer.encode_batch(texts)
        for text, ids in zip(texts, rows, strict=True):
            if limit and len(ids) + n_added > limit:
                self._cut.add(excerpt(text))
                del ids[max(1, limit - n_added) :]
            self._unknown.add_encoded(text, ids)
        return rows

    def _pieces(self, rows: Sequence[list[int]], with_cls: bool) -> Iterator[_Piece]:
        """The windows of one text come in their order."""
        windows = [(text, *window) for text, ids in enumerate(rows) for window in self._windows(ids, with_cls)]
        requests = [
            StatesRequest(packed.ids, packed.segments if any(packed.segments) else None, stream=stream)
            for _, packed, _, stream in windows
        ]
        for index, states in self.engine.states(requests):
            text, packed, kept, _ = windows[index]
            # Only a decoder's last token sees all the others.
            cls = len(packed.ids) - 1 if self.engine.abilities.is_causal else packed.cls
            own = slice(packed.starts[0] + kept.start, packed.starts[0] + kept.stop)
            yield _Piece(text, states, own, cls if cls >= 0 else None)

    def _windows(self, ids: list[int], with_cls: bool) -> Iterator[tuple[Packed, range, Stream | None]]:
        """Each window, with the part of its own text that it answers for."""
        abilities, room = self.engine.abilities, self._room
        stream = Stream() if abilities.has_memory and len(ids) > room else None
        parts = [(range(start, min(len(ids), start + room)),) * 2 for start in range(0, len(ids), room)]
        for seen, kept in parts if stream else overlapping(len(ids), room):
            own, ends_text = ids[seen.start : seen.stop], not stream or seen.stop == len(ids)
            is_framed = abilities.window_opening or (with_cls and ends_text) or not own
            packed = self.tokenizer.pack(own) if is_framed else Packed(own, [0] * len(own), (0, 0), -1)
            yield packed, range(kept.start - seen.start, kept.stop - seen.start), stream
