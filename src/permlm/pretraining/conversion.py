"""The recipe that turns a masked model or a decoder into a permutation model.

It teaches gaps and open-ended text together, on texts of several lengths. Trained on the true tokens alone, a model
gets worse outside the corpus's domain. So wherever a teacher can answer, its distribution is most of the label. The
frozen base is one teacher, and `--teacher` may name a decoder as another.
"""

import math
from dataclasses import dataclass, replace
from itertools import product
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.engine.model import Model
from permlm.model.memory import Memory
from permlm.model.ranks import ranks_of
from permlm.pretraining.distillation import distillation_loss
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.job import PretrainingJob
from permlm.pretraining.spans import sentence_starts, word_starts
from permlm.pretraining.teachers import DecoderTeacher, MaskedTeacher, Teacher
from permlm.pretraining.windows import LINE_SEARCH, Instance, Window, Windows
from permlm.text.tokenizer import Tokenizer
from permlm.training.job import TrainingBatch
from permlm.training.token_clipping import clipping_tokens

_TEXTS_IN_A_ROW = (1, 2, 2, 4, 4, 4, 8)
_SHORTEST_TEXT = 12  # tokens
_GAP_WEIGHT = 4  # of a target in a gap, of which there are few
_LINE_SHARE, _SENTENCE_SHARE = 0.4, 0.5  # of the texts, by what they start with; the others start with any word
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Mix:
    gap_share: float = 0.4  # of the rows; the others are open-ended
    teacher_share: float = 0.7  # of a label, where a teacher gives one
    token_clip: float | None = None  # the most that a token's gradient may be, over its text's median

    def has_gaps(self, row: int) -> bool:
        """The rows with gaps are evenly spaced."""
        return math.ceil(round((row + 1) * self.gap_share, 6)) > math.ceil(round(row * self.gap_share, 6))


@dataclass(frozen=True)
class MixedBatch(TrainingBatch):
    """Gaps and open-ended texts go through the network apart, because their shapes differ."""

    has_gaps: bool = False
    others: tuple[TrainingBatch, ...] = ()

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        others = tuple(other.to(device, non_blocking) for other in self.others)
        return replace(super().to(device, non_blocking), others=others)


