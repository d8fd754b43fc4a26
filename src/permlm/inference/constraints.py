"""What a filling must be besides likely: a whole sentence, a fit to a damaged word, with or without given text."""

from collections.abc import Sequence
from itertools import product

import numpy as np
import regex

from permlm.errors import SettingsError
from permlm.inference.gaps import Gaps
from permlm.text.scripts import SENTENCE_END, is_unspaced, is_word_character

Slot = tuple[int, int]  # a gap, and a step in it
Placement = dict[Slot, int]  # where the tokens of the required texts stand

MAX_PLACEMENTS = 256
_LONGEST_COPY = 3  # tokens in a row that a sentence may share with the text around it; twice that in characters
_BREAKS_SENTENCE = r"[.!?。！？…\n\r\"“”()\[\]{}（）「」《》]"


class Constraints:
    def __init__(self, gaps: Gaps, require: Sequence[str], ban: Sequence[str]) -> None:
        self.gaps, self.tokenizer, self.require, self.ban = gaps, gaps.tokenizer, require, [x.lower() for x in ban]
        self._kinds = [gap.kind for gap in gaps.template.gaps]
        by_character = self.tokenizer.spaces == "tokens" or is_unspaced("".join(gaps.template.fragments).strip()[:1])
        self._copy_length = _LONGEST_COPY * (2 if by_character else 1)

    def lengths(self, gap: int, fills_gaps: bool) -> Sequence[int]:
        """The numbers of tokens to try."""
        own = self.gaps.template.gaps[gap]
        if own.kind == "sentence":
            usual = self.gaps.sentence_length()
            # A model that sees the gap's end needs a search for each length, and writes to fit it.
            shortest, longest = max(3, round(0.8 * usual)), round(1.25 * usual)
            return sorted({shortest, usual, longest}) if fills_gaps else range(shortest, longest + 3)
        if own.kind == "damaged":
            return self._damaged_lengths(gap)
        if own.kind == "unknown" and self.require:
            needed = sum(len(self._required_ids(text, gap, 1)) for text in self.require)
            return range(own.lengths[0], own.lengths[-1] + needed)
        return own.lengths

    def allowed(self, gap: int, written: Sequence[int], length: int) -> np.ndarray:
        """For each token, whether it may follow those `written` in a gap of this length."""
        where, step = self.tokenizer.where, len(written)
        allowed = self.gaps.allowed(gap, step, length)
        if self.ban:
            text = self.tokenizer.continuation(written).lower()
            begun = [term[cut:] for term in self.ban for cut in range(1, len(term)) if text.endswith(term[:cut])]
            allowed &= ~where(
                "(?i)" + "|".join([*map(regex.escape, self.ban), *(f"^{regex.escape(x)}" for x in begun)])
            )
        if self._kinds[gap] == "sentence":
            allowed &= where(SENTENCE_END) if step == length - 1 else ~where(_BREAKS_SENTENCE)
            if step < 2 and not self.tokenizer.continuation(written).strip():
                opens = where(r"^\s?[\p{Lu}\p{Lo}]" if where(r"^\s?\p{Lu}").any() else r"^\s?\p{L}")
                # A small vocabulary may spell the space and the capital apart.
                allowed &= opens if (allowed & opens).any() else where("^ $")
            if step < length - 1:
                allowed[self._copies(written)] = False
        if self._kinds[gap] == "damaged":
            allowed &= self._fitting(gap, len(self.gaps.spelled(gap, written)), step == length - 1)
        return allowed

    def accepts(self, fills: Sequence[str]) -> bool:
        """What token by token cannot be seen: the bytes of a broken character, or a ban that ends with a space."""
        return not any("\ufffd" in fill or any(term in f" {fill} ".lower() for term in self.ban) for fill in fills)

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

    def _copies(self, written: Sequence[int]) -> list[int]:
        """The tokens that would go on copying the text around the gap, or the sentence itself."""
        size = self._copy_length
        recent = list(written[-size:])
        sources = [*self.gaps.contexts, list(written)] if len(recent) == size else []
        return [ids[at + size] for ids in sources for at in range(len(ids) - size) if ids[at : at + size] == recent]

    def _fitting(self, gap: int, offset: int, is_last: bool) -> np.ndarray:
        """The tokens that spell a damaged word from `offset` on: to its end, or else a part that stops short of it."""
        rest = self.gaps.template.gaps[gap].characters[offset:]
        parts = [r"[^\ufffd\n]" if character is None else regex.escape(character) for character in rest]
        pattern = "".join(parts) if is_last else "|".join("".join(parts[:cut]) for cut in range(1, len(parts)))
        space = r"\s?+" if offset == 0 and self.gaps.starts[gap] != "any" else ""
        case = "(?i)" if self.tokenizer.encode("A") == self.tokenizer.encode("a") else ""
        return self.tokenizer.where(rf"{case}^{space}(?:{pattern})\Z" if pattern else "(?!)")

    def _damaged_lengths(self, gap: int) -> range:
        """The fewest tokens that can spell it, and a few more."""
        characters, fragments = self.gaps.template.gaps[gap].characters, self.gaps.template.fragments
        neighbours = fragments[gap][-1:] + fragments[gap + 1][:1]
        if self.tokenizer.spaces == "dropped" and any(map(is_unspaced, neighbours)) and not any(characters):
            return range(len(characters), len(characters) + 1)  # WordPiece has a token for each Chinese character
        widths, offsets, fewest = np.array([len(text) for text in self.tokenizer.surfaces]), {0}, 1
        while offsets and not any(self._fitting(gap, offset, True).any() for offset in offsets):
            spaced = self.tokenizer.spacing.spaced & (self.gaps.starts[gap] != "any")
            steps = {at: (widths - spaced * (at == 0))[self._fitting(gap, at, False)] for at in offsets}
            offsets, fewest = {at + width for at in offsets for width in set(steps[at].tolist())}, fewest + 1
        return range(fewest, min(len(characters), fewest + 1 + characters.count(None) // 3) + 1)
