"""A run's folder: who may write to it, and which settings it is bound to."""

import gc
import json
import os
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import filelock
import torch

from permlm.engine.devices import training_precision
from permlm.errors import FormatError, PermlmError, SettingsError, StorageError
from permlm.formats.bases import KEPT_BASE, RUN_FILE, keep_earlier_model
from permlm.formats.folder import MODEL_FILE
from permlm.messages import arg, either, note
from permlm.model.config import NetworkConfig
from permlm.settings import TrainingOptions
from permlm.storage import PARTIAL, fields_of, read_versioned, remove, require_unused, write_json
from permlm.text.tokenizer import SETTINGS_FILE, Tokenizer
from permlm.text.vocabulary import read_tokenizer
from permlm.training.checkpoints import saved_steps
from permlm.training.config import clash_with
from permlm.training.world import World

# Version 1's network lacks the later fields. Up to version 2, the folder held the corpus's tokens, and adapters that
# were trained over its model had no copy of it.
FORMAT_VERSION = 3
_LOCK = ".lock"
_FINGERPRINTS = ("data", "held-out data", "tokenizer", "token store", "network", "base model", "order function")


class Run:
    """All processes call `bind`, `choose` and `precision` together, and only the first one writes."""

    def __init__(self, folder: Path, command: str, world: World | None = None) -> None:
        self.folder, self.command, self.world = folder, command, world or World()
        self.worth_keeping = (folder / RUN_FILE).exists()
        self.made = [folder / KEPT_BASE, folder / RUN_FILE, folder / _LOCK]  # removed if a new run is refused
        self.cleanup = ExitStack()  # closed when the run ends

    @property
    def started(self) -> bool:
        return bool(saved_steps(self.folder)) or (self.folder / MODEL_FILE).exists()

    def bind(self, identity: dict[str, Any]) -> None:
        """Record settings and fingerprints; once the run has a checkpoint, refuse any that differ."""
        self.world.first(lambda: self._bind(identity))

    def choose(self, name: str, value: Any) -> Any:
        """Record a choice that permlm makes for a new run. A run that has started keeps the one that it recorded."""
        if self.world.first(lambda: self.started):
            return self.stored(name)
        self.bind({name: value})
        return value

    def _bind(self, identity: dict[str, Any]) -> None:
        header, identity = self._header(), json.loads(json.dumps(identity))
        for name, value in identity.items() if self.started else []:
            before = header["identity"].get(name)
            if name == "network" and isinstance(before, dict):
                value = {field: value.get(field) for field in before}
            if before != value:
                was, now = ("not given" if x is None else x for x in (before, value))
                change = f"{arg(name)} was {was}, and is now {now}"
                raise SettingsError(
                    f"cannot resume {self.folder}: {f'its {name} has changed' if name in _FINGERPRINTS else change}. "
                    "Use the earlier settings and files; or, to start again, "
                    f"remove that folder or give another {arg('out')}"
                )
        if not self.started:
            write_json(
                self.folder / RUN_FILE,
                header | {"format_version": FORMAT_VERSION, "identity": header["identity"] | identity},
            )

    def stored(self, name: str) -> Any:
        """A setting of a run that has started, or None."""
        return self._header()["identity"].get(name) if self.started else None

    def precision(self, options: TrainingOptions, device: torch.device) -> Any:
        """--precision if it was given. Otherwise a resumed run keeps its own, and a new one takes the device's best."""
        return self.world.first(lambda: self._precision(options, device))

    def _precision(self, options: TrainingOptions, device: torch.device) -> Any:
        header = self._header()
        earlier = header.get("precision", "fp32")
        precision = options.precision or (earlier if self.started else training_precision(device))
        if clash := clash_with(precision, options):
            cause = f"{self.folder} stopped in {precision}, and {precision} cannot train with {clash}"
            raise SettingsError(f"{cause}; give another {arg('precision')}")
        if precision != earlier:
            write_json(self.folder / RUN_FILE, header | {"precision": precision})
        return precision

    def continuing(self, config: NetworkConfig) -> NetworkConfig:
        """A resumed run keeps its clamp on distances, even if this release would choose another."""
        network = self.stored("network")
        return replace(config, clamp_len=network.get("clamp_len")) if isinstance(network, dict) else config

    def own_tokenizer(self) -> Tokenizer | None:
        """That of the model which the run has saved."""
        return read_tokenizer(self.folder) if self.started and (self.folder / SETTINGS_FILE).is_file() else None

    def kept_tokenizer(self, given: Tokenizer) -> Tokenizer:
        """A run keeps its own tokenizer where `given` has the same tokens but has come to read text differently."""
        own = self.own_tokenizer()
        if own is None or own.fingerprint() == given.fingerprint() or _pieces(own) != _pieces(given):
            return given
        note(f"The tokenizer has changed since {self.folder} started, so the run keeps the one that it stored")
        return own

    @property
    def is_outdated(self) -> bool:
        return self._header()["format_version"] < FORMAT_VERSION

    def upgrade(self) -> None:
        """Call this before the model of an outdated run is replaced: some adapter may need it."""
        keep_earlier_model(self.folder)
        write_json(self.folder / RUN_FILE, self._header() | {"format_version": FORMAT_VERSION})

    def _header(self) -> dict[str, Any]:
        path = self.folder / RUN_FILE
        if not path.exists():
            return {"format_version": FORMAT_VERSION, "command": self.command, "identity": {}}
        header = read_versioned(path, FORMAT_VERSION)
        with fields_of(path):
            command, header["identity"] = header["command"], dict(header["identity"])
        SettingsError.require(
            command == self.command, f"{self.folder} holds a run of 'permlm {command}'; choose another {arg('out')}"
        )
        return header

    def _claim(self, lock: filelock.BaseFileLock) -> bool:
        """Take the folder, and say whether it had to be made."""
        folder = self.folder
        entries = list(folder.iterdir()) if folder.is_dir() else []
        only_ours = entries and all(path.name in (_LOCK, f".{RUN_FILE}{PARTIAL}") for path in entries)
        if not (folder / RUN_FILE).exists() and not only_ours:
            require_unused(folder)
        self._header()
        is_new = not folder.exists()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            lock.acquire(timeout=0)
        except filelock.Timeout as error:
            raise StorageError(f"another run is using {folder}; wait for it, or choose another {arg('out')}") from error
        except OSError as error:
            raise StorageError(f"cannot write {folder}: {error.strerror}") from error
        self._bind({})
        if self.started and not saved_steps(folder):
            hint = f"use it as the {either('MODEL', 'model')} of a run with a new {arg('out')}"
            raise FormatError(f"{folder} has a model but no checkpoint to resume from; {hint}")
        return is_new


def _pieces(tokenizer: Tokenizer) -> list[str]:
    return [tokenizer.piece(token) for token in range(tokenizer.vocab_size)]


def _let_go(error: BaseException | None) -> None:
    """Windows cannot delete a file that is mapped, and an error's frames still hold the token stores."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


@contextmanager
def open_run(folder: Path, command: str, world: World) -> Iterator[Run]:
    """Hold the folder for this run. A new run that is refused before it trains leaves nothing behind."""
    run, lock = Run(folder, command, world), filelock.FileLock(folder / _LOCK)
    try:
        is_new = world.first(lambda: run._claim(lock))
        try:
            yield run
        except PermlmError as error:
            if world.rank == 0 and not run.worth_keeping:
                if os.name == "nt":
                    _let_go(error)
                lock.release()
                for path in run.made:
                    remove(path)
                if is_new and not any(folder.iterdir()):
                    folder.rmdir()
            raise
    finally:
        run.cleanup.close()
        lock.release()
