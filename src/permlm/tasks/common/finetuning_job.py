"""Fine-tuning, as the training loop sees it."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from permlm.model.memory import Memory
from permlm.tasks.common.task import Example, Item, Task
from permlm.training.job import Job, TrainingBatch
from permlm.training.world import World

_POOLED_BATCHES = 50  # sorted by length together: enough to save most padding, few enough to stay shuffled


class FinetuningJob(Job):
    def __init__(
        self, task: Task, items: Sequence[Item], held_out: Sequence[Example], batch_size: int, seed: int
    ) -> None:
        super().__init__(task.model)
        self.task, self.items, self.held_out, self.best_by = task, items, held_out, task.metric
        self.batch_size, self.seed = batch_size, seed
        self.steps_per_epoch = math.ceil(len(items) / batch_size)
        self._lengths = np.array([item.n_tokens for item in items])
        self._batches = lru_cache(2)(self._deal)

    def _deal(self, epoch: int) -> np.ndarray:
        """An epoch's batches, each of like lengths. The last is filled up with items that come a second time."""
        rng, size = np.random.default_rng([self.seed, epoch]), self.batch_size
        order = np.resize(rng.permutation(len(self.items)), self.steps_per_epoch * size)
        pools = np.split(order, range(_POOLED_BATCHES * size, len(order), _POOLED_BATCHES * size))
        order = np.concatenate([pool[self._lengths[pool].argsort(kind="stable")] for pool in pools])
        return rng.permutation(order.reshape(-1, size))

    def _batch(self, step: int) -> np.ndarray:
        epoch, turn = divmod(step, self.steps_per_epoch)
        return self._batches(epoch)[turn]

    def make_batch(self, step: int, rows: Sequence[int]) -> TrainingBatch:
        return self.task.make_batch([self.items[index] for index in self._batch(step)[list(rows)]])

    def row_tokens(self, step: int) -> int:
        return int(self._lengths[self._batch(step)].max())

    def forward(self, batch: TrainingBatch, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        return self.task.loss(batch), None

    def evaluate(self, world: World) -> dict[str, float]:
        own = world.share(len(self.held_out))
        parts = world.gather(self.task.predict(self.held_out[own.start : own.stop]))
        predictions = [prediction for part in parts for prediction in part]
        tuned = self.task.tune(self.held_out, predictions)
        return {"n_examples": len(predictions)} | self.task.metrics(self.held_out, predictions) | tuned

    def adopt(self, results: dict[str, float]) -> None:
        self.task.settings.update({name: value for name, value in results.items() if name in self.task.settings})
