"""Checkpoints: `checkpoints/step-N/`, with every tensor in state.safetensors and the counters in state.json.

The memory's states can be decoded to the last tokens that each row read. People share a run's folder, so the states are
stored encrypted, with a key that only the corpus gives.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from permlm.errors import FormatError, NewerFormatError, StorageError
from permlm.formats.tensors import read_tensors, write_tensors
from permlm.messages import arg, note
from permlm.storage import PARTIAL, digest, discard, fields_of, read_versioned, remove, staged, write_json

FORMAT_VERSION = 2  # version 1 has the memory unencrypted
N_KEPT = 2  # the older one serves if the newer one turns out damaged
MEMORY = "memory/states"
_ENCRYPTED = "memory/encrypted/"  # followed by a hash of the key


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


def write_checkpoint(run: Path, counters: Counters, tensors: dict[str, Tensor], key: bytes) -> None:
    folder, tensors = run / "checkpoints" / f"step-{counters.step:08d}", dict(tensors)
    if MEMORY in tensors:
        tensors[_encrypted_name(key)] = _xor(tensors.pop(MEMORY).float().view(torch.int32), key, counters.step)
    for leftover in folder.parent.glob(f".*{PARTIAL}"):
        remove(leftover)
    with staged(folder) as draft:
        write_tensors(draft / "state.safetensors", tensors)
        state = {"counters": asdict(counters), "tensors_sha256": digest(draft / "state.safetensors")}
        write_json(draft / "state.json", {"format_version": FORMAT_VERSION, **state, "sha256": _checksum(state)})
    for old in saved_steps(run)[N_KEPT:]:
        discard(old)


def encrypt_memory(newest: Path, key: bytes) -> None:
    """Rewrite a version 1 checkpoint with its memory encrypted, and remove the others. A kill leaves one whole."""
    counters, tensors = read_checkpoint(newest, key)
    if MEMORY in tensors:
        for other in {*newest.parent.glob("step-*"), *newest.parent.glob("damaged-*")} - {newest}:
            discard(other)
        aside = newest.rename(newest.with_name(newest.name.replace("step-", "step-0")))  # a leading zero keeps its step
        write_checkpoint(newest.parent.parent, counters, tensors, key)
        discard(aside)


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


def read_checkpoint(folder: Path, key: bytes) -> tuple[Counters, dict[str, Tensor]]:
    """The memory is left out if it was written with another key."""
    with fields_of(folder / "state.json"):
        counters = Counters(**_read_state(folder)["counters"])
    tensors = read_tensors(folder / "state.safetensors")
    if _encrypted_name(key) in tensors:
        tensors[MEMORY] = _xor(tensors.pop(_encrypted_name(key)), key, counters.step).view(torch.float32)
    return counters, tensors


def _encrypted_name(key: bytes) -> str:
    return _ENCRYPTED + hashlib.sha256(key).hexdigest()[:8]


def _xor(bits_LBMD: Tensor, key: bytes, step: int) -> Tensor:
    """Encrypt or decrypt, by XOR with SHAKE-128's output. Each step, layer and row has its own key stream."""
    result_LBMD = bits_LBMD.contiguous().clone()
    for index, bits_MD in enumerate(result_LBMD.flatten(0, 1).numpy()):
        stream = hashlib.shake_128(key + f"{step}/{index}".encode()).digest(bits_MD.nbytes)
        bits_MD ^= np.frombuffer(stream, "<i4").reshape(bits_MD.shape)
    return result_LBMD


def _read_state(folder: Path) -> dict[str, Any]:
    content = read_versioned(folder / "state.json", FORMAT_VERSION)
    state = {name: content.get(name) for name in ("counters", "tensors_sha256")}
    FormatError.require(content.get("sha256") == _checksum(state), f"{folder / 'state.json'} fails its checksum")
    return state


def _checksum(state: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()
