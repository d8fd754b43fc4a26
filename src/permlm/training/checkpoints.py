"""Checkpoints: `checkpoints/step-N/`, with every tensor in state.safetensors and the counters in state.json."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from permlm.console import say
from permlm.errors import FormatError, NewerFormatError, StorageError
from permlm.formats.tensors import read_tensors, write_tensors
from permlm.storage import PARTIAL, digest, discard, fields_of, read_versioned, remove, staged, write_json

FORMAT_VERSION = 1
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


def write_checkpoint(run: Path, counters: Counters, tensors: dict[str, Tensor]) -> None:
    folder = run / "checkpoints" / f"step-{counters.step:08d}"
    for leftover in folder.parent.glob(f".*{PARTIAL}"):
        remove(leftover)
    with staged(folder) as draft:
        write_tensors(draft / "state.safetensors", tensors)
        state = {"counters": asdict(counters), "tensors_sha256": digest(draft / "state.safetensors")}
        write_json(draft / "state.json", {"format_version": FORMAT_VERSION, **state, "sha256": _checksum(state)})
    for old in saved_steps(run)[N_KEPT:]:
        discard(old)


def newest_sound_checkpoint(run: Path) -> Path | None:
    """Damaged ones that are newer get `damaged-` before their name, so that their steps can be saved again."""
    damaged = []
    for folder in saved_steps(run):
        try:
            state = _read_state(folder)
            path = folder / "state.safetensors"
            FormatError.require(
                path.is_file() and digest(path) == state["tensors_sha256"], f"{path} fails its checksum"
            )
        except NewerFormatError:
            raise
        except (FormatError, StorageError) as error:
            say(f"The checkpoint {folder.name} is corrupt, so the one before it is tried: {error}")
            damaged.append(folder)
            continue
        for path in damaged:
            remove(aside := path.with_name(f"damaged-{path.name}"))
            path.rename(aside)
        return folder
    FormatError.require(
        not damaged, f"every checkpoint in {run} is corrupt; to go on from its model, use --init and a new --out"
    )
    return None


def read_checkpoint(folder: Path) -> tuple[Counters, dict[str, Tensor]]:
    with fields_of(folder / "state.json"):
        counters = Counters(**_read_state(folder)["counters"])
    return counters, read_tensors(folder / "state.safetensors")


def _read_state(folder: Path) -> dict[str, Any]:
    content = read_versioned(folder / "state.json", FORMAT_VERSION)
    state = {name: content.get(name) for name in ("counters", "tensors_sha256")}
    FormatError.require(content.get("sha256") == _checksum(state), f"{folder / 'state.json'} fails its checksum")
    return state


def _checksum(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
