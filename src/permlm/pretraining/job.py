"""Pretraining, as the training loop sees it."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from permlm.engine.model import Model
from permlm.model.memory import Memory
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.small_corpus import add_noise
from permlm.pretraining.windows import Windows
from permlm.training.job import Job, TrainingBatch
from permlm.training.world import World

Probe = Callable[[Model], dict[str, float]]  # more results to log with each held-out loss


class PretrainingJob(Job):
    def __init__(self, model: Model, windows: Windows, held_out: HeldOut, unigram: np.ndarray | None = None) -> None:
        super().__init__(model)
        self.windows, self.held_out, self.unigram = windows, held_out, unigram
        self.mem_len, self.has_fixed_shapes = windows.recipe.mem_len, windows.has_fixed_shapes
        self.memory_key = windows.stream.digest() if self.mem_len else b""
        self.probe: Probe | None = None
        self.label_noise = 0.0

    def make_batch(self, step: int, rows: range) -> TrainingBatch:
        batch = self.windows.make_batch(step, rows)
        if self.label_noise and self.unigram is not None:
            for row, labels_P in zip(rows, batch.answers["labels"].numpy(), strict=True):
                add_noise(
                    labels_P, self.label_noise, self.unigram, np.random.default_rng([self.windows.seed, step, row, 1])
                )
        return batch

    def row_tokens(self, step: int) -> int:
        return self.windows.recipe.seq_len

    def forward(self, batch: TrainingBatch, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        network, answers = self.model.network, batch.answers
        if memory is not None:
            memory = memory.reset(answers["fresh"])
        states_BPD, memory = self.model.target_states(batch.inputs, memory)
        return network.loss(states_BPD, answers["labels"], answers["counted"]), memory

    def evaluate(self, world: World) -> dict[str, float]:
        return self.held_out.measure(world, self.unigram) | (self.probe(self.model) if self.probe else {})

    def baseline(self, world: World) -> dict[str, float]:
        return self.evaluate(world)
