"""Writing on from prompts, token by token, with an exact cache."""

import math
import typing
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from permlm.engine.batching import in_blocks
from permlm.engine.engine import Engine
from permlm.engine.requests import Choice, DecodeRequest, DecodeState, StatesRequest, Stream
from permlm.errors import SettingsError, UnsupportedError
from permlm.formats.generation_config import GenerationConfig
from permlm.inference.chat import Chat
from permlm.inference.sampling import Sampling
from permlm.messages import arg, excerpt, note, report
from permlm.settings import check_number
from permlm.text.checks import check_text
from permlm.text.scripts import is_word_character
from permlm.text.typed import TypedForms
from permlm.text.unknown import report_unknown

MAX_TOKENS = 1_000_000
_PROMPTS_AT_ONCE = 256
_LONGEST_LOOP, _LOOP_TOKENS = 12, 6  # a loop is at least three rounds, and this many tokens
_DECODED_AGAIN = 8  # tokens, which are all that the spelling of the next one depends on
_BROKEN = "\ufffd"  # what the bytes of an unfinished character decode to
_STYLE_CHARS = 1000  # at the end of the prompt, which show its style of quotation marks
_MOST_BYTES = 4  # of a character


@dataclass(frozen=True)
class Generation:
    prompt: str
    continuation: str
    text: str  # the prompt, the continuation and the suffix, joined; in a chat, the answer alone
    n_tokens: int  # that were written. Fewer than were allowed means that the model ended the text


