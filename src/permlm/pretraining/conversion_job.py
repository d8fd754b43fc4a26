"""The recipe that turns a masked model or a decoder into a permutation model.

It teaches gaps and open-ended text together, on texts of several lengths. Trained on the true tokens alone, a model
gets worse outside the corpus's domain. So wherever a teacher can answer, its distribution is most of the label. The
frozen base is one teacher, and `--teacher` may name a decoder as another.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from torch import Tensor

from permlm.engine.model import Model
from permlm.errors import SettingsError
from permlm.messages import arg
from permlm.model.memory import Memory
from permlm.model.objectives import Objective
from permlm.model.ranks import ranks_of
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.pretraining_job import PretrainingJob
from permlm.pretraining.recipes import Mix
from permlm.pretraining.sampler import GOLDEN, LINE_SEARCH, Sampler, posed_batch, stacked_sample
from permlm.pretraining.spans import choose_spans, choose_tokens, ends_line, sentence_starts, word_starts
from permlm.pretraining.teachers import DecoderTeacher, MaskedTeacher, Teacher, distillation_loss
from permlm.text.tokenizer import Tokenizer
from permlm.training.job import TrainingBatch
from permlm.training.token_clipping import clipping_tokens

_TEXTS_IN_A_ROW = (1, 2, 2, 4, 4, 4, 8)
_SHORTEST_TEXT = 12  # tokens
_GAP_WEIGHT = 4  # of a target in a gap, of which there are few
_LINE_SHARE, _SENTENCE_SHARE = 0.4, 0.5  # of the texts, by what they start with; the others start with any word


@dataclass(frozen=True)
class ConversionBatch(TrainingBatch):
    has_gaps: bool


class ConversionJob(PretrainingJob):
    def __init__(
        self, model: Model, sampler: Sampler, held_out: HeldOut, unigram: np.ndarray, mix: Mix, teachers: list[Teacher]
    ) -> None:
        """--teacher comes first in `teachers`, so it takes the place of a base that is a decoder too."""
        super().__init__(model, sampler, held_out, unigram)
        self.mix, self.has_fixed_shapes, self.teachers = mix, False, [teacher.model for teacher in teachers]
        SettingsError.require(
            not teachers or type(self.objective).loss is Objective.loss,
            f"{type(self.objective).__name__} has a loss of its own, which takes no teacher: "
            f"give {arg('teacher_share', 0)}",
        )
        self.gap_teacher = next((each for each in teachers if isinstance(each, MaskedTeacher)), None)
        self.open_teacher = next((each for each in teachers if isinstance(each, DecoderTeacher)), None)

    def kinds_of_rows(self, step: int, n_rows: int) -> list[Sequence[int]]:
        """Gaps and open-ended texts go through the network apart, because their shapes and their teachers differ."""
        has_gaps = [self.mix.has_gaps(step * n_rows + row) for row in range(n_rows)]
        return [[row for row in range(n_rows) if has_gaps[row] == kind] for kind in (True, False)]

    def make_batch(self, step: int, rows: Sequence[int]) -> ConversionBatch:
        """Each row's tokens are shared out among texts of one length, so nothing is spent on padding."""
        sampler, seq_len = self.sampler, self.sampler.recipe.seq_len
        numbers = [step * sampler.n_rows + row for row in rows]
        has_gaps = self.mix.has_gaps(numbers[0])
        n_texts = int(np.random.default_rng([sampler.seed, step, has_gaps]).choice(_TEXTS_IN_A_ROW))
        n_texts = max(1, min(n_texts, seq_len // _SHORTEST_TEXT))
        is_text_T = np.ones(seq_len // n_texts, dtype=bool)
        is_text_T[: len(sampler.before)] = False
        if has_gaps and sampler.after:
            is_text_T[-len(sampler.after) :] = False
        texts, ranks, seeds = [], [], []
        for number, index in product(numbers, range(n_texts)):
            seeds.append((sampler.seed, number, index, 0))
            rng = np.random.default_rng(seeds[-1])
            text = self._text(rng, number * max(_TEXTS_IN_A_ROW) + index)
            tokens, ranks_T = (self._gaps if has_gaps else self._open_ended)(rng, text, is_text_T)
            texts.append(tokens)
            ranks.append(ranks_T)
        batch = posed_batch(stacked_sample(texts, ranks, is_text_T, [*seeds]), self.objective)
        weight = batch.weight * (_GAP_WEIGHT if has_gaps else 1)
        return ConversionBatch(batch.inputs, batch.answers, weight, batch.n_tokens, has_gaps)

    def _text(self, rng: np.random.Generator, number: int) -> np.ndarray:
        """At least --seq-len tokens. Consecutive numbers give places that spread evenly over the corpus.

        Most texts start with a line or a sentence, as users' texts do.
        """
        sampler, tokenizer, kind = self.sampler, self.sampler.tokenizer, rng.random()
        shift = np.random.default_rng(sampler.seed).random()
        start = int((shift + number * GOLDEN) % 1 * len(sampler.stream))
        tokens = sampler.stream.read(start, 2 * LINE_SEARCH + sampler.recipe.seq_len)
        ahead = tokens[:LINE_SEARCH]
        if kind < _LINE_SHARE and (ends := ends_line(ahead, tokenizer)).any():
            return tokens[ends.argmax() + 1 :]
        if kind >= _LINE_SHARE + _SENTENCE_SHARE or not (starts := sentence_starts(ahead, tokenizer)).any():
            starts = word_starts(ahead, tokenizer)
        return _without_space(tokens[1 + starts[1:].argmax() :], tokenizer)

    def _gaps(self, rng: np.random.Generator, text: np.ndarray, is_text_T: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tokens and ranks."""
        sampler, recipe = self.sampler, self.sampler.recipe
        tokens = np.array([*sampler.before, *text[: is_text_T.sum()], *sampler.after])
        count = max(1, round(len(tokens) * recipe.predict_fraction))
        if recipe.spans:
            targets = np.sort(choose_spans(rng, word_starts(tokens, sampler.tokenizer), is_text_T, count))
        else:
            targets = np.sort(choose_tokens(rng, is_text_T, count))
        if recipe.order:
            return tokens, ranks_of(len(tokens), recipe.order(targets, rng))
        # The j-th tokens of all gaps share the rank j, so one pass of a masked base labels a token of every gap.
        ranks, is_forwards = np.zeros(len(tokens), dtype=np.int64), rng.random() < 0.7
        for gap in np.split(targets, np.flatnonzero(np.diff(targets) > 1) + 1):
            ranks[gap if is_forwards else rng.permutation(gap)] = np.arange(1, len(gap) + 1)
        return tokens, ranks

    def _open_ended(
        self, rng: np.random.Generator, text: np.ndarray, is_text_T: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Mostly from left to right, with or without a prompt; sometimes in the other orders that `score` offers."""
        sampler, length, kind = self.sampler, len(is_text_T), rng.random()
        tokens = np.array([*sampler.before, *text[: is_text_T.sum()]])
        first = int(rng.integers(1, length // 2 + 1)) if rng.random() < 0.2 else 1
        order = targets = np.arange(first, length)
        if sampler.recipe.order:
            order = sampler.recipe.order(targets, rng)
        elif kind < 0.12:
            order = targets[::-1] if kind < 0.08 else rng.permutation(targets)
        if not np.array_equal(order, targets):  # only a whole text is ever scored in another order
            tokens[-1] = sampler.tokenizer.special.line_end
        return tokens, ranks_of(length, order)

    def forward(self, batch: TrainingBatch, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        assert isinstance(batch, ConversionBatch)
        network, labels_BP, counted_BP = self.model.network, batch.answers["labels"], batch.answers["counted"]
        with clipping_tokens(network, self.mix.token_clip):
            states_BPD, _ = self.objective.target_states(network, batch.inputs, self.model.tokenizer.special.mask)
        if teacher := self.gap_teacher if batch.has_gaps else self.open_teacher:
            log_probs_PV, truth_P = self.model.log_probs(states_BPD[counted_BP]), labels_BP[counted_BP]
            taught_BP, labels_SV = teacher.teach(batch.inputs, counted_BP)
            loss = distillation_loss(log_probs_PV, truth_P, taught_BP[counted_BP], labels_SV, self.mix.teacher_share)
        else:
            loss = self.objective.loss(network, states_BPD, labels_BP, counted_BP)
        return loss * (_GAP_WEIGHT if batch.has_gaps else 1), None


def _without_space(tokens: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    """The first word of a text has other tokens than the same word after a space."""
    word, rest = np.split(tokens, [1 + word_starts(tokens, tokenizer)[1:].argmax()])
    if tokenizer.spaces != "pieces" or not tokenizer.spacing.spaced[word[0]] or tokenizer.spacing.broken[word].any():
        return tokens
    return np.array([*tokenizer.encode(tokenizer.decode(word.tolist()).lstrip()), *rest])
