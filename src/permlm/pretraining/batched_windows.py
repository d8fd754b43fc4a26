"""The permutation objective's batches with all rows drawn at once, which is fast enough to feed a GPU.

They follow the recipe as `Windows` does, with other random numbers. Every batch has the same shapes.
"""

import numpy as np
import torch

from permlm.model.batch import Batch
from permlm.pretraining.spans import LONGEST_SPAN, span_lengths, word_starts
from permlm.pretraining.windows import LINE_SEARCH, Windows
from permlm.training.job import TrainingBatch

_DICE = 8  # random numbers for a row's own choices
_FIRST, _SECOND = -1, -2  # stand for the two segments among the separators


class BatchedWindows(Windows):
    has_fixed_shapes = True

    def make_batch(self, step: int, rows: range) -> TrainingBatch:
        recipe, length = self.recipe, self.recipe.seq_len
        noise = _uniform(self.seed, step, rows, 3 * length + _DICE)
        dice_DB1, (span_BT, size_BT, order_BT) = noise[:, -_DICE:].T[..., None], np.split(noise[:, :-_DICE], 3, 1)
        backwards_B1 = recipe.reversed_rows & (2 * np.array(rows)[:, None] >= self.n_rows)
        starts, fresh = zip(*map(self.start, [step] * len(rows), rows, backwards_B1[:, 0].tolist()), strict=True)
        starts_B1, places_T = np.array(starts)[:, None], np.arange(length)

        # A run is consecutive targets with nothing after them.
        is_run_B1 = dice_DB1[0] < (0 if recipe.two_segments or recipe.reuse_len else recipe.run_share)
        n_run = min(recipe.n_targets, length - 1 - self.framed)
        first_B1 = np.where(dice_DB1[1] < 0.6, 1, 1 + (dice_DB1[2] * (length - self.framed - n_run)).astype(int))
        if not recipe.mem_len:
            moved = (is_run_B1 & (first_B1 == 1) & ~backwards_B1 & (self.framed | (dice_DB1[3] < 0.5)))[:, 0]
            is_end_BS = self.ends_line(self.stream.at(starts_B1[moved] + np.arange(LINE_SEARCH)))
            starts_B1[moved] += (_one_of(is_end_BS, dice_DB1[4, moved]) + self.framed) * is_end_BS.any(1, keepdims=True)

        tokens_BT, is_text_BT, segments_BT = self._windows(starts_B1, np.where(backwards_B1, -1, 1), dice_DB1[5:])
        is_target_BT = self._targets(tokens_BT, is_text_BT, backwards_B1, span_BT, size_BT)
        is_target_BT = np.where(is_run_B1, (places_T >= first_B1) & (places_T < first_B1 + n_run), is_target_BT)
        is_ordered_BT = is_target_BT if self.framed else is_target_BT | ~is_text_BT
        order_BT = np.where(
            is_run_B1 & (dice_DB1[5] < 0.75), np.where(dice_DB1[5] < 0.5, places_T, -places_T), order_BT
        )
        ranks_BT = np.empty_like(tokens_BT)
        np.put_along_axis(ranks_BT, np.where(is_ordered_BT, order_BT, np.inf).argsort(1), places_T + 1, 1)
        above_B1 = is_ordered_BT.sum(1, keepdims=True) + 1
        is_later_BT = places_T >= np.where(is_run_B1, first_B1 + n_run, recipe.reuse_len or length)
        ranks_BT = ranks_BT * is_ordered_BT + above_B1 * is_later_BT

        # Spare slots repeat their row's targets.
        counts_B1, slots_P = is_target_BT.sum(1, keepdims=True), np.arange(recipe.n_targets)
        targets_BP = is_target_BT.nonzero()[1][counts_B1.cumsum(0) - counts_B1 + slots_P % counts_B1]
        tokens, targets = torch.from_numpy(tokens_BT), torch.from_numpy(targets_BP)
        batch = Batch(
            tokens,
            torch.from_numpy(ranks_BT),
            targets,
            segments=torch.from_numpy(segments_BT) if recipe.two_segments else None,
            backwards=torch.from_numpy(backwards_B1[:, 0]) if recipe.reversed_rows else None,
            reuse_len=recipe.reuse_len or None,
        )
        answers = {"labels": tokens.gather(1, targets), "counted": torch.from_numpy(slots_P < counts_B1)}
        return TrainingBatch(batch, answers | {"fresh": torch.tensor(fresh)}, int(counts_B1.sum()), tokens.numel())

    def _windows(self, starts_B1: np.ndarray, steps_B1: np.ndarray, dice_DB1: np.ndarray) -> tuple[np.ndarray, ...]:
        """Tokens, whether each is text, and segments. A window is a template whose parts are each repeated."""
        recipe, n_text, places_T = self.recipe, self.n_text, np.arange(self.n_text)
        text_BT = self.stream.at(starts_B1 + steps_B1 * places_T)
        template, segments, lengths = [*self.before, _FIRST, *self.after], [0] * recipe.seq_len, [np.array(n_text)]
        if recipe.two_segments:
            n_reused, rest_BT = recipe.reuse_len, text_BT[:, recipe.reuse_len :]
            is_cut_BT = self.ends_line(np.where(steps_B1 < 0, rest_BT[:, 1:], rest_BT[:, :-1]))
            n_first_B1 = 1 + _one_of(is_cut_BT | ~is_cut_BT.any(1, keepdims=True), dice_DB1[0])
            cut_B1, total = n_reused + n_first_B1, len(self.stream)
            elsewhere_B1 = total // 4 + (dice_DB1[1] * (total // 2)).astype(int) - cut_B1
            skips_BT = elsewhere_B1 * ((dice_DB1[2] < 0.5) & (places_T >= cut_B1))
            text_BT = self.stream.at(starts_B1 + steps_B1 * (places_T + skips_BT))
            packed = self.tokenizer.pack([_FIRST], [_SECOND])
            template, segments = [_FIRST, *packed.ids], [0, *packed.segments]
            lengths = [np.array(n_reused), n_first_B1, n_text - cut_B1]
        template_S, repeats_BS = np.array(template), np.ones((len(text_BT), len(template)), dtype=np.int64)
        for part, part_length in zip(np.flatnonzero(template_S < 0), lengths, strict=True):
            repeats_BS[:, part, None] = part_length
        parts_BT = np.tile(np.arange(len(template)), len(text_BT)).repeat(repeats_BS.ravel()).reshape(len(text_BT), -1)
        tokens_BT = template_S[parts_BT]
        tokens_BT[is_text_BT := tokens_BT < 0] = text_BT.ravel()
        return tokens_BT, is_text_BT, np.array(segments[: len(template)])[parts_BT]

    def _targets(
        self,
        tokens_BT: np.ndarray,
        is_text_BT: np.ndarray,
        backwards_B1: np.ndarray,
        span_BT: np.ndarray,
        size_BT: np.ndarray,
    ) -> np.ndarray:
        """Each word starts a span at a random time, and words are taken whole in the order that spans reach them."""
        count, times_BT = self.recipe.n_targets, span_BT
        if self.recipe.spans:
            sizes_BW, times_BW = span_lengths(size_BT), span_BT.copy()
            for offset in range(1, min(LONGEST_SPAN, tokens_BT.shape[1])):
                reached_BW = np.where(sizes_BW[:, :-offset] > offset, span_BT[:, :-offset] + offset * 1e-12, np.inf)
                np.minimum(times_BW[:, offset:], reached_BW, out=times_BW[:, offset:])
            words_BT = word_starts(tokens_BT, self.tokenizer, backwards_B1).cumsum(1) - 1
            times_BT = np.take_along_axis(times_BW, words_BT, 1)
        chosen_BT = _earliest(times_BT, is_text_BT, count)
        if (is_empty_B := ~chosen_BT.any(1)).any():  # its first word was too long
            chosen_BT[is_empty_B] = _earliest(span_BT[is_empty_B], is_text_BT[is_empty_B], count)
        return chosen_BT


def _earliest(times_BT: np.ndarray, allowed_BT: np.ndarray, count: int) -> np.ndarray:
    """At most `count` in each row. Those that share a time are taken together or not at all."""
    times_BT = np.where(allowed_BT, times_BT, np.inf)
    return allowed_BT if count >= times_BT.shape[1] else times_BT < np.partition(times_BT, count, 1)[:, count, None]


def _one_of(is_option_BS: np.ndarray, die_B1: np.ndarray) -> np.ndarray:
    counts_BS = is_option_BS.cumsum(1)
    return (counts_BS > die_B1 * counts_BS[:, -1:]).argmax(1, keepdims=True)


def _uniform(seed: int, step: int, rows: range, count: int) -> np.ndarray:
    """[rows, count]. Each row has its own stretch of the step's numbers, whichever process draws it."""
    return np.random.Generator(np.random.PCG64([seed, step]).advance(rows.start * count)).random((len(rows), count))
