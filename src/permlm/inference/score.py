"""The log-probability of texts, in any order."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
import regex

from permlm.console import say
from permlm.errors import UnsupportedError
from permlm.inference.requests import Measure, ScoringRequest, as_reversed, batch_of, label_log_probs, score_requests
from permlm.inference.words import ENTROPY, LOG_PROB, RANK, TokenMeasures, WordScore, word_scores
from permlm.notebook import Shown
from permlm.runtime.model import Model
from permlm.runtime.windows import closing, empty_memory, opening, overlapping, reads_through_memory, window_of
from permlm.settings import check_choice, check_number
from permlm.text.checks import check_text
from permlm.text.normalise import Span
from permlm.text.scripts import is_spaced_after
from permlm.text.unknown import UnknownTokens

Method = Literal["forward", "backward", "random", "pseudo"]

_BLOCK_TEXTS, _BLOCK_CHARS = 512, 200_000  # read ahead, to be sorted into batches
_ENDS_SENTENCE = regex.compile(r"(?r)\p{Sentence_Terminal}\W*").match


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
    n_tokens: int  # that were scored, the end of the text among them if the model has learned it
    n_unknown: int
    perplexity: float | None
    tokens: list[TokenScore] | None = None
    words: list[WordScore] | None = None


@dataclass
class Totals:
    log_prob: float = 0.0
    n_tokens: int = 0
    n_texts: int = 0

    def add(self, score: Score) -> None:
        self.log_prob += score.log_prob
        self.n_tokens += score.n_tokens
        self.n_texts += 1

    def describe(self, method: Method) -> str:
        kind, perplexity = "pseudo-" * (method == "pseudo"), perplexity_of(self.log_prob, self.n_tokens)
        totals = (
            f"{self.n_texts:,} text(s), {self.n_tokens:,} tokens: {kind}log-likelihood {self.log_prob:.3f} ({method})"
        )
        return totals if perplexity is None else f"{totals}, {kind}perplexity {perplexity:.2f}"


def perplexity_of(log_prob: float, n_tokens: float) -> float | None:
    return math.exp(min(700, -log_prob / n_tokens)) if n_tokens else None


@dataclass
class _Text:
    """The tokens of one text. `ids[:first]` is context, and so is anything from `stop` on."""

    text: str
    ids: np.ndarray
    first: int
    stop: int
    offsets: list[Span]
    measures: np.ndarray  # summed over the orders, with a row for each of `ids`
    n_scored: int  # from `first` on. An end token that only the word-boundary correction needs is not among them


@dataclass(frozen=True)
class Scorer:
    model: Model
    method: Method = "forward"
    orders: int = 4
    seed: int = 0
    per_token: bool = False
    per_word: bool = False
    word_boundaries: bool = False
    end: bool = True  # whether to score that the text ends, if the model has learned where texts end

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
            "a decoder or a permutation model": objective.autoregressive,
            "a tokenizer that puts a space before a word": self.model.tokenizer.spaces == "pieces",
        }
        for need, is_met in needs.items():
            UnsupportedError.require(is_met or not self.word_boundaries, f"--word-boundaries needs {need}")

    @cached_property
    def _measure(self) -> Measure:
        if self.per_token or self.per_word or self.word_boundaries:
            return TokenMeasures(self.model, self.word_boundaries)
        return lambda log_probs_PV, labels_P1: log_probs_PV.gather(1, labels_P1)

    def __call__(self, texts: Iterable[tuple[str, str]]) -> Iterator[Score]:
        """Score each text after its context. It streams, and keeps the order."""
        block: list[_Text] = []
        size, unknown, last_context = 0, UnknownTokens(self.model.tokenizer), ""
        owes_notice = self.end and self.model.pretraining.text_end is not None
        for text, context in texts:
            block.append(tokens := self._tokenised(check_text(text, "a text"), check_text(context, "a context")))
            unknown.add_encoded(text, tokens.ids[tokens.first :].tolist())
            if context and owes_notice and not _ENDS_SENTENCE(text):
                say("The scores include that each text ends where it does (--no-end leaves that out)")
                owes_notice = False
            if context != last_context:
                unknown.add([last_context := context])
            size += len(text) + len(context)
            if len(block) >= _BLOCK_TEXTS or size >= _BLOCK_CHARS:
                yield from self._scored(block)
                block, size = [], 0
        yield from self._scored(block)
        unknown.report()

    def _tokenised(self, text: str, context: str) -> _Text:
        tokenizer, end = self.model.tokenizer, self.model.pretraining.text_end
        # A space between context and text belongs to the text's first token.
        joins = tokenizer.spaces == "pieces" and bool(context.strip()) and bool(text)
        gap = " " * (joins and not text[0].isspace() and (context[-1].isspace() or is_spaced_after(context, text)))
        before = opening(self.model) + (tokenizer.encode(context.rstrip() if joins else context) if context else [])
        is_detailed = isinstance(self._measure, TokenMeasures)
        if joins or is_detailed:
            ids, spans = tokenizer.tokenize(gap + text, continues=joins)
            offsets = [(max(0, start - len(gap)), max(0, stop - len(gap))) for start, stop in spans]
        else:
            ids, offsets = tokenizer.encode(text), []
        scored, after = (ids, closing(self.model)) if end is None else ([*ids, end], [])
        if end is not None and not self.end:  # only from left to right can a text be open-ended
            scored, after = ids, [] if self.method == "forward" and self.model.objective.autoregressive else [end]
        n_scored = len(scored)
        if self.word_boundaries and n_scored == len(ids):
            scored = [*scored, tokenizer.special.document_end if end is None else end]
        whole = np.array(before + scored + after, dtype=np.int64)
        offsets.append((len(text), len(text)))
        measures = np.zeros((len(whole), 4 if is_detailed else 1))
        return _Text(text, whole, len(before), len(before) + len(scored), offsets, measures, n_scored)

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
        return map(self._result, block)

    @property
    def _n_orders(self) -> int:
        return self.orders if self.method == "random" else 1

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
            elif len(targets):
                for turn in range(self._n_orders):
                    yield places, ScoringRequest(ids, self._ordered(targets, turn, window), n_shared=int(targets[0]))

    def _windows(self, text: _Text) -> Iterator[tuple[np.ndarray, range]]:
        """Overlapping windows. What has been scored is context for the next, and what has not stays out of sight."""
        size, first, stop = window_of(self.model), text.first, text.stop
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
        for start in range(first, stop, step):
            end = min(start + step, stop)
            if self.method != "backward":
                yield places(end - size, end), range(start, end)
            else:
                left = max(head, first - (size - step + 1) // 2) if start == first else start
                yield places(left, left + size), range(start, end)

    def _score_through_memory(self, text: _Text, turn: int) -> None:
        model, size, first = self.model, window_of(self.model), text.first
        # The first scored window starts with the end of the context; any more of it goes into memory before.
        anchor = max(0, first - size // 2)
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

    def _result(self, text: _Text) -> Score:
        tokenizer, ids = self.model.tokenizer, text.ids[text.first : text.first + text.n_scored]
        measures = text.measures[text.first : text.stop] / self._n_orders
        total, tokens, words = float(measures[: len(ids), LOG_PROB].sum()), None, None
        if self.per_token:
            rows = zip(ids.tolist(), text.offsets, measures.tolist(), strict=False)
            tokens = [
                TokenScore(tokenizer.piece(token), *span, row[LOG_PROB], row[ENTROPY], round(row[RANK]))
                for token, span, row in rows
            ]
        if self.per_word or self.word_boundaries:
            spaced = tokenizer.spacing.spaced[ids] if self.word_boundaries else None
            words = word_scores(text.text, text.offsets[:-1], measures, spaced)
        n_unknown = int((ids == tokenizer.special.unknown).sum())
        return Score(text.text, self.method, total, len(ids), n_unknown, perplexity_of(total, len(ids)), tokens, words)
