"""Training batches: windows of the corpus, with their targets and order.

A row depends only on the seed, the step and its number, so any process on any device draws the same one. All rows of a
batch are drawn at once, which is fast enough to feed a GPU. B counts rows, T tokens, P targets and W words.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import torch

from permlm.errors import SettingsError
from permlm.messages import arg
from permlm.model.batch import Batch
from permlm.model.objectives import Objective, Sample
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.spans import earliest, ends_line, span_times, word_starts
from permlm.pretraining.stream import Stream
from permlm.text.tokenizer import Tokenizer
from permlm.training.job import TrainingBatch

LINE_SEARCH = 512  # tokens in which a line's start is looked for
GOLDEN = (5**0.5 - 1) / 2  # steps of this share of a ring spread evenly over it
_FEWEST_STEPS = 64  # for which a row with memory reads on, however small the corpus
_ROW_CHOICES = 9  # random numbers that a row needs, besides three for each token
_FIRST, _SECOND = -1, -2  # stand for the two segments among the separators


class _RowRandom:
    """Uniform random numbers. Each row has its own stretch of the step's numbers, whichever process draws it."""

    def __init__(self, seed: int, step: int, rows: Sequence[int], count: int) -> None:
        generator = np.random.Generator(np.random.PCG64([seed, step]).advance(rows[0] * count))
        self._unused = generator.random((len(rows), count))

    def take(self, count: int = 1) -> np.ndarray:
        """[B, count]"""
        taken, self._unused = self._unused[:, :count], self._unused[:, count:]
        return taken

    def below(self, limit: int) -> np.ndarray:
        return (self.take() * limit).astype(int)


