"""Pretraining, as the training loop sees it."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from permlm.engine.model import Model
from permlm.model.memory import Memory
from permlm.model.objectives import OBJECTIVES
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.sampler import Sampler
from permlm.training.job import Job, TrainingBatch
from permlm.training.world import World

Probe = Callable[[Model], dict[str, float]]  # more results to log with each held-out loss


class PretrainingJob(Job):
    evaluates_at_start = True

    def __init__(self, model: Model, sampler: Sampler, held_out: HeldOut, unigram: np.ndarray | None = None) -> None:
        super().__init__(model)
        self.sampler, self.held_out, self.unigram = sampler, held_out, unigram
        self.objective, self.mem_len = sampler.recipe.objective, sampler.recipe.mem_len
        self.has_fixed_shapes = self.objective is OBJECTIVES["plm"] and not model.network.config.placeholders
        self.memory_key = sampler.stream.digest() if self.mem_len else b""
        self.probe: Probe | None = None
        self.label_noise = 0.0  # the share of the labels that are drawn at random

    def make_batch(self, step: int, rows: Sequence[int]) -> TrainingBatch:
        batch = self.sampler.make_batch(step, rows)
        if self.label_noise and self.unigram is not None:
            # Label smoothing, by drawing. It keeps some probability for the pairs of tokens that a small text lacks.
            odds_V = np.exp(self.unigram / 2)
            for row, labels_P in zip(rows, batch.answers["labels"].numpy(), strict=True):
                rng = np.random.default_rng([self.sampler.seed, step, row, 1])
                replaced_P = rng.random(len(labels_P)) < self.label_noise
                labels_P[replaced_P] = rng.choice(len(odds_V), replaced_P.sum(), p=odds_V / odds_V.sum())
        return batch

    def row_tokens(self, step: int) -> int:
        return self.sampler.recipe.seq_len

    def forward(self, batch: TrainingBatch, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        network, answers = self.model.network, batch.answers
        if memory is not None:
            memory = memory.reset(answers["fresh"])
        states_BPD, memory = self.objective.target_states(
            network, batch.inputs, self.model.tokenizer.special.mask, memory
        )
        return self.objective.loss(network, states_BPD, answers["labels"], answers["counted"]), memory

    def evaluate(self, world: World) -> dict[str, float]:
        return self.held_out.measure(world, self.unigram) | (self.probe(self.model) if self.probe else {})
