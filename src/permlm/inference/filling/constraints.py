"""What a filling must be besides likely: a whole sentence, a fit to a word's letters, with or without given text."""

from collections.abc import Sequence
from functools import cached_property
from itertools import groupby, product, takewhile

import numpy as np
import regex

from permlm.engine.engine import Engine
from permlm.errors import DataError, SettingsError
from permlm.inference.filling.gaps import OPEN, Gaps
from permlm.inference.filling.spelling import Spelling
from permlm.inference.filling.template import MAX_GAP, Blank
from permlm.messages import excerpt
from permlm.text.scripts import SENTENCE_END, is_unspaced, is_word_character

Slot = tuple[int, int]  # a gap, and a step in it
Placement = dict[Slot, int]  # where given tokens stand

MAX_PLACEMENTS = 256
_LONGEST_COPY = 3  # tokens in a row that a sentence may share with the text around it; twice that in characters
_RUNS_ON = 3.0  # nats, for filling more than the word
_BREAKS_SENTENCE = r"[.!?。！？…\n\r\"“”()\[\]{}（）「」《》]"


class Constraints:
    def __init__(self, engine: Engine, gaps: Gaps, require: Sequence[str], ban: Sequence[str]) -> None:
        self.gaps, self.tokenizer, self.require, self.ban = gaps, gaps.tokenizer, require, [x.lower() for x in ban]
        self._engine, self._ordinary_V = engine, engine.ordinary_V[: self.tokenizer.vocab_size]
        by_character = self.tokenizer.spaces == "tokens" or is_unspaced("".join(gaps.template.fragments).strip()[:1])
        self._copy_length = _LONGEST_COPY * (2 if by_character else 1)

    @cached_property
    def _spellings(self) -> dict[int, Spelling]:
        return {n: Spelling(self._engine, self.gaps, n) for n, gap in enumerate(self.gaps.template.gaps) if gap.is_word}

    @cached_property
    def lengths(self) -> list[Sequence[int]]:
        """For each gap, the numbers of tokens to try, rising."""
        return [
            self._word_lengths(number) if gap.is_word else self._blank_lengths(number, gap.blanks[0])
            for number, gap in enumerate(self.gaps.template.gaps)
        ]

    def _blank_lengths(self, gap: int, blank: Blank) -> Sequence[int]:
        if blank.kind == "sentence":
            usual = self.gaps.sentence_length()
            # A model that sees the gap's end needs a search for each length, and writes to fit it.
            shortest, longest = max(3, round(0.8 * usual)), round(1.25 * usual)
            sees_end = self._engine.abilities.fills_gaps
            return sorted({shortest, usual, longest}) if sees_end else range(shortest, longest + 3)
        if blank.kind == "unknown":
            return range(blank.lengths.start, blank.lengths.stop + self.n_required(gap))
        return blank.lengths

    def _word_lengths(self, gap: int) -> Sequence[int]:
        """From the fewest tokens that can spell it, to those of its blanks and its letters together."""
        own, fragments = self.gaps.template.gaps[gap], self.gaps.template.fragments
        neighbours = fragments[gap][-1:] + fragments[gap + 1][:1]
        if self.tokenizer.spaces == "dropped" and any(map(is_unspaced, neighbours)) and not any(own.parts):
            return [len(own.parts)]  # WordPiece has a token for each Chinese character
        possible = self._spellings[gap].lengths(2 * MAX_GAP)
        shown = excerpt("".join(part if isinstance(part, str) else "…" for part in own.parts))
        DataError.require(possible, f"the model's vocabulary cannot spell the word {shown}")
        if "sentence" in own.kinds:
            return sorted({max(possible[0], n) for n in self._blank_lengths(gap, Blank("sentence", range(0)))})
        runs = ["".join(map(str, run)) for kind, run in groupby(own.parts, type) if kind is str]
        most = sum(blank.lengths[-1] for blank in own.blanks) + sum(len(self.tokenizer.encode(x)) for x in runs)
        most = max(most * bool(own.blanks), possible[0] + (None in own.parts)) + own.parts.count(None) // 3
        return [length for length in possible if length <= most]

    def allowed(self, gap: int, tokens: Sequence[int], step: int) -> np.ndarray:
        """For each token, whether it may stand at this step of a gap, given its other tokens, which may be `OPEN`."""
        allowed = self.gaps.allowed(gap, step, len(tokens)) & self._ordinary_V
        if self.ban:
            allowed &= ~self._banned(tokens, step)
        if "sentence" in self.gaps.template.gaps[gap].kinds:
            allowed &= self._in_sentence(gap, tokens, step)
        if gap in self._spellings:
            allowed &= self._spellings[gap].allowed(tokens, step)
        return allowed

    def spelled(self, gaps: Sequence[int], parts: Sequence[Sequence[int]]) -> list[str]:
        """The text of each gap; or nothing, for a fault that shows only in the whole, such as a broken character."""
        texts = list(map(self.gaps.spelled, gaps, parts))
        is_faulty = any("\ufffd" in text or any(term in f" {text} ".lower() for term in self.ban) for text in texts)
        return [] if is_faulty else texts

    def log_prior(self, gaps: Sequence[int], texts: Sequence[str]) -> float:
        """Whoever can read a part of a word most often lacks only its rest, although <mask:?> may be several words."""
        own = (self.gaps.template.gaps[gap].kinds for gap in gaps)
        words = (text for kinds, text in zip(own, texts, strict=True) if kinds == {"word", "unknown"})
        return -_RUNS_ON * sum(bool(regex.search(r"[\s,.;:!?]", text.strip())) for text in words)

    def _banned(self, tokens: Sequence[int], step: int) -> np.ndarray:
        """The tokens that hold a banned text, or complete one with the tokens on either side."""
        left = list(takewhile(lambda token: token != OPEN, reversed(tokens[:step])))[::-1]
        right = list(takewhile(lambda token: token != OPEN, tokens[step + 1 :]))
        before, after = (self.tokenizer.continuation(ids).lower() for ids in (left, right))
        halves = [(term[:cut], term[cut:]) for term in self.ban for cut in range(1, len(term))]
        patterns = [f"^{regex.escape(end)}" for start, end in halves if before.endswith(start)]
        patterns += [f"{regex.escape(start)}$" for start, end in halves if after.startswith(end)]
        return self.tokenizer.where("(?i)" + "|".join([*map(regex.escape, self.ban), *patterns]))

    def _in_sentence(self, gap: int, tokens: Sequence[int], step: int) -> np.ndarray:
        where, parts = self.tokenizer.where, self.gaps.template.gaps[gap].parts
        if step == len(tokens) - 1 and isinstance(parts[-1], Blank):
            return where(SENTENCE_END)
        allowed = ~where(_BREAKS_SENTENCE)
        is_first = step == 0 or (step == 1 and tokens[0] != OPEN and self.tokenizer.spacing.blank[tokens[0]])
        if is_first and isinstance(parts[0], Blank):
            opens = where(r"^\s?[\p{Lu}\p{Lo}]" if where(r"^\s?\p{Lu}").any() else r"^\s?\p{L}")
            # A small vocabulary may spell the space and the capital apart.
            allowed &= opens if (self.gaps.allowed(gap, step, len(tokens)) & opens).any() else where("^ $")
        allowed[self._copies(list(tokens), step)] = False
        return allowed

    def _copies(self, tokens: list[int], step: int) -> list[int]:
        """The tokens that would complete a copy of the text around the gap, or of the sentence itself."""
        size, found = self._copy_length + 1, []
        for start in range(max(0, step - size + 1), min(step, len(tokens) - size - 1) + 1):
            before, after = tokens[start:step], tokens[step + 1 : start + size]
            for ids in [*self.gaps.contexts, tokens] if OPEN not in before + after else []:
                places = range(len(before), len(ids) - len(after))
                places_after = (n for n in places if ids[n - len(before) : n] == before)
                found += [ids[n] for n in places_after if ids[n + 1 : n + 1 + len(after)] == after]
        return [token for token in found if token != OPEN]

    def n_required(self, gap: int) -> int:
        """The tokens that the required texts take."""
        return sum(len(self._required_ids(text, gap, 1)) for text in self.require)

    def placements(self, gaps: Sequence[int], lengths: Sequence[int]) -> list[Placement]:
        """Every way to place all the required texts."""
        places = [
            [
                {(gap, start + step): token for step, token in enumerate(ids)}
                for gap, length in zip(gaps, lengths, strict=True)
                for start in range(length)
                if start + len(ids := self._required_ids(text, gap, start)) <= length
            ]
            for text in self.require
        ]
        placements: list[Placement] = []
        for parts in product(*places):
            placement = {slot: token for part in parts for slot, token in part.items()}
            if len(placement) == sum(map(len, parts)):
                placements.append(placement)
                SettingsError.require(
                    len(placements) <= MAX_PLACEMENTS,
                    f"the required texts fit in over the limit of {MAX_PLACEMENTS} ways; "
                    "require fewer, or shorten the gaps",
                )
        return placements

    def _required_ids(self, text: str, gap: int, start: int) -> list[int]:
        if start == 0:
            return self.gaps.encoded(gap, text.strip(" "))
        starts_word = self.tokenizer.spaces != "tokens" and is_word_character(text[0])
        return self.tokenizer.tokenize(" " * starts_word + text, continues=True).ids


class NoConstraints(Constraints):
    """For the user's own candidates, which are ranked as they are."""

    def allowed(self, gap: int, tokens: Sequence[int], step: int) -> np.ndarray:
        return np.ones_like(self._ordinary_V)

    def spelled(self, gaps: Sequence[int], parts: Sequence[Sequence[int]]) -> list[str]:
        return list(map(self.gaps.spelled, gaps, parts))