class Sampler:
    def __init__(
        self, stream: Stream, tokenizer: Tokenizer, recipe: Recipe, framed: bool, rows: int, seed: int
    ) -> None:
        """`framed` puts each window in the tokenizer's frame. `rows` is the global batch size."""
        self.stream, self.tokenizer, self.recipe, self.framed = stream, tokenizer, recipe, framed
        self.n_rows, self.seed = rows, seed
        self.before, self.after = tokenizer.frame if framed else ([], [])
        if recipe.two_segments and tokenizer.special.layout == "decoder":
            raise SettingsError(f"a decoder's tokenizer has no separators: give {arg('two_segments', False)}")
        n_added = len(tokenizer.pack([], []).ids) if recipe.two_segments else len(self.before + self.after)
        self.n_text = recipe.seq_len - n_added
        # With memory a row moves on by just the part that it kept. Any more would skip text, and any less would
        # leave the next window's answers in its memory.
        self.stride = min(recipe.reuse_len or self.n_text, self.n_text) if recipe.mem_len else self.n_text
        self.steps_per_epoch = len(stream) / (self.stride * rows)

    def make_batch(self, step: int, rows: Sequence[int]) -> TrainingBatch:
        recipe, length, places_T = self.recipe, self.recipe.seq_len, np.arange(self.recipe.seq_len)
        random = _RowRandom(self.seed, step, rows, 3 * length + _ROW_CHOICES)
        backwards_B1 = recipe.reversed_rows & (2 * np.array(rows)[:, None] >= self.n_rows)
        starts_B1, is_fresh = self._starts(step, rows, backwards_B1)

        # In a stretch row, the targets are consecutive and see nothing after them, as in scoring or generating text.
        has_stretches = recipe.objective.uses_query_stream and not recipe.two_segments and not recipe.reuse_len
        is_stretch_B1 = random.take() < recipe.run_share * has_stretches
        n_stretch = min(recipe.n_targets, length - 1 - self.framed)
        first_B1 = np.where(random.take() < 0.6, 1, 1 + random.below(length - self.framed - n_stretch))
        if not recipe.mem_len:
            starts_B1 = self._at_lines(starts_B1, is_stretch_B1 & (first_B1 == 1) & ~backwards_B1, random)
        in_stretch_BT = (places_T >= first_B1) & (places_T < first_B1 + n_stretch)

        tokens_BT, is_text_BT, segments_BT = self._windows(starts_B1, np.where(backwards_B1, -1, 1), random)
        is_target_BT = self._targets(tokens_BT, is_text_BT, backwards_B1, random)
        is_target_BT = np.where(is_stretch_B1, in_stretch_BT, is_target_BT)

        # As in the authors' code, <sep> and <cls> take a place in the order. BERT's have always been context.
        is_ordered_BT = is_target_BT if self.framed else is_target_BT | ~is_text_BT
        seeds: list[tuple[int, ...]] = [(self.seed, step, row, 2) for row in rows]
        ranks_BT = _ranks(self._order_times(is_target_BT, is_stretch_B1, seeds, random), is_ordered_BT)
        # What follows a stretch, or the reused part, is hidden from it.
        is_later_BT = places_T >= np.where(is_stretch_B1, first_B1 + n_stretch, recipe.reuse_len or length)
        ranks_BT += is_later_BT * (is_ordered_BT.sum(1, keepdims=True) + 1)

        sample = Sample(tokens_BT, is_text_BT, is_target_BT, ranks_BT, seeds, recipe.reuse_len)
        batch = posed_batch(sample, recipe.objective, recipe.n_targets)
        inputs = replace(
            batch.inputs,
            segments=torch.from_numpy(segments_BT) if recipe.two_segments else None,
            backwards=torch.from_numpy(backwards_B1[:, 0]) if recipe.reversed_rows else None,
        )
        return replace(batch, inputs=inputs, answers=batch.answers | {"fresh": torch.full([len(rows)], is_fresh)})

    def _starts(self, step: int, rows: Sequence[int], backwards_B1: np.ndarray) -> tuple[np.ndarray, bool]:
        """Where each row reads, and whether the rows have moved to new text, so that their memory must be reset."""
        total = len(self.stream)
        if self.recipe.mem_len:
            # Each row reads on through its own share of the stream. The shares shift in each epoch.
            epoch, turn = divmod(step, max(_FEWEST_STEPS, math.ceil(self.steps_per_epoch)))
            shares_B1 = (np.array(rows)[:, None] + backwards_B1) * total // self.n_rows
            read_B1 = np.where(backwards_B1, -1, 1) * turn * self.stride
            return _shift(self.seed, epoch, total) + shares_B1 + read_B1, turn == 0
        # An epoch visits every window once, in jumps that share no factor with their number. That needs no table.
        n_windows = math.ceil(total / self.stride)
        jump = round(n_windows * GOLDEN)
        while math.gcd(jump, n_windows) != 1:
            jump += 1
        places = (divmod(step * self.n_rows + row, n_windows) for row in rows)
        starts = [_shift(self.seed, epoch, total) + index * jump % n_windows * self.stride for epoch, index in places]
        return np.array(starts)[:, None], False

    def _at_lines(self, starts_B1: np.ndarray, may_move_B1: np.ndarray, random: _RowRandom) -> np.ndarray:
        """Move rows on to the start of a line, as users' texts have: all in a frame, and otherwise half of them."""
        moves_B = (may_move_B1 & (self.framed | (random.take() < 0.5)))[:, 0]
        is_end_BS = ends_line(self.stream.at(starts_B1[moves_B] + np.arange(LINE_SEARCH)), self.tokenizer)
        shifts_B1 = np.zeros_like(starts_B1)
        shifts_B1[moves_B] = (_one_of(is_end_BS, random.take()[moves_B]) + self.framed) * is_end_BS.any(
            1, keepdims=True
        )
        return starts_B1 + shifts_B1

    def _windows(self, starts_B1: np.ndarray, directions_B1: np.ndarray, random: _RowRandom) -> tuple[np.ndarray, ...]:
        """Tokens, whether each is text, and segments."""
        n_text, n_reused, places_T = self.n_text, self.recipe.reuse_len, np.arange(self.n_text)
        text_BT = self.stream.at(starts_B1 + directions_B1 * places_T)
        if not self.recipe.two_segments:
            template = [*self.before, _FIRST, *self.after]
            return _filled(template, [0] * len(template), [n_text], text_BT)

        # The reused part, then A <sep> B <sep> <cls>. A ends with a line if it can.
        rest_BT = text_BT[:, n_reused:]
        is_cut_BT = ends_line(np.where(directions_B1 < 0, rest_BT[:, 1:], rest_BT[:, :-1]), self.tokenizer)
        n_first_B1 = 1 + _one_of(is_cut_BT | ~is_cut_BT.any(1, keepdims=True), random.take())
        cut_B1 = n_reused + n_first_B1
        # Half of the time B is from the far half of the ring: text near this window would give answers away.
        skip_B1 = len(self.stream) // 4 + random.below(len(self.stream) // 2) - cut_B1
        skips_BT = skip_B1 * ((random.take() < 0.5) & (places_T >= cut_B1))
        text_BT = self.stream.at(starts_B1 + directions_B1 * (places_T + skips_BT))
        packed = self.tokenizer.pack([_FIRST], [_SECOND])
        return _filled([_FIRST, *packed.ids], [0, *packed.segments], [n_reused, n_first_B1, n_text - cut_B1], text_BT)

    def _targets(
        self, tokens_BT: np.ndarray, is_text_BT: np.ndarray, backwards_B1: np.ndarray, random: _RowRandom
    ) -> np.ndarray:
        """Each token gets a random time, which the tokens of a span share. The earliest ones become targets."""
        count, times_BT = self.recipe.n_targets, random.take(tokens_BT.shape[1])
        if not self.recipe.spans:
            return earliest(times_BT, is_text_BT, count)
        words_BT = word_starts(tokens_BT, self.tokenizer, backwards_B1).cumsum(1) - 1
        times_BW = span_times(times_BT, random.take(tokens_BT.shape[1]))
        chosen_BT = earliest(np.take_along_axis(times_BW, words_BT, 1), is_text_BT, count)
        if (is_empty_B := ~chosen_BT.any(1)).any():  # the earliest word had more tokens than there are targets
            chosen_BT[is_empty_B] = earliest(times_BT[is_empty_B], is_text_BT[is_empty_B], count)
        return chosen_BT

    def _order_times(
        self, is_target_BT: np.ndarray, is_stretch_B1: np.ndarray, seeds: list[tuple[int, ...]], random: _RowRandom
    ) -> np.ndarray:
        """Tokens are predicted in the order of these times."""
        times_BT, places_T = random.take(self.recipe.seq_len), np.arange(self.recipe.seq_len)
        if self.recipe.order is None:
            # Random; but half of the stretches run forwards, and a quarter backwards.
            kind_B1 = random.take()
            return np.where(is_stretch_B1 & (kind_B1 < 0.75), np.where(kind_B1 < 0.5, places_T, -places_T), times_BT)
        for times_T, is_target_T, seed in zip(times_BT, is_target_BT, seeds, strict=True):
            # The targets swap times among themselves, so the separators keep their random places.
            targets = np.flatnonzero(is_target_T)
            times_T[self.recipe.order(targets, np.random.default_rng(seed))] = np.sort(times_T[targets])
        return times_BT


