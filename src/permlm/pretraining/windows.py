"""Windows of a token stream, with their targets and order, drawn afresh from the seed, the step and the row."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import torch

from permlm.errors import SettingsError
from permlm.model.batch import Batch, pad, pad_targets, padding_mask
from permlm.model.objectives import objective_named
from permlm.model.ranks import ranks_of
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.spans import choose_spans, choose_tokens, word_starts
from permlm.pretraining.stream import Stream
from permlm.text.tokenizer import Tokenizer
from permlm.training.job import TrainingBatch

_SHORTEST_LANE = 64  # steps for which a row reads on, however small the corpus
LINE_SEARCH = 512  # tokens


@dataclass(frozen=True)
class Window:
    tokens: np.ndarray
    is_text: np.ndarray  # False at <sep> and <cls>, which are never predicted
    segments: np.ndarray | None = None
    backwards: bool = False
    fresh: bool = False  # its row starts to read somewhere new, so its memory is reset


@dataclass(frozen=True)
class Instance:
    window: Window
    ranks: np.ndarray
    targets: np.ndarray


@lru_cache(4)
def _shift(seed: int, epoch: int, length: int) -> int:
    return int(np.random.default_rng([seed, epoch]).integers(length))


class Windows:
    has_fixed_shapes = False

    def __init__(
        self, stream: Stream, tokenizer: Tokenizer, recipe: Recipe, framed: bool, rows: int, seed: int
    ) -> None:
        """`framed` puts each window in the tokenizer's frame. `rows` is the global batch size."""
        self.stream, self.tokenizer, self.recipe, self.framed = stream, tokenizer, recipe, framed
        self.n_rows, self.seed, self.objective = rows, seed, objective_named(recipe.objective)
        self.before, self.after = tokenizer.frame if framed else ([], [])
        has_separators = tokenizer.special.layout != "decoder"
        SettingsError.require(
            has_separators or not recipe.two_segments, "a decoder's tokenizer has no separators: give --no-two-segments"
        )
        n_added = len(tokenizer.pack([], []).ids) if recipe.two_segments else len(self.before + self.after)
        self.n_text = recipe.seq_len - n_added
        # With memory a row moves on by just the part that it kept. Any more would skip text, and any less would
        # leave the next window's answers in its memory.
        self.stride = min(recipe.reuse_len or self.n_text, self.n_text) if recipe.mem_len else self.n_text

    @property
    def steps_per_epoch(self) -> float:
        return len(self.stream) / (self.stride * self.n_rows)

    def make_batch(self, step: int, rows: range) -> TrainingBatch:
        return self.collate([self.instance(step, row) for row in rows])

    def instance(self, step: int, row: int) -> Instance:
        rng, recipe = np.random.default_rng([self.seed, step, row]), self.recipe
        backwards = recipe.reversed_rows and 2 * row >= self.n_rows
        start, fresh = self.start(step, row, backwards)
        simple = self.objective.uses_query_stream and not recipe.two_segments and not recipe.reuse_len
        if simple and rng.random() < recipe.run_share:
            return self._run(rng, start, backwards, fresh)
        window = self._two_segments(rng, start, backwards) if recipe.two_segments else self.window(start, backwards)
        return self.pose(rng, replace(window, fresh=fresh))

    def start(self, step: int, row: int, backwards: bool) -> tuple[int, bool]:
        """Where a row reads, and whether that is somewhere new."""
        return self._lane(step, row, backwards) if self.recipe.mem_len else (self._shuffled(step, row), False)

    def _lane(self, step: int, row: int, backwards: bool) -> tuple[int, bool]:
        """With memory each row reads on through its own share of the stream, which is dealt anew each epoch."""
        epoch, turn = divmod(step, max(_SHORTEST_LANE, math.ceil(self.steps_per_epoch)))
        start = _shift(self.seed, epoch, len(self.stream)) + (row + backwards) * len(self.stream) // self.n_rows
        return start + (-1 if backwards else 1) * turn * self.stride, turn == 0

    def _shuffled(self, step: int, row: int) -> int:
        """Without memory an epoch visits every window once, in strides near the golden ratio, which need no table."""
        n_windows = math.ceil(len(self.stream) / self.stride)
        epoch, index = divmod(step * self.n_rows + row, n_windows)
        jump = round(n_windows * 0.6180339887)
        while math.gcd(jump, n_windows) != 1:
            jump += 1
        return _shift(self.seed, epoch, len(self.stream)) + index * jump % n_windows * self.stride

    def window(self, start: int, backwards: bool = False) -> Window:
        return self.frame(self.stream.read(start, self.n_text, -1 if backwards else 1), backwards)

    def frame(self, tokens: np.ndarray, backwards: bool = False) -> Window:
        is_text = np.ones(len(tokens), dtype=bool)
        if self.framed:
            tokens = np.array([*self.before, *tokens, *self.after])
            is_text = np.pad(is_text, (len(self.before), len(self.after)))
        return Window(tokens, is_text, backwards=backwards)

    def _two_segments(self, rng: np.random.Generator, start: int, backwards: bool) -> Window:
        """The reused part, then A <sep> B <sep> <cls>. A ends with a line if it can; half of the time B follows it."""
        direction, n_reused = -1 if backwards else 1, self.recipe.reuse_len
        reused, rest = np.split(self.stream.read(start, self.n_text, direction), [n_reused])
        cuts = np.flatnonzero(self.ends_line(rest[1:] if backwards else rest[:-1])) + 1
        first, second = np.split(rest, [rng.choice(cuts) if len(cuts) else rng.integers(1, len(rest))])
        if rng.random() < 0.5:
            # From the far half of the ring: text near this window or its memory would give answers away.
            elsewhere = len(self.stream) // 4 + int(rng.integers(len(self.stream) // 2))
            second = self.stream.read(start + direction * elsewhere, len(second), direction)
        packed = self.tokenizer.pack(first.tolist(), second.tolist())
        is_text = np.arange(self.recipe.seq_len) < n_reused
        for offset, segment in zip(packed.starts, (first, second), strict=True):
            is_text[n_reused + offset : n_reused + offset + len(segment)] = True
        segments = np.pad(packed.segments, (n_reused, 0))
        return Window(np.concatenate([reused, packed.ids]), is_text, segments, backwards)

    def ends_line(self, tokens: np.ndarray) -> np.ndarray:
        return (tokens == self.tokenizer.special.line_end) | (tokens == self.tokenizer.special.document_end)

    def draw_targets(self, rng: np.random.Generator, window: Window, count: int) -> np.ndarray:
        if not self.recipe.spans:
            return choose_tokens(rng, window.is_text, count)
        return choose_spans(rng, word_starts(window.tokens, self.tokenizer, window.backwards), window.is_text, count)

    def pose(self, rng: np.random.Generator, window: Window) -> Instance:
        recipe = self.recipe
        count = max(1, recipe.n_targets * len(window.tokens) // recipe.seq_len)

        def draw_order(targets: np.ndarray) -> np.ndarray:
            # As in the authors' code, <sep> and <cls> take a place in the order. BERT's have always been context.
            return rng.permutation(
                targets if self.framed else np.concatenate([targets, np.flatnonzero(~window.is_text)])
            )

        draw_targets = partial(self.draw_targets, rng, window, count)
        return Instance(window, *self.objective.pose(window.is_text, draw_targets, draw_order, recipe.reuse_len))

    def _run(self, rng: np.random.Generator, start: int, backwards: bool, fresh: bool) -> Instance:
        """Consecutive targets with nothing after them, as in scoring a sentence or writing on from a prompt."""
        length = self.recipe.seq_len
        count = min(self.recipe.n_targets, length - 1 - self.framed)
        first = 1 if rng.random() < 0.6 else int(rng.integers(1, length - self.framed - count + 1))
        if first == 1 and not self.recipe.mem_len and not backwards:
            line_ends = np.flatnonzero(self.ends_line(self.stream.read(start, LINE_SEARCH)))
            if len(line_ends) and (self.framed or rng.random() < 0.5):
                start += int(rng.choice(line_ends)) + self.framed
        targets = np.arange(first, first + count)
        order = [targets, targets, targets[::-1], rng.permutation(targets)][rng.integers(4)]
        ranks = ranks_of(length, order)
        ranks[first + count :] = count + 1
        return Instance(replace(self.window(start, backwards), fresh=fresh), ranks, targets)

    def collate(self, instances: list[Instance]) -> TrainingBatch:
        windows, targets = [instance.window for instance in instances], [instance.targets for instance in instances]
        segments = [window.segments for window in windows if window.segments is not None]
        batch = Batch(
            tokens=pad([window.tokens for window in windows]),
            ranks=pad([instance.ranks for instance in instances]),
            targets=(targets_BP := pad_targets(targets)),
            segments=pad(segments) if segments else None,
            backwards=torch.tensor([window.backwards for window in windows]) if self.recipe.reversed_rows else None,
            reuse_len=self.recipe.reuse_len or None,
        )
        answers = {"labels": batch.tokens.gather(1, targets_BP), "counted": padding_mask(targets)}
        answers["fresh"] = torch.tensor([window.fresh for window in windows])
        return TrainingBatch(batch, answers, weight=sum(map(len, targets)), n_tokens=batch.tokens.numel())
