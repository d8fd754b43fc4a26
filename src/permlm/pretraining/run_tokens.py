"""A run's corpus as tokens. They decode back to the text, so they lie beside the run's folder, which people share.

RUN.tokens/.gitignore   marks the folder as ours, and keeps it out of git
RUN.tokens/data/        the token store of the corpus
RUN.tokens/valid/       that of --valid
"""

import os
import shutil
import tempfile
from collections.abc import Container
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from permlm.data.corpus import Corpus
from permlm.errors import FormatError, SettingsError, StorageError
from permlm.messages import arg, note
from permlm.pretraining.prepare import vocabulary_of, write_store
from permlm.settings import PrepareOptions
from permlm.storage import PARTIAL, discard, new_output, read_bytes, remove, staged
from permlm.text.store import TokenStore, is_store
from permlm.text.tokenizer import Tokenizer
from permlm.text.vocabulary import DEFAULT_VOCAB_SIZE
from permlm.training.run import Run

_MARK_FILE = ".gitignore"
_MARK = b"# A permlm run's corpus, as tokens. The run makes them again if they are deleted.\n*\n"


@dataclass
class RunTokens:
    run: Run
    options: PrepareOptions
    vocab_size: int = DEFAULT_VOCAB_SIZE  # of a tokenizer that has to be learned
    in_use: Container[str] = ()  # fingerprints of stores that other runs train on, and that must not be replaced

    def stores(
        self, corpus: Corpus | TokenStore, valid: Corpus | TokenStore | None, tokenizer: Tokenizer | None
    ) -> tuple[TokenStore, TokenStore | None]:
        """Find or make the stores, and bind the run to them. Without a tokenizer, one is learned."""
        run, own = self.run, self.run.own_tokenizer()
        if isinstance(corpus, TokenStore) and (self.options.vocab_size or self.options.characters) and not tokenizer:
            raise SettingsError(
                f"{corpus.folder} has its tokenizer already; leave out {arg('vocab_size')} and {arg('characters')}"
            )
        given = (
            run.kept_tokenizer(tokenizer) if tokenizer else corpus.tokenizer if isinstance(corpus, TokenStore) else None
        )
        text, valid_text = run.world.first(
            lambda: (_fingerprint(corpus), None if valid is None else _fingerprint(valid))
        )
        run.bind({"tokenizer": vocabulary_of(self.options, given), "data": text, "held-out data": valid_text})

        store = self._store("data", corpus, text, given or own)
        if own is None or own.fingerprint() != store.tokenizer.fingerprint():
            run.bind({"token store": store.fingerprint})
        elif run.stored("token store") != store.fingerprint:
            note("This release of permlm reads the corpus into other tokens, so the run goes on with other batches")
        return store, None if valid is None else self._store("valid", valid, str(valid_text), store.tokenizer)

    def _store(self, name: str, source: Corpus | TokenStore, text: str, tokenizer: Tokenizer | None) -> TokenStore:
        if isinstance(source, TokenStore):
            SettingsError.require(
                tokenizer is None or tokenizer.fingerprint() == source.tokenizer.fingerprint(),
                f"{source.folder} was prepared with another tokenizer than this run's; give the text itself",
            )
            return source

        def in_first_process() -> tuple[Path, str, Tokenizer]:
            store = self._found_or_made(name, source, text, tokenizer)
            return store.folder, store.fingerprint, store.tokenizer

        folder, fingerprint, used = self.run.world.first(in_first_process)
        if is_store(folder) and (store := TokenStore.open(folder)).fingerprint == fingerprint:
            return store
        # This machine shares nothing but the run's folder with the first one.
        return TokenStore.write(self._temporary / name, source, source.name, used, source="")

    def _found_or_made(self, name: str, corpus: Corpus, text: str, tokenizer: Tokenizer | None) -> TokenStore:
        self._move_out_of_run(name)
        folder, source = self._folder / name, f"{text}/{vocabulary_of(self.options, tokenizer)}"
        source += "" if self.vocab_size == DEFAULT_VOCAB_SIZE else f",{self.vocab_size}"
        with suppress(FormatError, StorageError):  # it is missing or damaged
            found = TokenStore.open(folder)
            fits = found.tokenizer.fingerprint() == tokenizer.fingerprint() if tokenizer else found.source == source
            if fits and found.source.startswith(text):
                return found
            SettingsError.require(
                found.fingerprint not in self.in_use,
                f"{self.run.folder} holds runs on other text or settings; choose another {arg('out')}, or remove it",
            )
            del found  # Windows cannot remove a file that is mapped
        if folder.exists():
            discard(folder)
        return write_store(corpus, folder, source, self.options, tokenizer, self.vocab_size)

    def _move_out_of_run(self, name: str) -> None:
        """Earlier releases kept the stores in the run's folder."""
        remove(self.run.folder / f".{name}{PARTIAL}")
        if is_store(inside := self.run.folder / name):
            if (outside := self._folder / name).exists():
                discard(outside)
            with staged(outside) as draft:
                shutil.move(inside, draft)
            note(f"{inside} held the text as tokens, so it has moved to {outside}")

    @cached_property
    def _folder(self) -> Path:
        folder = Path(f"{self.run.folder.resolve()}.tokens")
        is_ours = os.path.isfile(folder / _MARK_FILE) and read_bytes(folder / _MARK_FILE) == _MARK
        if is_ours and os.access(folder, os.W_OK):
            return folder
        with suppress(StorageError):
            is_new = not os.path.lexists(folder)
            with new_output(folder) as draft:
                draft.mkdir(self.run.folder.stat().st_mode & 0o777)  # the tokens of a private run are private
                (draft / _MARK_FILE).write_bytes(_MARK)
            self.run.made += [folder] if is_new else []
            return folder
        note(
            f"{folder} is taken or cannot be written, so the tokens are temporary and are made at each start. "
            "`permlm prepare` makes tokens that last"
        )
        return self._temporary

    @cached_property
    def _temporary(self) -> Path:
        return Path(self.run.cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))


def _fingerprint(source: Corpus | TokenStore) -> str:
    return source.fingerprint if isinstance(source, TokenStore) else source.fingerprint()