def stacked_sample(
    texts: list[np.ndarray], ranks: list[np.ndarray], is_text_T: np.ndarray, seeds: list[tuple[int, ...]]
) -> Sample:
    """Rows that were drawn one at a time. Their targets are the tokens above rank 0."""
    ranks_BT = np.stack(ranks)
    return Sample(np.stack(texts), np.tile(is_text_T, (len(texts), 1)), ranks_BT > 0, ranks_BT, seeds)


def posed_batch(sample: Sample, objective: Objective, min_slots: int = 0) -> TrainingBatch:
    """The objective has the last word on each row. With `min_slots` for the targets, all batches have one shape."""
    labels_BT = torch.from_numpy(sample.tokens.copy())
    sample = _checked(objective.pose(sample), labels_BT.shape, objective)
    counts_B1 = sample.is_target.sum(1, keepdims=True)
    slots_P = np.arange(max(min_slots, counts_B1.max()))
    # Spare slots repeat their row's targets, so a masked model masks nothing more for them.
    targets_BP = torch.from_numpy(sample.is_target.nonzero()[1][counts_B1.cumsum(0) - counts_B1 + slots_P % counts_B1])
    tokens_BT, ranks_BT = (torch.from_numpy(np.ascontiguousarray(x, np.int64)) for x in (sample.tokens, sample.ranks))
    inputs = Batch(tokens_BT, ranks_BT, targets_BP, reuse_len=sample.reuse_len or None)
    answers = {"labels": labels_BT.gather(1, targets_BP), "counted": torch.from_numpy(slots_P < counts_B1)}
    return TrainingBatch(inputs, answers, weight=int(counts_B1.sum()), n_tokens=tokens_BT.numel())


