"""Writing on from prompts, token by token, with an exact cache."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from permlm.console import excerpt, report, say
from permlm.engine.batching import in_blocks
from permlm.engine.model import Model
from permlm.engine.windows import closing, empty_memory, opening, reads_through_memory, window_of
from permlm.errors import UnsupportedError
from permlm.formats.generation_config import GenerationConfig
from permlm.inference.sampling import Sampling
from permlm.model.batch import Batch
from permlm.model.decoding import DecodeState
from permlm.model.memory import Memory
from permlm.settings import check_number
from permlm.text.checks import check_text
from permlm.text.scripts import is_word_character
from permlm.text.unknown import report_unknown

MAX_TOKENS = 1_000_000
BATCH_ROWS = 16
_LONGEST_LOOP, _LOOP_TOKENS = 12, 6  # a loop is at least three rounds, and this many tokens
_LOOPED = "Greedy generation fell into a loop (--temperature 0.8 or --repetition-penalty 1.5 helps) in"
_DECODED_AGAIN = 8  # tokens, which are all that the spelling of the next one depends on
_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
_MOST_BYTES = 4  # of a character


@dataclass(frozen=True)
class Generation:
    prompt: str
    continuation: str
    text: str  # the prompt, the continuation and the suffix, joined


@dataclass
class _Row:
    """One prompt's state. `tokens` holds what is still in the window; what has left it is in `memory`, or gone."""

    rng: np.random.Generator
    tokens: list[int]
    ranks: list[int]
    memory: Memory | None = None
    written: list[int] = field(default_factory=list)
    done: bool = False

    def take(self, token: int, ends: set[int], textless: frozenset[int]) -> None:
        """A model may end its texts with a token that is text itself, such as a line break."""
        self.done = token in ends
        if not (self.done and token in textless):
            self.tokens.append(token)
            self.ranks.append(self.ranks[-1] + 1 if self.ranks else 1)
            self.written.append(token)


class _Stretch(NamedTuple):
    """Tokens that are written with one cache."""

    steps: range
    gap: int  # positions between the row's tokens and those after
    after: list[int]
    reencode: bool