class ConversionJob(PretrainingJob):
    def __init__(
        self, model: Model, windows: Windows, held_out: HeldOut, unigram: np.ndarray, mix: Mix, teachers: list[Teacher]
    ) -> None:
        """Of two teachers of one kind, the first serves."""
        super().__init__(model, windows, held_out, unigram)
        self.mix = mix
        self.gap_teacher = next((each for each in teachers if isinstance(each, MaskedTeacher)), None)
        self.open_teacher = next((each for each in teachers if isinstance(each, DecoderTeacher)), None)

    def make_batch(self, step: int, rows: range) -> MixedBatch:
        parts = []
        for has_gaps in (True, False):
            numbers = [step * self.windows.n_rows + row for row in rows]
            if own := [number for number in numbers if self.mix.has_gaps(number) == has_gaps]:
                parts.append(self._part(step, own, has_gaps))
        weight, n_tokens = sum(part.weight for part in parts), sum(part.n_tokens for part in parts)
        return replace(parts[0], weight=weight, n_tokens=n_tokens, others=tuple(parts[1:]))

    def _part(self, step: int, numbers: list[int], has_gaps: bool) -> MixedBatch:
        """Each row's tokens are shared out among texts of one length, so nothing is spent on padding."""
        windows, seq_len = self.windows, self.windows.recipe.seq_len
        n_texts = int(np.random.default_rng([windows.seed, step, has_gaps]).choice(_TEXTS_IN_A_ROW))
        n_texts = max(1, min(n_texts, seq_len // _SHORTEST_TEXT))
        instances = []
        for number, text in product(numbers, range(n_texts)):
            rng = np.random.default_rng([windows.seed, number, text, 0])
            tokens = self._text(rng, number * max(_TEXTS_IN_A_ROW) + text)
            instances.append((self._gaps if has_gaps else self._open_ended)(rng, tokens, seq_len // n_texts))
        batch = windows.collate(instances)
        weight = batch.weight * (_GAP_WEIGHT if has_gaps else 1)
        return MixedBatch(batch.inputs, batch.answers, weight, batch.n_tokens, has_gaps)

    def _text(self, rng: np.random.Generator, number: int) -> np.ndarray:
        """A row's worth of tokens or more. Steps of the golden ratio cover the corpus evenly.

        Most texts start with a line or a sentence, as users' texts do.
        """
        windows, tokenizer, kind = self.windows, self.windows.tokenizer, rng.random()
        shift = np.random.default_rng(windows.seed).random()
        start = int((shift + number * _GOLDEN) % 1 * len(windows.stream))
        tokens = windows.stream.read(start, 2 * LINE_SEARCH + windows.recipe.seq_len)
        ahead = tokens[:LINE_SEARCH]
        if kind < _LINE_SHARE and (ends := windows.ends_line(ahead)).any():
            return tokens[ends.argmax() + 1 :]
        if kind >= _LINE_SHARE + _SENTENCE_SHARE or not (starts := sentence_starts(ahead, tokenizer)).any():
            starts = word_starts(ahead, tokenizer)
        return _without_space(tokens[1 + starts[1:].argmax() :], tokenizer)

    def _gaps(self, rng: np.random.Generator, text: np.ndarray, length: int) -> Instance:
        """The j-th tokens of all gaps share the rank j, so one pass of a masked base labels a token of every gap."""
        windows, recipe = self.windows, self.windows.recipe
        window = windows.frame(text[: length - len(windows.before + windows.after)])
        count = max(1, round(length * recipe.predict_fraction))
        targets = np.sort(windows.draw_targets(rng, window, count))
        ranks, kind = np.zeros(length, dtype=np.int64), rng.random()
        for gap in np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1):
            order = gap if kind < 0.7 else rng.permutation(gap)
            ranks[order] = np.arange(1, len(gap) + 1)
        return Instance(window, ranks, targets)

    def _open_ended(self, rng: np.random.Generator, text: np.ndarray, length: int) -> Instance:
        """Mostly from left to right, with or without a prompt; sometimes in the other orders that `score` offers."""
        windows, kind = self.windows, rng.random()
        tokens = np.array([*windows.before, *text[: length - len(windows.before)]])
        first = int(rng.integers(1, length // 2 + 1)) if rng.random() < 0.2 else 1
        order = targets = np.arange(first, length)
        if kind < 0.12:
            tokens[-1] = windows.tokenizer.special.line_end
            order = targets[::-1] if kind < 0.08 else rng.permutation(targets)
        return Instance(Window(tokens, np.ones(length, dtype=bool)), ranks_of(length, order), targets)

    def forward(self, batch: TrainingBatch, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        assert isinstance(batch, MixedBatch)
        return torch.stack([self._loss(part) for part in (batch, *batch.others)]).sum(), None

    def _loss(self, batch: TrainingBatch) -> Tensor:
        assert isinstance(batch, MixedBatch)
        counted_BP = batch.answers["counted"]
        with clipping_tokens(self.model.network, self.mix.token_clip):
            states_BPD, _ = self.model.target_states(batch.inputs)
        log_probs_PV, truth_P = self.model.log_probs(states_BPD[counted_BP]), batch.answers["labels"][counted_BP]
        if teacher := self.gap_teacher if batch.has_gaps else self.open_teacher:
            taught_BP, labels_SV = teacher.teach(batch.inputs, counted_BP)
            loss = distillation_loss(log_probs_PV, truth_P, taught_BP[counted_BP], labels_SV, self.mix.teacher_share)
        else:
            loss = F.nll_loss(log_probs_PV, truth_P, reduction="sum")
        return loss * (_GAP_WEIGHT if batch.has_gaps else 1)


def _without_space(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """The first word of a text has other tokens than the same word after a space."""
    word, rest = np.split(tokens, [1 + word_starts(tokens, tokenizer)[1:].argmax()])
    if tokenizer.spaces != "pieces" or not tokenizer.spacing.spaced[word[0]] or tokenizer.spacing.broken[word].any():
        return tokens
    return np.array([*tokenizer.encode(tokenizer.decode(word.tolist()).lstrip()), *rest])