@dataclass
class _Row:
    """One prompt's state. `tokens` holds what is still in the window; what has left it is in `stream`, or gone."""

    rng: np.random.Generator
    tokens: list[int]
    ranks: list[int]
    stream: Stream = field(default_factory=Stream)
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
    engine: Engine
    sampling: Sampling
    max_tokens: int = 32
    min_tokens: int = 1
    suffix: str | None = None
    reencode_every: int | None = None
    chat: bool = False
    system: str | None = None
    text_only: bool = True  # of the tokens that stand for no text, only an end token is written

    def __post_init__(self) -> None:
        own = GenerationConfig.of(self.engine.model.generation_config, self.engine.abilities.vocab_size)
        object.__setattr__(self, "sampling", replace(self.sampling, defaults=own))
        check_number("max_tokens", self.max_tokens, 0, MAX_TOKENS)
        check_number("min_tokens", self.min_tokens, 0, MAX_TOKENS)
        if self.reencode_every is not None:
            check_number("reencode_every", self.reencode_every, 1)
        SettingsError.require(self.chat or self.system is None, f"{arg('system')} needs {arg('chat')}")
        SettingsError.require(not (self.chat and self.suffix), f"{arg('chat')} does not go with {arg('suffix')}")
        self.engine.require_head()
        UnsupportedError.require(
            self.engine.abilities.fills_gaps or not (self.suffix or self.reencode_every),
            f"a {self.engine.abilities.objective} model reads left to right only: "
            f"no {arg('suffix')} or {arg('reencode_every')}",
        )

    def __call__(self, prompts: Sequence[str]) -> list[Generation]:
        texts, loops = [], list[str]()
        for block in in_blocks(prompts, _PROMPTS_AT_ONCE):
            rows = [self._row(prompt) for prompt in block]
            for _ in self._write(rows):
                pass
            loops += filter(None, map(self._loop, rows))
            for prompt, row in zip(block, rows, strict=True):
                written = self._spelled(prompt, row.written)
                texts.append(
                    Generation(prompt, written, self.opening(prompt) + written + self.ending, len(row.written))
                )
        report_unknown(self.engine.tokenizer, [*prompts, self.ending])
        self._report_markers(prompts)
        _report_loops(loops)
        return texts

    def stream(self, prompt: str) -> typing.Generator[str, None, int]:
        """The same text as a call gives, in pieces as it is written. It returns the number of tokens."""
        row, first, shown = self._row(prompt), 0, ""  # `shown` is the text of the tokens from `first` on
        report_unknown(self.engine.tokenizer, [prompt, self.ending])
        self._report_markers([prompt])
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
        _report_loops([loop] if (loop := self._loop(row)) else [])
        return len(row.written)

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

    def _report_markers(self, prompts: Sequence[str]) -> None:
        if not self.chat and Chat.template(self.engine):
            marked = [excerpt(prompt) for prompt in filter(self.engine.kept(Chat).has_markers, prompts)]
            report(f"Chat markers are read as text ({arg('chat')} applies the model's template) in", "prompt", marked)

    def _loop(self, row: _Row) -> str | None:
        """What a greedy text ends by repeating, if anything."""
        for period in range(1, _LONGEST_LOOP + 1) if self.sampling.is_greedy else ():
            unit, count = row.written[-period:], max(3, math.ceil(_LOOP_TOKENS / period))
            if len(unit) == period and row.written[-period * count :] == unit * count:
                return excerpt(self.engine.tokenizer.continuation(unit * 2).strip() + "…")
        return None

    def opening(self, prompt: str) -> str:
        """The text that the written one goes on from."""
        return "" if self.chat else prompt

    @property
    def ending(self) -> str:
        """The suffix as it follows the written text: one that starts with a word starts a new word."""
        suffix = check_text(self.suffix or "", "the suffix")
        return " " * (self.engine.tokenizer.spaces != "tokens" and is_word_character(suffix[:1])) + suffix

    def _spelled(self, prompt: str, ids: list[int]) -> str:
        """The text of the tokens, up to its last whole character."""
        text = self.engine.tokenizer.continuation(ids)
        if text.endswith(_BROKEN):
            # Some tokenizers also break the whole characters that share a run of bytes with an unfinished one.
            shorter = (self.engine.tokenizer.continuation(ids[:-n]) for n in range(1, _MOST_BYTES))
            text = max((spelling.rstrip(_BROKEN) for spelling in (text, *shorter)), key=len)
        text = text.translate(TypedForms(self.engine.tokenizer, prompt[-_STYLE_CHARS:]).marks)
        has_space = not self.opening(prompt) or prompt[-1].isspace()
        return text.lstrip(" ") if has_space and self.engine.tokenizer.spaces != "tokens" else text

    def _row(self, prompt: str) -> _Row:
        tokenizer = self.engine.tokenizer
        check_text(prompt, "a prompt")
        if self.chat:
            ids = self.engine.kept(Chat).encode(prompt, self.system and check_text(self.system, arg("system")))
        else:
            typed = prompt if tokenizer.spaces == "tokens" else prompt.rstrip(" ")
            ids = self.engine.abilities.opening + tokenizer.encode(typed)
        return _Row(self.sampling.generator(prompt), ids, [0] * len(ids))

    def _write(self, rows: list[_Row]) -> Iterator[None]:
        """Yields after each step."""
        for stretch in self._stretches():
            if not (live := [row for row in rows if not row.done]):
                return
            yield from self.engine.decode_in_steps([self._request(row, stretch) for row in live])

    def _choose(self, row: _Row, steps: range, step: int, logits_11V: Tensor) -> Choice:
        may_end = steps[step] >= max(self.min_tokens, self.sampling.defaults.min_new_tokens)
        banned_V = self._banned[may_end].to(logits_11V.device)
        log_probs_V = self.sampling.log_probs(logits_11V[0, 0], row.tokens).masked_fill(banned_V, -math.inf)
        row.take(self.sampling.choose(log_probs_V, row.tokens, row.rng), self._ends, self.engine.tokenizer.special.all)
        return Choice() if row.done else Choice([0], row.tokens[-1:])

    @cached_property
    def _ends(self) -> set[int]:
        special, is_decoder = self.engine.tokenizer.special, self.engine.abilities.is_causal
        if self.suffix or not (is_decoder or self.engine.abilities.text_end is not None):
            return set()
        # XLNet's folders name an end token that it was never trained on.
        return {special.line_end, special.document_end, *(self.sampling.defaults.end_tokens if is_decoder else ())}

    @cached_property
    def _banned(self) -> tuple[Tensor, Tensor]:
        """[V] twice: the tokens that are not written before the text may end, and after that."""
        before_V = torch.from_numpy(~self.engine.ordinary_V & self.text_only)
        after_V = before_V.clone()
        before_V[list(self._ends)], after_V[list(self._ends)] = True, False
        for banned_V in (before_V, after_V):
            banned_V[list(self.sampling.defaults.suppress_tokens)] = True
        return before_V, after_V

    def _stretches(self) -> Iterator[_Stretch]:
        """Each fills at most half a window. They depend on no row, so neither does a row's text on its batch."""
        half, suffix = self.engine.abilities.window // 2, self._suffix_ids()
        step, every = 0, self.reencode_every or MAX_TOKENS + 1
        while left := self.max_tokens - step:
            count = min(left, half, every - step % every)
            if suffix and left > half:  # the last stretch, which sees the suffix, is a whole one
                count = min(count, left - half)
            after = suffix if suffix and left <= half else self.engine.abilities.open_closing
            yield _Stretch(range(step, step + count), min(left, half) if after else count, after, step % every == 0)
            step += count

    def _suffix_ids(self) -> list[int]:
        if not self.suffix:
            return []
        ids = self.engine.tokenizer.tokenize(self.ending, continues=True).ids
        if len(ids) > (room := self.engine.abilities.window // 4):
            note(f"The suffix is long for the model's window, so only its first {room} tokens guide the text")
        return ids[:room] + self.engine.abilities.closing

    def _request(self, row: _Row, stretch: _Stretch) -> DecodeRequest:
        steps, gap, after, reencode = stretch
        if reencode:
            row.ranks = [0] * len(row.tokens)
        self._move_window(row, room=self.engine.abilities.window - gap - len(after))
        length = len(row.tokens)
        positions = [*range(length), *range(length + gap, length + gap + len(after))]
        targets = range(length, length + len(steps))
        start = DecodeState(row.tokens + after, positions, row.ranks + [0] * len(after), targets)
        return DecodeRequest(start, partial(self._choose, row, steps), stream=row.stream)

    def _move_window(self, row: _Row, room: int) -> None:
        abilities, excess = self.engine.abilities, len(row.tokens) - max(room, 1)
        if excess <= 0:
            return
        kept = len(abilities.window_opening)
        if abilities.predicts_with_memory:
            size, ranks = abilities.window, row.ranks if abilities.fills_gaps else range(excess)
            parts = [slice(start, min(excess, start + size)) for start in range(0, excess, size)]
            requests = [StatesRequest(row.tokens[part], ranks=ranks[part], stream=row.stream) for part in parts]
            deque(self.engine.states(requests), 0)
        elif not row.written:
            note(f"The prompt is longer than the model's window, so only its last {room} tokens guide the text")
        del row.tokens[kept : kept + excess], row.ranks[kept : kept + excess]


def _report_loops(loops: list[str]) -> None:
    hint = f"{arg('temperature', 0.8)} or {arg('repetition_penalty', 1.5)} helps"
    report(f"Greedy generation fell into a loop ({hint}) in", "text", loops)
