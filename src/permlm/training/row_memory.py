"""The memory of one process's rows, from step to step and in checkpoints.

Its states can be decoded to the last tokens that each row read. People share a run's folder, so the states are stored
encrypted, with a key that only the corpus gives.
"""

import hashlib
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from permlm.lazy import loaded
from permlm.model.memory import Memory
from permlm.training.job import Job

UNENCRYPTED = "memory/states"  # only in version 1 of a checkpoint
_REAL = "memory/real"


class RowMemory:
    def __init__(self, job: Job, rows: range, n_rows: int) -> None:
        """`rows` are this process's, among the `n_rows` of a step."""
        self.rows, self.n_rows, self._key = rows, n_rows, job.memory_key
        self.memory = Memory.empty(job.model.network.config, len(rows), job.mem_len, job.model.network.device)
        self._encrypted = f"memory/encrypted/{hashlib.sha256(self._key).hexdigest()[:8]}"

    def of(self, rows: Sequence[int]) -> Memory:
        """Of neighbouring rows."""
        own = slice(first := self.rows.index(rows[0]), first + len(rows))
        return Memory(self.memory.states[:, own], self.memory.real[own])

    def state(self, step: int) -> dict[str, Tensor]:
        """Each row has its own tensors, to suit any number of processes."""
        tensors = {}
        for row, states_LMD, real_M in zip(self.rows, self.memory.states.unbind(1), self.memory.real, strict=True):
            tensors[f"{self._encrypted}/{row}"] = self._xor(states_LMD.cpu().float().view(torch.int32), step, row)
            tensors[f"{_REAL}/{row}"] = real_M
        return tensors

    def restore(self, tensors: Mapping[str, Tensor], step: int) -> None:
        """The memory stays empty if it was written with another key."""

        def of_rows(name: str, dim: int) -> list[Tensor]:
            if name in tensors:  # up to version 2, one tensor had all the rows
                return list(loaded(tensors[name]).unbind(dim)[self.rows.start : self.rows.stop])
            return [loaded(tensors[own]) for row in self.rows if (own := f"{name}/{row}") in tensors]

        encrypted = zip(of_rows(self._encrypted, 1), self.rows, strict=False)
        states = of_rows(UNENCRYPTED, 1) or [self._xor(bits, step, row).view(torch.float32) for bits, row in encrypted]
        if states:
            device = self.memory.states.device
            self.memory = Memory(torch.stack(states, 1).to(device), torch.stack(of_rows(_REAL, 0)).to(device))

    def _xor(self, bits_LMD: Tensor, step: int, row: int) -> Tensor:
        """Encrypt or decrypt, by XOR with SHAKE-128's output. Each step, layer and row has its own key stream."""
        result_LMD = bits_LMD.contiguous().clone()
        for layer, bits_MD in enumerate(result_LMD.numpy()):
            stream = hashlib.shake_128(self._key + f"{step}/{layer * self.n_rows + row}".encode())
            bits_MD ^= np.frombuffer(stream.digest(bits_MD.nbytes), "<i4").reshape(bits_MD.shape)
        return result_LMD
