"""The defaults for a corpus that a new network would soon know by heart.

They apply where the clock or the default decides a run's length. With --steps or --epochs, a run is as the recipe says.
"""

import math
from dataclasses import dataclass

import numpy as np

from permlm.settings import PretrainOptions

_SMALL = 300_000  # tokens
_VERY_SMALL = 100_000


@dataclass(frozen=True)
class SmallCorpus:
    n_tokens: int
    vector_length = 1.0  # few tokens give noisy counts, so the embeddings that they suggest start softer
    label_noise = 0.2
    held_out_tokens = 12_000  # read in each evaluation: a tiny held-out text is posed many times, with other targets

    @staticmethod
    def applies(options: PretrainOptions, n_tokens: int) -> bool:
        is_usual = not options.init and options.recipe != "paper" and not (options.steps or options.epochs)
        return is_usual and n_tokens < _SMALL

    @property
    def dropout(self) -> float:
        return 0.2 if self.n_tokens < _VERY_SMALL else 0.1

    def schedule(self, steps_per_epoch: float) -> dict[str, int]:
        """A long run passes its best early, so it is evaluated every other epoch."""
        return {"steps": max(100, math.ceil(12 * steps_per_epoch)), "eval_every": max(10, round(2 * steps_per_epoch))}


def add_noise(labels_P: np.ndarray, share: float, unigram: np.ndarray, rng: np.random.Generator) -> None:
    """Label smoothing, by drawing: it keeps some probability for the many pairs of tokens that a small text lacks."""
    chances_V, replaced_P = np.exp(unigram / 2), rng.random(len(labels_P)) < share
    labels_P[replaced_P] = rng.choice(len(chances_V), replaced_P.sum(), p=chances_V / chances_V.sum())
