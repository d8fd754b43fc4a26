"""Checkpoints: `checkpoints/step-N/`, with the tensors in safetensors files and the counters in state.json."""

import hashlib
import json
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from permlm.errors import FormatError, NewerFormatError, StorageError
from permlm.messages import arg, note
from permlm.storage import PARTIAL, digest, discard, fields_of, read_versioned, remove, staged, write_json
from permlm.training.state_files import save_state, state_files
from permlm.training.world import World

# Version 1 has the memory unencrypted. Up to version 2 there is one file of tensors, and so one checksum.
FORMAT_VERSION = 3
N_KEPT = 2  # the older one serves if the newer one turns out damaged


@dataclass
class Counters:
    """How far a run has come. Batches and dropout follow from the step, so no iterator or generator is stored."""

    step: int = 0
    seconds: float = 0.0
    n_tokens: int = 0
    unlogged_loss: float = 0.0  # summed over the steps since the last row of metrics.jsonl
    unlogged_steps: int = 0
    before: dict[str, float] = field(default_factory=dict)  # held-out results at step 0
    latest: dict[str, float] = field(default_factory=dict)
    best: dict[str, float] = field(default_factory=dict)
    best_step: int = 0


def saved_steps(run: Path) -> list[Path]:
    """The newest first."""
    found = [path for path in run.glob("checkpoints/step-*") if path.name.removeprefix("step-").isdecimal()]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step-")))


def write_checkpoint(run: Path, counters: Counters, tensors: dict[str, Tensor], world: World) -> Path:
    """All processes call this together, each with the tensors that it has."""
    folder = run / "checkpoints" / f"step-{counters.step:08d}"

    def begin() -> Path:
        for leftover in folder.parent.glob(f".*{PARTIAL}"):
            remove(leftover)
        return staging.enter_context(staged(folder))

    def end() -> None:
        with staging:
            state = {"counters": asdict(counters), "tensors_sha256": _digests(draft)}
            write_json(draft / "state.json", {"format_version": FORMAT_VERSION, **state, "sha256": _checksum(state)})
        for old in saved_steps(run)[N_KEPT:]:
            discard(old)

    with ExitStack() as staging:
        save_state(draft := world.first(begin), tensors, world)
        world.first(end)
    return folder


def rewrite_checkpoint(newest: Path, counters: Counters, tensors: dict[str, Tensor], world: World) -> Path:
    """Replace the newest checkpoint, and remove the others. A kill leaves one whole."""

    def set_aside() -> Path:
        for other in {*newest.parent.glob("step-*"), *newest.parent.glob("damaged-*")} - {newest}:
            discard(other)
        return newest.rename(newest.with_name(newest.name.replace("step-", "step-0")))  # a leading zero keeps its step

    aside = world.first(set_aside)
    folder = write_checkpoint(newest.parent.parent, counters, tensors, world)
    world.first(lambda: discard(aside))
    return folder


def newest_sound_checkpoint(run: Path) -> Path | None:
    """Damaged ones that are newer get `damaged-` before their name, so that their steps can be saved again."""
    damaged = []
    for folder in saved_steps(run):
        try:
            stored, found = _read_state(folder)["tensors_sha256"], _digests(folder)
            stored = {"state.safetensors": stored} if isinstance(stored, str) else stored
            for name in sorted(stored | found):
                FormatError.require(stored.get(name) == found.get(name), f"{folder / name} fails its checksum")
        except NewerFormatError:
            raise
        except (FormatError, StorageError) as error:
            note(f"The checkpoint {folder.name} is corrupt, so the one before it is tried: {error}")
            damaged.append(folder)
            continue
        for path in damaged:
            remove(aside := path.with_name(f"damaged-{path.name}"))
            path.rename(aside)
        return folder
    hint = f"to go on from its model, use {arg('init')} and a new {arg('out')}"
    FormatError.require(not damaged, f"every checkpoint in {run} is corrupt; {hint}")
    return None


def read_counters(folder: Path) -> Counters:
    with fields_of(folder / "state.json"):
        return Counters(**_read_state(folder)["counters"])


def _digests(folder: Path) -> dict[str, str]:
    return {path.name: digest(path) for path in state_files(folder)}


def _read_state(folder: Path) -> dict[str, Any]:
    content = read_versioned(folder / "state.json", FORMAT_VERSION)
    state = {name: content.get(name) for name in ("counters", "tensors_sha256")}
    FormatError.require(content.get("sha256") == _checksum(state), f"{folder / 'state.json'} fails its checksum")
    return state


def _checksum(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
