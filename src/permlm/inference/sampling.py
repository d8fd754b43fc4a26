"""From a distribution over the vocabulary to one token."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from permlm.formats.generation_config import GenerationConfig
from permlm.settings import check_number


@dataclass(frozen=True)
class Sampling:
    """Greedy, unless a temperature above 0, top-k, top-p or a seed asks for chance."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    repetition_penalty: float | None = None
    defaults: GenerationConfig = field(default_factory=GenerationConfig)  # the model's, for options that are not given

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

    def log_probs(self, logits_V: Tensor, earlier: Sequence[int]) -> Tensor:
        """A model's own repetition penalty was chosen for transformers, which applies it to the logits."""
        if self.repetition_penalty is None and (penalty := self.defaults.repetition_penalty) != 1 and earlier:
            logits_V, seen = logits_V.clone(), list(set(earlier))
            logits_V[seen] = torch.where(logits_V[seen] < 0, logits_V[seen] * penalty, logits_V[seen] / penalty)
        return logits_V.log_softmax(0)

    def choose(self, log_probs_V: Tensor, earlier: Sequence[int], rng: np.random.Generator) -> int:
        if self.repetition_penalty not in (None, 1) and earlier:
            log_probs_V = log_probs_V.clone()
            log_probs_V[list(set(earlier))] *= self.repetition_penalty  # they are negative, so this lowers them
        if self.is_greedy:
            return int(log_probs_V.argmax())
        own, log_probs_V = self.defaults, log_probs_V.cpu().double()
        top_k, top_p = self.top_k or own.top_k, self.top_p or own.top_p
        weights_V = ((log_probs_V - log_probs_V.max()) / (self.temperature or own.temperature or 1.0)).softmax(0)
        if top_k or top_p < 1:
            best, tokens = weights_V.topk(min(top_k or len(weights_V), len(weights_V)))
            kept = best.cumsum(0) - best < (top_p if top_p < 1 else math.inf) * best.sum()
            weights_V = torch.zeros_like(weights_V).index_put_((tokens[kept],), best[kept])
        return self.draw(weights_V * (weights_V >= own.min_p * weights_V.max()), rng)

    def draw(self, weights_V: Tensor, rng: np.random.Generator) -> int:
        cumulative_V = weights_V.cumsum(0)
        return int(torch.searchsorted(cumulative_V, rng.random() * cumulative_V[-1], right=True))
