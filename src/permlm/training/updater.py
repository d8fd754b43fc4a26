"""One update: accumulation over micro-batches and processes, with each row's memory carried along."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from permlm.engine.allocator import FOR_INFERENCE, FOR_SHARDS, FOR_TRAINING, keep_freed_memory, release_freed_memory
from permlm.engine.determinism import seed_generators
from permlm.engine.modes import cast_frozen_layers, training
from permlm.errors import SettingsError, TrainingError
from permlm.kernels.cuda import graphs
from permlm.lazy import load_weights
from permlm.messages import arg
from permlm.model.memory import Memory
from permlm.training.config import TrainingConfig
from permlm.training.job import Job, TrainingBatch
from permlm.training.optimizer import Optimizer
from permlm.training.replay import ReplayedPasses
from permlm.training.row_memory import RowMemory
from permlm.training.sharding import shard
from permlm.training.state_files import SavedState
from permlm.training.world import World

# Tokens × width × layers in a default micro-batch: on a CPU two rows of 512 at `base` size, about 2 GB.
_MICRO_BATCH_STATES = {"cpu": 10_000_000, "mps": 20_000_000, "cuda": 80_000_000}


class Update(NamedTuple):
    loss: float
    n_tokens: int


class _MicroBatch(NamedTuple):
    rows: Sequence[int]  # none if it only keeps this process in step with the others
    batch: TrainingBatch


class Updater:
    def __init__(self, job: Job, config: TrainingConfig, world: World) -> None:
        SettingsError.require(
            config.batch_size >= world.size,
            f"{arg('batch_size', config.batch_size)} is too few rows for {world.size} processes",
        )
        self.job, self.config, self.world = job, config, world
        network = job.model.network
        self.device, self.rows = network.device, world.share(config.batch_size)
        job.model.in_training, self.is_sharded = True, config.n_shards(world.size) > 1
        if self.device.type == "cpu":
            keep_freed_memory(FOR_SHARDS if self.is_sharded else FOR_TRAINING)
        self.module = self._spread_weights()
        self.optimizer = Optimizer(job.model, config)
        self.memory = RowMemory(job, self.rows, config.batch_size) if job.mem_len else None
        replays = config.compile and job.has_fixed_shapes and world.size == 1 and graphs.can_record(self.device)
        self.replayed = ReplayedPasses(job, self.optimizer) if replays and not config.recompute else None
        # An accelerator leaves the CPU free to make the next batch. In CPU training, all cores are busy.
        self.prefetcher = None if self.device.type == "cpu" else ThreadPoolExecutor(1)
        self._ahead: dict[int, Future[list[_MicroBatch]]] = {}

    def _spread_weights(self) -> Any:
        """Read the weights into the processes. Gives the module that runs the job there."""
        job, model = self.job, self.job.model
        if self.is_sharded:
            trained = model.trained_weights()
            self._frozen = {name: weight for name, weight in model.weights().items() if name not in trained}
            shard(job, self.world, self.config.n_shards(self.world.size))
            return job
        if model.base is not None:
            cast_frozen_layers(model)
        load_weights(job, *(teacher.network for teacher in job.teachers))
        # find_unused_parameters also stops DDP from regrouping gradients, so a resumed run sums in the same order.
        return DistributedDataParallel(job, find_unused_parameters=True) if self.world.size > 1 else job

    def update(self, step: int, rate_factor: float) -> Update:
        """Take the update that follows `step` finished ones."""
        batches = self._take_batches(step)
        weight, n_tokens = self.world.sum(sum(x.weight for _, x in batches), sum(x.n_tokens for _, x in batches))
        seed = np.random.SeedSequence([self.config.seed, step, self.world.rank]).generate_state(1)[0]
        seed_generators(int(seed), self.device)
        total, memories = torch.zeros((), device=self.device), []
        for number, (rows, batch) in enumerate(batches, 1):
            # The update is the mean over all terms of all processes. `scale` undoes PyTorch's mean over processes.
            scale = bool(rows) * self.world.size / max(weight, 1)
            memory = self.memory.of(rows or self.rows[:1]) if self.memory else None
            waits = isinstance(self.module, DistributedDataParallel) and number < len(batches)
            with self.module.no_sync() if waits else nullcontext():
                loss, memory = (self.replayed or self._passes)(self.job.model.send(batch), memory, scale)
            if rows:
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
        if self.memory:
            self.memory.memory = Memory.joined(memories)
        return Update(mean, int(n_tokens))

    def _passes(self, batch: TrainingBatch, memory: Memory | None, scale: float) -> tuple[Tensor, Memory | None]:
        with training(self.job.model):
            loss, memory = self.module(batch, memory)
        self.optimizer.backward(loss * scale)
        return loss, memory

    def _take_batches(self, step: int) -> list[_MicroBatch]:
        if self.prefetcher is None:
            return self._make_batches(step)
        # The context tells that thread's errors whether they are for the command line.
        ready = self._ahead.pop(step, None) or self.prefetcher.submit(copy_context().run, self._make_batches, step)
        self._ahead = {step + 1: self.prefetcher.submit(copy_context().run, self._make_batches, step + 1)}
        return ready.result()

    def _make_batches(self, step: int) -> list[_MicroBatch]:
        shape = self.job.model.network.config
        row_states = self.job.row_tokens(step) * shape.width * shape.n_layers
        size = self.config.micro_batch or max(1, _MICRO_BATCH_STATES[self.device.type] // row_states)
        batches = []
        for kind in self.job.kinds_of_rows(step, self.config.batch_size):
            shares = self.world.shares(self.config.batch_size)
            own = [kind[bisect_left(kind, rows.start) : bisect_left(kind, rows.stop)] for rows in shares]
            # Sharded processes gather each matrix together, so one with fewer rows makes passes that count for nothing.
            rows = own[self.world.rank]
            for start in range(0, max(map(len, own)) if self.is_sharded else len(rows), size):
                batch = self.job.make_batch(step, (part := rows[start : start + size]) or kind[:1])
                batches.append(_MicroBatch(part, batch if part else replace(batch, weight=0, n_tokens=0)))
        return batches

    def evaluate(self) -> dict[str, float]:
        """Sharded processes each evaluate everything, which keeps their passes in step."""
        results = self.job.evaluate(World() if self.is_sharded else self.world)
        if self.is_sharded:
            self.module.reshard()
        return results

    def state(self, step: int) -> dict[str, Tensor]:
        """This process's part of a checkpoint."""
        release_freed_memory()
        return self._weights() | self.optimizer.state() | (self.memory.state(step) if self.memory else {})

    def restore(self, saved: SavedState, step: int) -> None:
        saved.load_into(self._weights())
        self.optimizer.restore(saved)
        if self.memory:
            self.memory.restore(saved.whole, step)

    def _weights(self) -> dict[str, Tensor]:
        return {f"weights/{name}": weight for name, weight in self.job.model.trained_weights().items()}

    def whole_weights(self, checkpoint: Path) -> dict[str, Tensor]:
        """The weights, which were just saved. Sharded ones come lazily from the checkpoint, so one process can ask."""
        if not self.is_sharded:
            return self.job.model.weights()
        saved = SavedState(checkpoint).whole
        return self._frozen | {name: saved[f"weights/{name}"] for name in self.job.model.trained_weights()}

    def close(self) -> None:
        self.job.model.in_training = False
        if self.device.type == "cpu":
            keep_freed_memory(FOR_INFERENCE)
        if self.prefetcher:
            self.prefetcher.shutdown()