def _checked(sample: Sample, shape: tuple[int, ...], objective: Objective) -> Sample:
    pose = f"{type(objective).__name__}.pose"
    SettingsError.require(isinstance(sample, Sample), f"{pose} must return the sample")
    for name, kind in (("tokens", np.integer), ("ranks", np.integer), ("is_target", np.bool_)):
        array = getattr(sample, name)
        if not (isinstance(array, np.ndarray) and array.shape == shape and np.issubdtype(array.dtype, kind)):
            raise SettingsError(f"{pose} must leave {name} a NumPy {kind.__name__} array of the shape {[*shape]}")
    SettingsError.require(sample.is_target.any(1).all(), f"{pose} must leave a target in every row")
    if split := sample.reuse_len % shape[1]:
        # Otherwise the memory would hold what it saw of the next window's targets.
        is_sealed = (sample.ranks[:, :split].max(1) < sample.ranks[:, split:].min(1)).all()
        if not is_sealed:
            raise SettingsError(f"{pose} must rank the first {arg('reuse_len', split)} tokens below all the others")
    return sample


@lru_cache(4)
def _shift(seed: int, epoch: int, length: int) -> int:
    return int(np.random.default_rng([seed, epoch]).integers(length))


def _ranks(times_BT: np.ndarray, is_ordered_BT: np.ndarray) -> np.ndarray:
    """1, 2, 3, … by their times for the ordered tokens, and 0 for the context."""
    ranks_BT = np.empty(times_BT.shape, dtype=np.int64)
    order_BT = np.where(is_ordered_BT, times_BT, np.inf).argsort(1)
    np.put_along_axis(ranks_BT, order_BT, np.arange(times_BT.shape[1]) + 1, 1)
    return ranks_BT * is_ordered_BT


def _one_of(is_option_BS: np.ndarray, uniform_B1: np.ndarray) -> np.ndarray:
    """The index of a random True in each row."""
    counts_BS = is_option_BS.cumsum(1)
    return (counts_BS > uniform_B1 * counts_BS[:, -1:]).argmax(1, keepdims=True)


def _filled(
    template: list[int], segments: list[int], lengths: list[int | np.ndarray], text_BT: np.ndarray
) -> tuple[np.ndarray, ...]:
    """Put the text in place of the template's negative entries, which take so many tokens each as in `lengths`."""
    template_S, n_rows = np.array(template), len(text_BT)
    repeats_BS = np.ones((n_rows, len(template)), dtype=np.int64)
    for entry, length in zip(np.flatnonzero(template_S < 0), lengths, strict=True):
        repeats_BS[:, entry, None] = length
    entries_BT = np.tile(np.arange(len(template)), n_rows).repeat(repeats_BS.ravel()).reshape(n_rows, -1)
    tokens_BT = template_S[entries_BT]
    is_text_BT = tokens_BT < 0
    tokens_BT[is_text_BT] = text_BT.ravel()
    return tokens_BT, is_text_BT, np.array(segments)[entries_BT]
