"""The log-probability of texts, in any order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from permlm.engine.model import Model
from permlm.engine.windows import closing, empty_memory, opening, overlapping, reads_through_memory, window_of
from permlm.errors import UnsupportedError
from permlm.inference.requests import Measure, ScoringRequest, as_reversed, batch_of, label_log_probs, score_requests
from permlm.inference.words import ENTROPY, LOG_PROB, RANK, TokenMeasures, WordScore, with_boundaries, word_scores
from permlm.notebook import Shown
from permlm.settings import check_choice, check_number
from permlm.text.checks import check_text
from permlm.text.continuation import tokenize_parts
from permlm.text.tokenizer import Tokens
from permlm.text.unknown import UnknownTokens, spelling_log_probs

Method = Literal["forward", "backward", "random", "pseudo"]

_BLOCK_TEXTS, _BLOCK_CHARS = 512, 200_000  # read ahead, to be sorted into batches
_MASKS_AHEAD = 5  # that a masked model sees after its target, however long the text goes on


@dataclass(frozen=True)
class TokenScore:
    token: str  # as the vocabulary spells it
    start: int  # characters of the text
    end: int
    log_prob: float
    entropy: float  # in bits, of the distribution that it was predicted from
    rank: int  # in that distribution, from 1


@dataclass(frozen=True)
class Score(Shown):
    text: str
    method: Method
    log_prob: float  # in nats; for "pseudo" it is a pseudo-log-likelihood, and no probability
    n_tokens: int  # that were scored, which may include the end of the text
    n_unknown: int
    perplexity: float | None
    tokens: list[TokenScore] | None = None
    words: list[WordScore] | None = None


def perplexity_of(log_prob: float, n_tokens: float) -> float | None:
    return math.exp(min(700, -log_prob / n_tokens)) if n_tokens else None


class TextInParts(NamedTuple):
    parts: Sequence[str]  # each gets its own score. Most texts have one
    context: str | None = None  # what comes before, and is not scored


@dataclass
class _Text:
    """The tokens of one text. `ids[:first]` is context, and so is anything from `stop` on."""

    parts: list[tuple[str, Tokens]]
    ids: np.ndarray
    first: int
    stop: int
    measures: np.ndarray  # summed over the orders, with a row for each of `ids`
    counts_end: bool  # an end token that only the word boundaries need is predicted too, but does not count


@dataclass(frozen=True)
class Scorer:
    model: Model
    method: Method = "forward"
    orders: int = 4
    seed: int = 0
    per_token: bool = False
    per_word: bool = False
    word_boundaries: bool = False
    end: bool | None = None  # whether to score the end, if the model has learned it. By default, not after a context

    def __post_init__(self) -> None:
        check_choice("method", self.method, Method)
        check_number("orders", self.orders, 1, 10_000)
        check_number("seed", self.seed, 0)
        self.model.network.require_head()
        objective = self.model.objective
        UnsupportedError.require(
            self.method == "forward" or objective.sees_right,
            f"a {objective.name} model scores only forward, not {self.method}",
        )
        needs = {
            "--method forward": self.method == "forward",
            "a tokenizer that puts a space before a word": self.model.tokenizer.spaces == "pieces",
        }
        for need, is_met in needs.items():
            UnsupportedError.require(is_met or not self.word_boundaries, f"--word-boundaries needs {need}")

    @cached_property
    def _measure(self) -> Measure:
        if self.per_token or self.per_word or self.word_boundaries:
            return TokenMeasures(self.model, self.word_boundaries)
        return lambda log_probs_PV, labels_P1: log_probs_PV.gather(1, labels_P1)

    def __call__(self, texts: Iterable[TextInParts]) -> Iterator[Score]:
        """A score for each part of each text. It streams, and keeps the order."""
        block: list[_Text] = []
        size, unknown, last_context = 0, UnknownTokens(self.model.tokenizer), None
        for parts, context in texts:
            block.append(text := self._tokenised(parts, context))
            for part, tokens in text.parts:
                unknown.add_encoded(part, tokens.ids)
            if context and context != last_context:
                unknown.add([last_context := context])
            size += sum(map(len, parts)) + len(context or "")
            if len(block) >= _BLOCK_TEXTS or size >= _BLOCK_CHARS:
                yield from self._scored(block)
                block, size = [], 0
        yield from self._scored(block)
        unknown.report()

    def _tokenised(self, parts: Sequence[str], context: str | None) -> _Text:
        model, end = self.model, self.model.pretraining.text_end
        parts = [check_text(part, "a text") for part in parts]
        known, tokens = tokenize_parts(model.tokenizer, check_text(context or "", "a context"), parts)
        before, scored = opening(model) + known, [token for own in tokens for token in own.ids]
        counts_end = end is not None and (context is None if self.end is None else self.end)
        if counts_end or self.word_boundaries:
            scored.append(model.tokenizer.special.document_end if end is None else end)
        # From left to right a text is open-ended. In the other orders, the model has to see where it ends.
        after = [] if counts_end or self.method == "forward" else closing(model) if end is None else [end]
        ids = np.array(before + scored + after, dtype=np.int64)
        measures = np.zeros((len(ids), 4 if isinstance(self._measure, TokenMeasures) else 1))
        first, stop = len(before), len(before) + len(scored)
        return _Text(list(zip(parts, tokens, strict=True)), ids, first, stop, measures, counts_end)

    def _scored(self, block: list[_Text]) -> Iterator[Score]:
        model = self.model
        has_memory = reads_through_memory(model) and self.method != "pseudo"
        batched = []
        for text in block:
            if has_memory and len(text.ids) > window_of(model):
                for turn in range(self._n_orders):
                    self._score_through_memory(text, turn)
            elif text.stop > text.first:
                batched.append(text)
        requests = (((text, places), request) for text in batched for places, request in self._requests(text))
        for (text, places), targets, measures in score_requests(model, requests, self._measure):
            text.measures[places[targets]] += measures
        return (score for text in block for score in self._results(text))

    @property
    def _n_orders(self) -> int:
        return self.orders if self.method == "random" else 1

    @cached_property
    def _ahead(self) -> list[int]:
        """What a masked model reads after its target, from left to right.

        A mask for each later token would tell it the text's length, so a prefix's score would depend on what follows.
        With no masks at all, it would expect the text to end at every step.
        """
        model = self.model
        if self.method != "forward" or model.objective.autoregressive:
            return []
        return [model.tokenizer.special.mask] * _MASKS_AHEAD + closing(model)

    def _ordered(self, targets: np.ndarray, turn: int, window: int) -> np.ndarray:
        if self.method == "random":
            return np.random.default_rng([self.seed, turn, window]).permutation(targets)
        return targets[::-1].copy() if self.method == "backward" else targets

    def _requests(self, text: _Text) -> Iterator[tuple[np.ndarray, ScoringRequest]]:
        """Requests that need no memory, each with the places in `text.ids` that it covers."""
        for window, (places, scored) in enumerate(self._windows(text)):
            ids, targets = text.ids[places], np.flatnonzero((places >= scored.start) & (places < scored.stop))
            if self.method == "pseudo":
                yield from ((places, ScoringRequest(ids, target)) for target in targets[:, None])
            elif self._ahead:
                yield from ((places, ScoringRequest(np.r_[ids[: at + 1], self._ahead], np.r_[at])) for at in targets)
            elif len(targets):
                for turn in range(self._n_orders):
                    yield places, ScoringRequest(ids, self._ordered(targets, turn, window), n_shared=int(targets[0]))

    def _windows(self, text: _Text) -> Iterator[tuple[np.ndarray, range]]:
        """Overlapping windows. What has been scored is context for the next, and what has not stays out of sight."""
        size, first, stop = window_of(self.model) - len(self._ahead), text.first, text.stop
        if len(text.ids) <= size:
            yield np.arange(len(text.ids)), range(first, stop)
            return
        head = int(self.model.framed)  # every window keeps the text's [CLS], and its [SEP] if that is context
        size -= head + len(text.ids) - stop

        def places(start: int, end: int) -> np.ndarray:
            return np.r_[:head, max(head, start) : min(end, stop), stop : len(text.ids)]

        if self.method == "pseudo":
            for seen, kept in overlapping(stop - head, size):
                yield (
                    places(seen.start + head, seen.stop + head),
                    range(max(first, kept.start + head), kept.stop + head),
                )
            return
        step = max(1, size // 2)
        if self.method == "backward":
            for start in range(first, stop, step):
                left = max(head, first - (size - step + 1) // 2) if start == first else start
                yield places(left, left + size), range(start, min(start + step, stop))
            return
        # The windows lie at fixed places, so what a token sees does not depend on where the text ends.
        start = first
        for end in range(head + size, stop + step, step):
            if end > start:
                yield places(end - size, end), range(start, min(end, stop))
                start = end

    def _score_through_memory(self, text: _Text, turn: int) -> None:
        model, size, first = self.model, window_of(self.model), text.first
        # The first scored window starts with the end of the context; any more of it goes into memory before.
        # A context that fits in one window is read whole, as it is before a shorter text.
        anchor = first - size // 2 if first >= size else 0
        spans = [(max(0, start), start + size) for start in range(anchor - size, -size, -size)][::-1]
        spans += [(start, min(start + size, text.stop)) for start in range(anchor, text.stop, size)]
        if self.method == "backward":
            spans = [span for span in reversed(spans) if span[1] > first]
        # A clm model predicts from the token before, so each window reads that token again and leaves it unkept.
        reread = model.objective.shift
        memory = empty_memory(model)
        with model.evaluating():
            for window, (start, stop) in enumerate(spans):
                left = max(0, start - reread)
                order = self._ordered(np.arange(max(start, first), stop) - left, turn, window)
                batch = batch_of(model, [ScoringRequest(text.ids[left:stop], order)])
                batch = (
                    as_reversed(batch) if self.method == "backward" else replace(batch, reuse_len=stop - left - reread)
                )
                states_BPD, next_memory = model.target_states(batch, memory)
                assert next_memory is not None
                memory = next_memory
                if len(order):
                    text.measures[left + order] += label_log_probs(
                        model, states_BPD[0], text.ids[left + order], self._measure
                    )

    def _results(self, text: _Text) -> Iterator[Score]:
        tokenizer, ids = self.model.tokenizer, text.ids[text.first : text.stop]
        measures = text.measures[text.first : text.stop] / self._n_orders
        spelling = [x for part, tokens in text.parts for x in spelling_log_probs(tokenizer, part, tokens)]
        measures[: len(spelling), LOG_PROB] += spelling
        log_probs, start = measures[:, LOG_PROB], 0
        if self.word_boundaries:
            log_probs = with_boundaries(measures, ids, tokenizer, opens_text=text.first == len(opening(self.model)))
        for number, (part, tokens) in enumerate(text.parts, 1):
            has_end = text.counts_end and number == len(text.parts)
            own = slice(start, start := start + len(tokens.ids) + has_end)
            yield self._result(part, tokens, ids[own].tolist(), log_probs[own], measures[own])

    def _result(self, text: str, own: Tokens, ids: list[int], log_probs: np.ndarray, measures: np.ndarray) -> Score:
        """`ids` are the text's `own` tokens, and its end if that counts."""
        tokenizer, total, tokens, words = self.model.tokenizer, float(log_probs.sum()), None, None
        if self.per_token:
            rows = zip(ids, [*own.offsets, (len(text), len(text))], measures.tolist(), strict=False)
            tokens = [
                TokenScore(tokenizer.piece(token), *span, row[LOG_PROB], row[ENTROPY], round(row[RANK]))
                for token, span, row in rows
            ]
        if self.per_word or self.word_boundaries:
            words = word_scores(text, own.offsets, log_probs, measures)
        n_unknown = sum(token == tokenizer.special.unknown for token in ids)
        return Score(text, self.method, total, len(ids), n_unknown, perplexity_of(total, len(ids)), tokens, words)
