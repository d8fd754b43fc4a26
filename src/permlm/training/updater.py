"""One update: accumulation over micro-batches and processes, with each row's memory carried along."""

import math
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from permlm.engine.allocator import FOR_INFERENCE, FOR_TRAINING, keep_freed_memory, release_freed_memory
from permlm.engine.determinism import seed_generators
from permlm.engine.modes import cast_frozen_layers, training
from permlm.errors import SettingsError, TrainingError
from permlm.kernels.cuda import graphs
from permlm.messages import arg
from permlm.model.memory import Memory
from permlm.training.checkpoints import MEMORY
from permlm.training.config import TrainingConfig
from permlm.training.job import Job, TrainingBatch
from permlm.training.optimizer import Optimizer
from permlm.training.replay import ReplayedPasses
from permlm.training.world import World

# Tokens × width × layers in a default micro-batch: on a CPU two rows of 512 at `base` size, about 2 GB.
_MICRO_BATCH_STATES = {"cpu": 10_000_000, "mps": 20_000_000, "cuda": 80_000_000}


class Update(NamedTuple):
    loss: float
    n_tokens: int


class Updater:
    def __init__(self, job: Job, config: TrainingConfig, world: World) -> None:
        SettingsError.require(
            config.batch_size >= world.size,
            f"{arg('batch_size', config.batch_size)} is too few rows for {world.size} processes",
        )
        self.job, self.config, self.world = job, config, world
        network = job.model.network
        self.device, self.rows = network.device, world.share(config.batch_size)
        job.model.in_training = True
        if job.model.base is not None:
            cast_frozen_layers(job.model)
        self.optimizer = Optimizer(job.model, config)
        self.memory = Memory.empty(network.config, len(self.rows), job.mem_len, self.device) if job.mem_len else None
        self.module: torch.nn.Module = job
        if world.size > 1:
            # find_unused_parameters also stops DDP from regrouping gradients, so a resumed run sums in the same order.
            self.module = DistributedDataParallel(job, find_unused_parameters=True)
        replays = config.compile and job.has_fixed_shapes and world.size == 1 and graphs.can_record(self.device)
        self.replayed = ReplayedPasses(job, self.optimizer) if replays and not config.recompute else None
        # An accelerator leaves the CPU free to make the next batch. In CPU training, all cores are busy.
        self.prefetcher = None if self.device.type == "cpu" else ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[tuple[range, TrainingBatch]]]] = {}
        if self.device.type == "cpu":
            keep_freed_memory(FOR_TRAINING)

    def update(self, step: int, rate_factor: float) -> Update:
        """Take the update that follows `step` finished ones."""
        batches = self._take_batches(step)
        weight, n_tokens = self.world.sum(sum(x.weight for _, x in batches), sum(x.n_tokens for _, x in batches))
        seed = np.random.SeedSequence([self.config.seed, step, self.world.rank]).generate_state(1)[0]
        seed_generators(int(seed), self.device)
        total, memories = torch.zeros((), device=self.device), []
        for rows, batch in batches:
            # The update is the mean over all terms of all processes. DDP averages over processes, which `scale` undoes.
            waits = isinstance(self.module, DistributedDataParallel) and rows is not batches[-1][0]
            with self.module.no_sync() if waits else nullcontext():  # type: ignore[operator]
                scale = self.world.size / max(weight, 1)
                loss, memory = (self.replayed or self._passes)(self.job.model.send(batch), self._memory_of(rows), scale)
            total += loss.detach()
            memories += [] if memory is None else [memory]
        # The one place where a step waits for its device: a bad update has to be stopped before it is made.
        own_total, norm = torch.stack([total, self.optimizer.clip()]).tolist()
        mean = self.world.sum(own_total)[0] / max(weight, 1)
        if not (math.isfinite(mean) and self.optimizer.step(rate_factor, math.isfinite(norm))):
            raise TrainingError(
                f"the {'gradient' if math.isfinite(mean) else 'loss'} is not finite at step {step + 1}, so the run "
                "stopped before that update and its checkpoints are untouched. "
                f"Try a lower {arg('lr')}, or {arg('precision', 'fp32')}"
            )
        self.memory = Memory.joined(memories) if memories else None
        return Update(mean, int(n_tokens))

    def _passes(self, batch: TrainingBatch, memory: Memory | None, scale: float) -> tuple[Tensor, Memory | None]:
        with training(self.job.model):
            loss, memory = self.module(batch, memory)
        self.optimizer.backward(loss * scale)
        return loss, memory

    def _take_batches(self, step: int) -> list[tuple[range, TrainingBatch]]:
        if self.prefetcher is None:
            return self._make_batches(step)
        # The context tells that thread's errors whether they are for the command line.
        ready = self._ahead.pop(step, None) or self.prefetcher.submit(copy_context().run, self._make_batches, step)
        self._ahead = {step + 1: self.prefetcher.submit(copy_context().run, self._make_batches, step + 1)}
        return ready.result()

    def _make_batches(self, step: int) -> list[tuple[range, TrainingBatch]]:
        shape = self.job.model.network.config
        row_states = self.job.row_tokens(step) * shape.width * shape.n_layers
        size = self.config.micro_batch or max(1, _MICRO_BATCH_STATES[self.device.type] // row_states)
        parts = [self.rows[start : start + size] for start in range(0, len(self.rows), size)]
        return [(rows, self.job.make_batch(step, rows)) for rows in parts]

    def _memory_of(self, rows: range) -> Memory | None:
        if self.memory is None:
            return None
        own = slice(rows.start - self.rows.start, rows.stop - self.rows.start)
        return Memory(self.memory.states[:, own], self.memory.real[own])

    def state(self) -> dict[str, Tensor]:
        """Everything that a checkpoint holds. Memory is stored by global row, to suit any number of processes."""
        release_freed_memory()  # saving copies the tensors
        tensors = {f"weights/{name}": weight for name, weight in self.job.model.trained_weights().items()}
        tensors |= {f"optimizer/{name}": value for name, value in self.optimizer.state().items()}
        if self.memory is not None:
            parts = self.world.collect(Memory(self.memory.states.cpu(), self.memory.real.cpu()))
            if parts:
                memory = Memory.joined(parts)
                tensors |= {MEMORY: memory.states, "memory/real": memory.real}
        return tensors

    def restore(self, tensors: dict[str, Tensor]) -> None:
        for name, weight in self.job.model.trained_weights().items():
            weight.copy_(tensors[f"weights/{name}"])
        prefix = "optimizer/"
        self.optimizer.restore({k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)})
        if self.memory is not None and MEMORY in tensors:
            own = slice(self.rows.start, self.rows.stop)
            states, real = tensors[MEMORY][:, own], tensors["memory/real"][own]
            self.memory = Memory(states.to(self.device, copy=True), real.to(self.device, copy=True))

    def close(self) -> None:
        self.job.model.in_training = False
        if self.device.type == "cpu":
            keep_freed_memory(FOR_INFERENCE)
        if self.prefetcher:
            self.prefetcher.shutdown()
