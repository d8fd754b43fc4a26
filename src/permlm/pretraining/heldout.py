"""The held-out loss: fixed span targets, one token in six, in a fixed order, with no memory.

It does not depend on the recipe or the seed, so runs with the same tokenizer, objective and window can be compared.
"""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from permlm.engine.model import Model
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.stream import Stream
from permlm.pretraining.windows import Instance, Windows
from permlm.training.job import TrainingBatch
from permlm.training.world import World

_BATCH_TOKENS = 2048


class HeldOut:
    def __init__(
        self, model: Model, stream: Stream, seq_len: int, max_tokens: float = math.inf, min_tokens: int = 0
    ) -> None:
        """With more than `max_tokens` in the stream, windows are taken at even distances.

        With fewer than `min_tokens`, they overlap, and each has other targets.
        """
        self.model, self.n_tokens = model, len(stream)
        recipe = Recipe(model.pretraining.objective, seq_len, predict_fraction=max(1 / 6, 1 / seq_len))
        self.windows = Windows(stream, model.tokenizer, recipe, model.framed, rows=1, seed=0)
        self.length = min(self.windows.n_text, len(stream))
        every = max(1, math.ceil(len(stream) / max_tokens))
        self.starts = range(0, len(stream) - self.length + 1, self.length * every)
        if len(stream) < min_tokens:
            self.starts = range(0, self.starts.stop, max(1, self.length * len(stream) // min_tokens))
        self.n_left_over = len(stream) % self.length if every == 1 else 0

    def instances(self, starts: Iterable[int]) -> Iterator[Instance]:
        for start in starts:
            window = self.windows.frame(self.windows.stream.read(start, min(self.length, self.n_tokens - start)))
            yield self.windows.pose(np.random.default_rng(start), window)

    def batches(self, world: World) -> Iterator[TrainingBatch]:
        starts, rows = self.starts[world.rank :: world.size], max(1, _BATCH_TOKENS // self.length)
        for first in range(0, len(starts), rows):
            yield self.windows.collate(list(self.instances(starts[first : first + rows])))
        if self.n_left_over and world.rank == 0:
            yield self.windows.collate(list(self.instances([self.n_tokens - self.n_left_over])))

    def measure(self, world: World, unigram: np.ndarray | None = None) -> dict[str, float]:
        """The mean loss in nats; with log-probabilities of the tokens in `unigram`, their loss on the same targets."""
        model, total, total_unigram, count = self.model, 0.0, 0.0, 0
        with model.evaluating():
            for batch in self.batches(world):
                if unigram is not None:
                    total_unigram -= unigram[batch.answers["labels"][batch.answers["counted"]].numpy()].sum()
                batch = model.send(batch)
                states, _ = model.target_states(batch.inputs)
                total += model.network.loss(states, batch.answers["labels"], batch.answers["counted"]).item()
                count += batch.weight
        total, total_unigram, n_targets = world.sum(total, float(total_unigram), count)
        baseline = {} if unigram is None else {"unigram_loss": total_unigram / n_targets}
        return {"loss": total / n_targets, **baseline, "n_targets": int(n_targets)}
