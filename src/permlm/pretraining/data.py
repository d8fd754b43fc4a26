"""A run's text: its token stores, split into what is trained on and what is held out."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from permlm.data.corpus import Corpus
from permlm.errors import DataError, SettingsError
from permlm.pretraining.prepare import origin_of, store_for
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.stream import Stream, hold_out
from permlm.settings import PretrainOptions
from permlm.text.store import TokenStore
from permlm.text.tokenizer import Tokenizer
from permlm.training.run import Run
from permlm.training.world import World

TextSource = Corpus | TokenStore


@dataclass(frozen=True)
class Data:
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


@dataclass(frozen=True)
class DataMaker:
    """One process makes the stores in the run's folder, and binds the run to them."""

    run: Run
    options: PretrainOptions
    world: World
    vocab_size: int  # of a tokenizer that has to be learned

    def make(self, corpus: TextSource, valid: TextSource | None, tokenizer: Tokenizer | None, recipe: Recipe) -> Data:
        store = self._store(corpus, "data", "data", tokenizer)
        needed = 2 * (recipe.seq_len + recipe.mem_len) + 64
        DataError.require(
            len(store.tokens) >= needed,
            f"too little text: {len(store.tokens):,} tokens, where --seq-len {recipe.seq_len} needs {needed:,} or more",
        )
        self._bind({"token store": store.fingerprint})
        if valid is not None:
            return Data.of(store, self._store(valid, "valid", "held-out data", store.tokenizer))
        self._bind({"held-out data": None})
        return Data.of(store, None)

    def _bind(self, fingerprints: dict[str, Any]) -> None:
        self.world.first(lambda: self.run.bind(fingerprints))

    def _store(self, source: TextSource, folder: str, role: str, tokenizer: Tokenizer | None) -> TokenStore:
        options = self.options

        def identity(vocabulary: str, text: str) -> dict[str, Any]:
            return {"tokenizer": vocabulary, role: text} if role == "data" else {role: text}

        if isinstance(source, TokenStore):
            own = source.tokenizer.fingerprint()
            fits = tokenizer is None or tokenizer.fingerprint() == own
            SettingsError.require(
                fits, f"{source.folder} was prepared with another tokenizer than this run's; give the text itself"
            )
            asks = tokenizer is None and (options.vocab_size or options.characters)
            SettingsError.require(
                not asks, f"{source.folder} has its tokenizer already; leave out --vocab-size and --characters"
            )
            self._bind(identity(own, source.fingerprint))
            return source

        def write() -> None:
            origin = origin_of(source, options, tokenizer)
            self.run.bind(identity(origin.vocabulary, origin.text))
            store_for(source, self.run.folder / folder, str(origin), options, tokenizer, self.vocab_size)

        self.world.first(write)
        return TokenStore.open(self.run.folder / folder)
