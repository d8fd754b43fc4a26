"""The held-out loss: fixed span targets, one token in six, in a fixed order, with no memory.

It does not depend on the recipe or the seed, so runs with the same tokenizer, objective and window can be compared.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from permlm.engine.model import Model
from permlm.engine.modes import answering
from permlm.model.objectives import Sample
from permlm.model.ranks import ranks_of
from permlm.pretraining.sampler import posed_batch, stacked_sample
from permlm.pretraining.spans import choose_spans, word_starts
from permlm.pretraining.stream import Stream
from permlm.training.world import World

_BATCH_TOKENS = 2048


class HeldOut:
    def __init__(
        self, model: Model, stream: Stream, seq_len: int, max_tokens: float = math.inf, min_tokens: int = 0
    ) -> None:
        """With more than `max_tokens` in the stream, windows are taken at even distances.

        With fewer than `min_tokens`, they overlap, and each has other targets.
        """
        self.model, self.stream, self.seq_len = model, stream, seq_len
        self.before, self.after = model.tokenizer.frame if model.framed else ([], [])
        self.length = min(seq_len - len(self.before + self.after), len(stream))
        every = max(1, math.ceil(len(stream) / max_tokens))
        self.starts = range(0, len(stream) - self.length + 1, self.length * every)
        if len(stream) < min_tokens:
            self.starts = range(0, self.starts.stop, max(1, self.length * len(stream) // min_tokens))
        self.n_left_over = len(stream) % self.length if every == 1 else 0

    def sample(self, starts: Sequence[int], length: int) -> Sample:
        is_text_T = np.pad(np.ones(length, dtype=bool), (len(self.before), len(self.after)))
        count = max(1, max(1, self.seq_len // 6) * len(is_text_T) // self.seq_len)
        texts, ranks = [], []
        for start in starts:
            rng = np.random.default_rng(start)
            tokens = np.array([*self.before, *self.stream.read(start, length), *self.after])
            targets = choose_spans(rng, word_starts(tokens, self.model.tokenizer), is_text_T, count)
            texts.append(tokens)
            ranks.append(ranks_of(len(tokens), rng.permutation(targets)))
        return stacked_sample(texts, ranks, is_text_T, seeds=[(start,) for start in starts])

    def samples(self, world: World) -> Iterator[Sample]:
        starts, rows = self.starts[world.rank :: world.size], max(1, _BATCH_TOKENS // self.length)
        for first in range(0, len(starts), rows):
            yield self.sample(starts[first : first + rows], self.length)
        if self.n_left_over and world.rank == 0:
            yield self.sample([len(self.stream) - self.n_left_over], self.n_left_over)

    def measure(self, world: World, unigram: np.ndarray | None = None) -> dict[str, float]:
        """The mean loss in nats; with log-probabilities of the tokens in `unigram`, their loss on the same targets."""
        model, total, total_unigram, count = self.model, 0.0, 0.0, 0
        with answering(model):
            for sample in self.samples(world):
                batch = posed_batch(sample, model.objective)
                if unigram is not None:
                    total_unigram -= unigram[batch.answers["labels"][batch.answers["counted"]].numpy()].sum()
                batch = model.send(batch)
                states, _ = model.target_states(batch.inputs)
                total += model.network.loss(states, batch.answers["labels"], batch.answers["counted"]).item()
                count += batch.weight
        total, total_unigram, n_targets = world.sum(total, float(total_unigram), count)
        baseline = {} if unigram is None else {"unigram_loss": total_unigram / n_targets}
        return {"loss": total / n_targets, **baseline, "n_targets": int(n_targets)}
