"""From a distribution over the vocabulary to one token."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from permlm.settings import check_number


@dataclass(frozen=True)
class Sampling:
    """Greedy, unless a temperature above 0, top-k, top-p or a seed asks for chance."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float = 1.0

    def __post_init__(self) -> None:
        bounds = {"temperature": (0, 1000), "top_k": (1, math.inf), "top_p": (1e-9, 1), "seed": (0, math.inf)}
        for name, limits in (bounds | {"repetition_penalty": (1e-3, 1e9)}).items():
            if (value := getattr(self, name)) is not None:
                check_number(name, value, *limits, whole=name in ("top_k", "seed"))

    @property
    def is_greedy(self) -> bool:
        return self.temperature == 0 or (self.temperature, self.top_k, self.top_p, self.seed) == (None,) * 4

    def generator(self, prompt: str) -> np.random.Generator:
        """Each prompt has its own, so that its result does not depend on the others."""
        return np.random.default_rng(None if self.seed is None else [self.seed, zlib.crc32(prompt.encode())])

    def choose(self, log_probs_V: Tensor, earlier: Sequence[int], rng: np.random.Generator) -> int:
        if self.repetition_penalty != 1 and earlier:
            log_probs_V = log_probs_V.clone()
            log_probs_V[list(set(earlier))] *= self.repetition_penalty  # they are negative, so this lowers them
        if self.is_greedy:
            return int(log_probs_V.argmax())
        log_probs_V = log_probs_V.cpu().double()
        weights_V = ((log_probs_V - log_probs_V.max()) / (self.temperature or 1.0)).softmax(0)
        if self.top_k or self.top_p:
            best, tokens = weights_V.topk(min(self.top_k or len(weights_V), len(weights_V)))
            kept = best.cumsum(0) - best < (self.top_p or math.inf) * best.sum()
            weights_V = torch.zeros_like(weights_V).index_put_((tokens[kept],), best[kept])
        cumulative_V = weights_V.cumsum(0)
        return int(torch.searchsorted(cumulative_V, rng.random() * cumulative_V[-1], right=True))