@dataclass(frozen=True)
class Generator:
    model: Model
    sampling: Sampling
    max_tokens: int = 32
    min_tokens: int = 1
    suffix: str | None = None
    reencode_every: int | None = None
    text_only: bool = True  # of the tokens that stand for no text, only an end token is written

    def __post_init__(self) -> None:
        own = GenerationConfig.of(self.model.generation_config, self.model.network.config.vocab_size)
        object.__setattr__(self, "sampling", replace(self.sampling, defaults=own))
        check_number("max_tokens", self.max_tokens, 0, MAX_TOKENS)
        check_number("min_tokens", self.min_tokens, 0, MAX_TOKENS)
        if self.reencode_every is not None:
            check_number("reencode_every", self.reencode_every, 1)
        self.model.network.require_head()
        UnsupportedError.require(
            self.model.objective.sees_right or not (self.suffix or self.reencode_every),
            f"a {self.model.objective.name} model reads left to right only: no --suffix or --reencode-every",
        )

    def __call__(self, prompts: Sequence[str]) -> list[str]:
        texts, loops = [], list[str]()
        for block in in_blocks(prompts, BATCH_ROWS):
            rows = [self._row(prompt) for prompt in block]
            for _ in self._write(rows):
                pass
            loops += filter(None, map(self._loop, rows))
            texts += [self._spelled(prompt, row.written) for prompt, row in zip(block, rows, strict=True)]
        report_unknown(self.model.tokenizer, [*prompts, self.ending])
        report(_LOOPED, "text", loops)
        return texts

    def stream(self, prompt: str) -> Iterator[str]:
        """The same text as a call gives, in pieces as it is written."""
        row, first, shown = self._row(prompt), 0, ""  # `shown` is the text of the tokens from `first` on
        report_unknown(self.model.tokenizer, [prompt, self.ending])
        for _ in self._write([row]):
            # A space or an apostrophe that the next token may close up has to wait.
            text = self._spelled(prompt, row.written[first:]).rstrip("' ")
            if text.startswith(shown) and text != shown:
                yield text[len(shown) :]
                shown = text
                # Decoding everything again for each token would take quadratic time.
                if len(row.written) - first > 4 * _DECODED_AGAIN:
                    first, shown = self._recent(prompt, row.written) or (first, shown)
        if rest := self._spelled(prompt, row.written[first:])[len(shown) :]:
            yield rest
        report(_LOOPED, "text", [loop] if (loop := self._loop(row)) else [])

    def _recent(self, prompt: str, ids: list[int]) -> tuple[int, str] | None:
        """Where the last few tokens start, at a whole character, and their text."""
        for first in range(len(ids) - _DECODED_AGAIN, 0, -1)[:_MOST_BYTES]:
            text = self._spelled(prompt, ids[first:]).rstrip("' ")
            if text and not text.startswith(_BROKEN):
                return first, text
        return None

    def tokens_after(self, ids: list[int]) -> Iterator[list[int]]:
        """All the tokens written so far, after each step. Nothing is added to `ids`."""
        row = _Row(self.sampling.generator(""), list(ids), [0] * len(ids))
        return (row.written for _ in self._write([row]))

    def _loop(self, row: _Row) -> str | None:
        """What a greedy text ends by repeating, if anything."""
        for period in range(1, _LONGEST_LOOP + 1) if self.sampling.is_greedy else ():
            unit, count = row.written[-period:], max(3, math.ceil(_LOOP_TOKENS / period))
            if len(unit) == period and row.written[-period * count :] == unit * count:
                return excerpt(self.model.tokenizer.continuation(unit * 2).strip() + "…")
        return None

    @property
    def ending(self) -> str:
        """The suffix as it follows the written text: one that starts with a word starts a new word."""
        suffix = check_text(self.suffix or "", "the suffix")
        return " " * (self.model.tokenizer.spaces != "tokens" and is_word_character(suffix[:1])) + suffix

    def _spelled(self, prompt: str, ids: list[int]) -> str:
        """The text of the tokens, up to its last whole character."""
        text = self.model.tokenizer.continuation(ids)
        if text.endswith(_BROKEN):
            # Some tokenizers also break the whole characters that share a run of bytes with an unfinished one.
            shorter = (self.model.tokenizer.continuation(ids[:-n]) for n in range(1, _MOST_BYTES))
            text = max((spelling.rstrip(_BROKEN) for spelling in (text, *shorter)), key=len)
        has_space = not prompt or prompt[-1].isspace()
        return text.lstrip(" ") if has_space and self.model.tokenizer.spaces != "tokens" else text

    def _row(self, prompt: str) -> _Row:
        tokenizer = self.model.tokenizer
        check_text(prompt, "a prompt")
        ids = opening(self.model) + tokenizer.encode(prompt if tokenizer.spaces == "tokens" else prompt.rstrip(" "))
        return _Row(self.sampling.generator(prompt), ids, [0] * len(ids))

    def _write(self, rows: list[_Row]) -> Iterator[None]:
        """Yields after each token."""
        model, special = self.model, self.model.tokenizer.special
        ends = self._ends()
        after_V, before_V = self._allowed(ends)
        min_tokens = max(self.min_tokens, self.sampling.defaults.min_new_tokens)
        for stretch in self._stretches():
            live = [row for row in rows if not row.done]
            with model.evaluating():
                decoder = model.decoder([self._state(row, stretch) for row in live], self._memory(live))
            for step in stretch.steps:
                with model.evaluating():
                    logits_BV = model.network.logits(decoder.states_BD).float()
                banned_V = ~(after_V if step >= min_tokens else before_V)
                for row, logits_V in zip(live, logits_BV, strict=True):
                    if not row.done:
                        log_probs_V = self.sampling.log_probs(logits_V, row.tokens).masked_fill(banned_V, -math.inf)
                        row.take(self.sampling.choose(log_probs_V, row.tokens, row.rng), ends, special.all)
                yield
                if all(row.done for row in live):
                    return
                if step + 1 in stretch.steps:
                    chosen = [special.pad if row.done else row.tokens[-1] for row in live]
                    with model.evaluating():
                        decoder.advance(torch.tensor(chosen, device=model.network.device))

    def _ends(self) -> set[int]:
        model, special = self.model, self.model.tokenizer.special
        is_decoder = model.network.config.causal
        if self.suffix or not (is_decoder or model.pretraining.text_end is not None):
            return set()
        # XLNet's folders name an end token that it was never trained on.
        return {special.line_end, special.document_end, *(self.sampling.defaults.end_tokens if is_decoder else ())}

    def _allowed(self, ends: set[int]) -> tuple[Tensor, Tensor]:
        """[V] twice: the tokens that may be written once the text may end, and before that."""
        before_V = self.model.ordinary_tokens() | (not self.text_only)
        after_V = before_V.clone()
        after_V[list(ends)], before_V[list(ends)] = True, False
        for allowed_V in (after_V, before_V):
            allowed_V[list(self.sampling.defaults.suppress_tokens)] = False
        return after_V, before_V

    def _stretches(self) -> Iterator[_Stretch]:
        """Each fills at most half a window. They depend on no row, so neither does a row's text on its batch."""
        model, half, suffix = self.model, window_of(self.model) // 2, self._suffix_ids()
        always_after = [] if model.objective.autoregressive else closing(model)
        step, every = 0, self.reencode_every or MAX_TOKENS + 1
        while left := self.max_tokens - step:
            count = min(left, half, every - step % every)
            if suffix and left > half:  # the last stretch, which sees the suffix, is a whole one
                count = min(count, left - half)
            after = suffix if suffix and left <= half else always_after
            yield _Stretch(range(step, step + count), min(left, half) if after else count, after, step % every == 0)
            step += count

    def _suffix_ids(self) -> list[int]:
        if not self.suffix:
            return []
        ids = self.model.tokenizer.tokenize(self.ending, continues=True).ids
        if len(ids) > (room := window_of(self.model) // 4):
            say(f"The suffix is long for the model's window, so only its first {room} tokens guide the text")
        return ids[:room] + closing(self.model)

    def _state(self, row: _Row, stretch: _Stretch) -> DecodeState:
        steps, gap, after, reencode = stretch
        if reencode:
            row.ranks = [0] * len(row.tokens)
        self._move_window(row, room=window_of(self.model) - gap - len(after))
        length = len(row.tokens)
        positions = [*range(length), *range(length + gap, length + gap + len(after))]
        return DecodeState(
            row.tokens + after, positions, row.ranks + [0] * len(after), range(length, length + len(steps))
        )

    def _move_window(self, row: _Row, room: int) -> None:
        model, excess = self.model, len(row.tokens) - max(room, 1)
        if excess <= 0:
            return
        kept = int(model.framed)  # [CLS] stays
        if reads_through_memory(model):
            row.memory = empty_memory(model) if row.memory is None else row.memory
            for start in range(0, excess, window_of(model)):
                part = slice(start, min(excess, start + window_of(model)))
                ranks = row.ranks[part] if model.objective.sees_right else range(part.stop - part.start)
                batch = Batch(torch.tensor([row.tokens[part]]), torch.tensor([list(ranks)]))
                row.memory = model.network(model.send(batch), row.memory).memory
        elif not row.written:
            say(f"The prompt is longer than the model's window, so only its last {room} tokens guide the text")
        del row.tokens[kept : kept + excess], row.ranks[kept : kept + excess]

    def _memory(self, rows: list[_Row]) -> Memory | None:
        if all(row.memory is None for row in rows):
            return None
        return Memory.joined([empty_memory(self.model) if row.memory is None else row.memory for row in rows])
