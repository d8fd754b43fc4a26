"""A run's corpus as tokens. They decode back to the text, so they lie beside the run's folder, which people share.

RUN.tokens/.gitignore   marks the folder as ours, and keeps it out of git
RUN.tokens/data/        the token store of the corpus
RUN.tokens/valid/       that of --valid
"""

import os
import shutil
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from types import TracebackType
from typing import Self

from permlm.data.corpus import Corpus
from permlm.errors import FormatError, PermlmError, StorageError
from permlm.messages import note
from permlm.pretraining.prepare import Origin, write_store
from permlm.settings import PrepareOptions
from permlm.storage import PARTIAL, discard, new_output, read_bytes, remove, staged
from permlm.text.store import TokenStore, is_store
from permlm.text.tokenizer import Tokenizer
from permlm.text.vocabulary import DEFAULT_VOCAB_SIZE
from permlm.training.run import Run

_MARK_FILE = ".gitignore"
_MARK = b"# A permlm run's corpus, as tokens. The run makes them again if they are deleted.\n*\n"


class RunTokens:
    """A context manager: at its end it removes temporary tokens, and those of a new run that was refused."""

    def __init__(self, run: Run, options: PrepareOptions) -> None:
        self.run, self.options = run, options
        self._beside = Path(f"{run.folder.resolve()}.tokens")
        self._made_folder, self._cleanup = False, ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._cleanup.close()
        if isinstance(error, PermlmError) and self._made_folder and not self.run.worth_keeping:
            remove(self._beside)

    def find(self, name: str) -> TokenStore | None:
        """The store that is there already, unless it is damaged."""
        self._move_out_of_run()
        try:
            return TokenStore.open(self._folder / name)
        except (FormatError, StorageError):
            return None

    def store(
        self,
        name: str,
        corpus: Corpus,
        origin: Origin,
        tokenizer: Tokenizer | None,
        vocab_size: int = DEFAULT_VOCAB_SIZE,
    ) -> TokenStore:
        """Found, or made again if it is missing or of anything else. Without a tokenizer, one is learned."""
        source = str(origin) if vocab_size == DEFAULT_VOCAB_SIZE else f"{origin},{vocab_size}"
        if (found := self.find(name)) and found.source.startswith(origin.text):
            fits = found.tokenizer.fingerprint() == tokenizer.fingerprint() if tokenizer else found.source == source
            if fits:
                return found
        self._clear(name)
        return write_store(corpus, self._folder / name, source, self.options, tokenizer, vocab_size)

    def same_as(self, folder: Path, fingerprint: str, corpus: Corpus, tokenizer: Tokenizer) -> TokenStore:
        """The store that another process made. A machine that shares only the run's folder makes one of its own."""
        if is_store(folder) and (store := TokenStore.open(folder)).fingerprint == fingerprint:
            return store
        return TokenStore.write(self._temporary / folder.name, corpus, corpus.name, tokenizer, source="")

    @cached_property
    def _folder(self) -> Path:
        try:
            self._claim()
        except StorageError:
            note(
                f"{self._beside} is taken or cannot be written, so the tokens are temporary and are made at each "
                "start. `permlm prepare` makes tokens that last"
            )
            return self._temporary
        return self._beside

    @cached_property
    def _temporary(self) -> Path:
        return Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))

    def _claim(self) -> None:
        folder = self._beside
        if os.path.isfile(folder / _MARK_FILE) and read_bytes(folder / _MARK_FILE) == _MARK:
            StorageError.require(os.access(folder, os.W_OK), f"cannot write {folder}")
            return
        is_new = not os.path.lexists(folder)
        with new_output(folder) as draft:
            draft.mkdir(self.run.folder.stat().st_mode & 0o777)  # the tokens of a private run are private
            (draft / _MARK_FILE).write_bytes(_MARK)
        self._made_folder = is_new

    def _move_out_of_run(self) -> None:
        """Earlier releases kept the stores in the run's folder. Their tokens are the ones that the run knows."""
        for name in ("data", "valid"):
            remove(self.run.folder / f".{name}{PARTIAL}")
            if is_store(inside := self.run.folder / name):
                self._clear(name)
                with staged(self._folder / name) as draft:
                    shutil.move(inside, draft)
                note(f"{inside} held the text as tokens, so it has moved to {self._folder / name}")

    def _clear(self, name: str) -> None:
        if (self._folder / name).exists():
            discard(self._folder / name)
