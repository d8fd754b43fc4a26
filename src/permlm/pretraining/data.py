"""A run's text: its token stores, split into what is trained on and what is held out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from permlm.data.corpus import Corpus
from permlm.errors import DataError, SettingsError
from permlm.messages import arg, note
from permlm.pretraining.prepare import origin_of
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.run_tokens import RunTokens
from permlm.pretraining.stream import Stream, hold_out
from permlm.settings import PretrainOptions
from permlm.text.store import TokenStore
from permlm.text.tokenizer import Tokenizer
from permlm.training.run import Run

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
    """One process makes the stores, and binds the run to them."""

    run: Run
    tokens: RunTokens
    options: PretrainOptions
    vocab_size: int  # of a tokenizer that has to be learned

    def make(self, corpus: TextSource, valid: TextSource | None, tokenizer: Tokenizer | None, recipe: Recipe) -> Data:
        store = self._store(corpus, "data", "data", tokenizer)
        needed = 2 * (recipe.seq_len + recipe.mem_len) + 64
        if len(store.tokens) < needed:
            window = arg("seq_len", recipe.seq_len)
            raise DataError(f"too little text: {len(store.tokens):,} tokens, where {window} needs {needed:,} or more")
        self._bind_tokens(store)
        if valid is not None:
            return Data.of(store, self._store(valid, "valid", "held-out data", store.tokenizer))
        self.run.bind({"held-out data": None})
        return Data.of(store, None)

    def _bind_tokens(self, store: TokenStore) -> None:
        """The text is the same by now. A later release may read it otherwise, which must not strand the run."""
        own = self.run.own_tokenizer()
        if own is None or own.fingerprint() != store.tokenizer.fingerprint():
            self.run.bind({"token store": store.fingerprint})
        elif self.run.stored("token store") != store.fingerprint:
            note("This release of permlm reads the corpus into other tokens, so the run goes on with other batches")

    def _store(self, source: TextSource, name: str, role: str, tokenizer: Tokenizer | None) -> TokenStore:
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
                not asks,
                f"{source.folder} has its tokenizer already; leave out {arg('vocab_size')} and {arg('characters')}",
            )
            self.run.bind(identity(own, source.fingerprint))
            return source

        origin = self.run.world.first(lambda: origin_of(source, options, tokenizer))
        self.run.bind(identity(origin.vocabulary, origin.text))

        def make() -> tuple[Path, str, Tokenizer]:
            store = self.tokens.store(name, source, origin, tokenizer or self.run.own_tokenizer(), self.vocab_size)
            return store.folder, store.fingerprint, store.tokenizer

        folder, fingerprint, used = self.run.world.first(make)
        return self.tokens.same_as(folder, fingerprint, source, used)
