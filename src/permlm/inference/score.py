"""The log-probability of texts, in any order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from permlm.engine.batching import overlapping
from permlm.engine.engine import Engine
from permlm.engine.requests import Measure, ScoringRequest, Stream
from permlm.errors import SettingsError, UnsupportedError
from permlm.inference.words import (
    ENTROPY,
    LIKELIEST,
    LOG_PROB,
    RANK,
    TokenMeasures,
    WordScore,
    with_boundaries,
    word_scores,
)
from permlm.messages import arg
from permlm.notebook import Shown
from permlm.settings import check_choice, check_number
from permlm.text.checks import check_text
from permlm.text.continuation import tokenize_parts
from permlm.text.normalise import Span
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
class Guess:
    text: str  # that the token would add, with any space before it
    log_prob: float


@dataclass(frozen=True)
class GuessedToken(TokenScore):
    best: list[Guess]  # the likeliest tokens in its place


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
    engine: Engine
    method: Method = "forward"
    orders: int = 4
    seed: int = 0
    per_token: bool = False
    per_word: bool = False
    word_boundaries: bool = False
    end: bool | None = None  # whether to score the end, if the model has learned it. By default, not after a context
    top: int = 0

    def __post_init__(self) -> None:
        check_choice("method", self.method, Method)
        check_number("orders", self.orders, 1, 10_000)
        check_number("seed", self.seed, 0)
        self.engine.require_head()
        check_number("top", self.top, 0, min(100, self.engine.tokenizer.vocab_size))
        SettingsError.require(
            not self.top or (self.per_token and self._n_orders == 1),
            f"{arg('top')} needs {arg('per_token')} and one order",
        )
        UnsupportedError.require(
            self.method == "forward" or self.engine.abilities.fills_gaps,
            f"a {self.engine.abilities.objective} model scores only forward, not {self.method}",
        )
        needs = {
            arg("method", "forward"): self.method == "forward",
            "a tokenizer that puts a space before a word": self.engine.tokenizer.spaces == "pieces",
        }
        for need, is_met in needs.items():
            UnsupportedError.require(is_met or not self.word_boundaries, f"{arg('word_boundaries')} needs {need}")

    @cached_property
    def _measure(self) -> Measure:
        if self.per_token or self.per_word or self.word_boundaries:
            return TokenMeasures(self.engine, self.word_boundaries, self.top)
        return lambda log_probs_PV, labels_P1: log_probs_PV.gather(1, labels_P1)

    def __call__(self, texts: Iterable[TextInParts]) -> Iterator[Score]:
        """A score for each part of each text. It streams, and keeps the order."""
        block: list[_Text] = []
        size, unknown, last_context = 0, UnknownTokens(self.engine.tokenizer), None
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
        tokenizer, abilities, end = self.engine.tokenizer, self.engine.abilities, self.engine.abilities.text_end
        parts = [check_text(part, "a text") for part in parts]
        known, tokens = tokenize_parts(tokenizer, check_text(context or "", "a context"), parts)
        before, scored = abilities.opening + known, [token for own in tokens for token in own.ids]
        counts_end = end is not None and (context is None if self.end is None else self.end)
        if counts_end or self.word_boundaries:
            scored.append(tokenizer.special.document_end if end is None else end)
        # From left to right a text is open-ended. In the other orders, the model has to see where it ends.
        after = [] if counts_end or self.method == "forward" else abilities.closing if end is None else [end]
        ids = np.array(before + scored + after, dtype=np.int64)
        measures = np.zeros((len(ids), LIKELIEST + 2 * self.top if isinstance(self._measure, TokenMeasures) else 1))
        first, stop = len(before), len(before) + len(scored)
        return _Text(list(zip(parts, tokens, strict=True)), ids, first, stop, measures, counts_end)

    def _scored(self, block: list[_Text]) -> Iterator[Score]:
        requests = (((text, places), request) for text in block for places, request in self._requests(text))
        for (text, places), targets, measures in self.engine.score(requests, self._measure):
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
        abilities = self.engine.abilities
        if self.method != "forward" or abilities.scores_in_one_pass:
            return []
        return [self.engine.tokenizer.special.mask] * _MASKS_AHEAD + abilities.open_closing

    def _ordered(self, targets: np.ndarray, turn: int, window: int) -> np.ndarray:
        if self.method == "random":
            return np.random.default_rng([self.seed, turn, window]).permutation(targets)
        return targets[::-1].copy() if self.method == "backward" else targets

    def _requests(self, text: _Text) -> Iterator[tuple[np.ndarray, ScoringRequest]]:
        """Each request, with the places in `text.ids` that it covers."""
        abilities = self.engine.abilities
        if text.stop == text.first:
            return
        if abilities.predicts_with_memory and self.method != "pseudo" and len(text.ids) > abilities.window:
            yield from (request for turn in range(self._n_orders) for request in self._through_memory(text, turn))
            return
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
        size, first, stop = self.engine.abilities.window - len(self._ahead), text.first, text.stop
        if len(text.ids) <= size:
            yield np.arange(len(text.ids)), range(first, stop)
            return
        head = len(self.engine.abilities.window_opening)  # every window keeps that, and the [SEP] if it is context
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

    def _through_memory(self, text: _Text, turn: int) -> Iterator[tuple[np.ndarray, ScoringRequest]]:
        """Windows that do not overlap. Each sees the earlier ones in memory."""
        size, first, stream = self.engine.abilities.window, text.first, Stream(backwards=self.method == "backward")
        # The first scored window starts with the end of the context; any more of it goes into memory before.
        # A context that fits in one window is read whole, as it is before a shorter text.
        anchor = first - size // 2 if first >= size else 0
        spans = [(max(0, start), start + size) for start in range(anchor - size, -size, -size)][::-1]
        spans += [(start, min(start + size, text.stop)) for start in range(anchor, text.stop, size)]
        if self.method == "backward":
            spans = [span for span in reversed(spans) if span[1] > first]
        for window, (start, stop) in enumerate(spans):
            order = self._ordered(np.arange(max(start, first), stop) - start, turn, window)
            yield np.arange(start, stop), ScoringRequest(text.ids[start:stop], order, stream=stream)

    def _results(self, text: _Text) -> Iterator[Score]:
        tokenizer, ids = self.engine.tokenizer, text.ids[text.first : text.stop]
        measures = text.measures[text.first : text.stop] / self._n_orders
        spelling = [x for part, tokens in text.parts for x in spelling_log_probs(tokenizer, part, tokens)]
        measures[: len(spelling), LOG_PROB] += spelling
        log_probs, start = measures[:, LOG_PROB], 0
        if self.word_boundaries:
            opens_text = text.first == len(self.engine.abilities.opening)
            log_probs = with_boundaries(measures, ids, tokenizer, opens_text)
        for number, (part, tokens) in enumerate(text.parts, 1):
            has_end = text.counts_end and number == len(text.parts)
            own = slice(start, start := start + len(tokens.ids) + has_end)
            yield self._result(part, tokens, ids[own].tolist(), log_probs[own], measures[own])

    def _result(self, text: str, own: Tokens, ids: list[int], log_probs: np.ndarray, measures: np.ndarray) -> Score:
        """`ids` are the text's `own` tokens, and its end if that counts."""
        tokenizer, total, tokens, words = self.engine.tokenizer, float(log_probs.sum()), None, None
        if self.per_token:
            rows = zip(ids, [*own.offsets, (len(text), len(text))], measures.tolist(), strict=False)
            tokens = [self._token(*row) for row in rows]
        if self.per_word or self.word_boundaries:
            words = word_scores(text, own.offsets, log_probs, measures)
        n_unknown = sum(token == tokenizer.special.unknown for token in ids)
        return Score(text, self.method, total, len(ids), n_unknown, perplexity_of(total, len(ids)), tokens, words)

    def _token(self, token: int, span: Span, row: list[float]) -> TokenScore:
        tokenizer = self.engine.tokenizer
        own = (tokenizer.piece(token), *span, row[LOG_PROB], row[ENTROPY], round(row[RANK]))
        if not self.top:
            return TokenScore(*own)
        likeliest = zip(row[LIKELIEST : -self.top], row[-self.top :], strict=True)
        return GuessedToken(*own, [Guess(tokenizer.readable(round(other)), value) for value, other in likeliest])
