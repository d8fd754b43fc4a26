"""The same held-out problems for every objective, in nats a token.

Training losses cannot be compared, because each objective sets itself problems of its own difficulty.
"""

from typing import NamedTuple

import numpy as np

from permlm.engine.engine import Engine
from permlm.engine.model import Model
from permlm.engine.requests import ScoringRequest
from permlm.pretraining.spans import word_starts
from permlm.pretraining.stream import Stream
from permlm.text.tokenizer import Tokenizer

GAP_TOKENS = 3
_TARGETS = 2400  # for each measure, if the held-out text has that many tokens
_SEARCH = 64  # tokens
_CURVE_SHARE = 6  # the curves take every sixth problem

TITLES = {"left_to_right": "Left to right", "one_gap": "One gap", "joint_gap": f"Gap of {GAP_TOKENS} tokens"}
# Suffixes of two more scores: clm's from the left side alone, and mlm's with a gap's tokens taken as independent.
LEFT_ONLY, INDEPENDENT = "_left_only", "_independent"


class Problems(NamedTuple):
    starts: np.ndarray  # of the windows
    targets: range  # within each window


class SharedEvaluation:
    def __init__(self, held_out: Stream, tokenizer: Tokenizer, seq_len: int) -> None:
        self.held_out, self.length = held_out, min(seq_len - 2, len(held_out))  # BERT's frame takes two
        middle, n_last = self.length // 2, max(1, self.length // 4)
        targets = {
            "left_to_right": range(self.length - n_last, self.length),
            "one_gap": range(middle, middle + 1),
            "joint_gap": range(middle - 1, middle - 1 + GAP_TOKENS),
        }
        self.problems = {}
        for name, span in targets.items():
            evenly = np.linspace(0, len(held_out) - self.length, _TARGETS // len(span) + 1).astype(int)
            self.problems[name] = Problems(np.unique([self._at_words(x, span, tokenizer) for x in evenly]), span)

    def _at_words(self, start: int, targets: range, tokenizer: Tokenizer) -> int:
        """The next window whose targets are whole words. mlm trains on those, and has never met a gap inside one."""
        is_start = word_starts(self.held_out.read(start, self.length + _SEARCH), tokenizer)
        return start + int(np.argmax(is_start[targets.start :][:_SEARCH] & is_start[targets.stop :][:_SEARCH]))

    def for_curves(self, model: Model) -> dict[str, float]:
        return self.measure(model, every=_CURVE_SHARE)

    def measure(self, model: Model, every: int = 1) -> dict[str, float]:
        engine, results = Engine(model), {}
        for name, (starts, targets) in self.problems.items():
            windows = [self.held_out.read(start, self.length) for start in starts[::every]]
            if not engine.abilities.fills_gaps and name != "left_to_right":
                results[name + LEFT_ONLY] = _loss(engine, [window[: targets.stop] for window in windows], targets)
            else:
                results[name] = _loss(engine, windows, targets)
            if not engine.abilities.scores_in_one_pass and name == "joint_gap":
                losses = [_loss(engine, _masking(model, windows, targets, but=at), range(at, at + 1)) for at in targets]
                results[name + INDEPENDENT] = float(np.mean(losses))
        return results

    def unigram(self, log_probs: np.ndarray) -> dict[str, float]:
        return {
            name: -float(np.mean([log_probs[self.held_out.read(start + span.start, len(span))] for start in starts]))
            for name, (starts, span) in self.problems.items()
        }


def _masking(model: Model, windows: list[np.ndarray], targets: range, but: int) -> list[np.ndarray]:
    hidden = np.isin(np.arange(len(windows[0])), [at for at in targets if at != but])
    return [np.where(hidden, model.tokenizer.special.mask, window) for window in windows]


def _loss(engine: Engine, windows: list[np.ndarray], targets: range) -> float:
    before = engine.abilities.window_opening
    after = engine.abilities.closing if targets.stop < len(windows[0]) else []
    requests = (
        (None, ScoringRequest(np.array([*before, *x, *after]), np.array(targets) + len(before))) for x in windows
    )
    return -float(np.concatenate([log_probs for _, _, log_probs in engine.score(requests)]).mean())
