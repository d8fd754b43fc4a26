"""Gaps that are filled together, in one window of the text around them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from permlm.engine.abilities import Abilities
from permlm.engine.requests import ScoringRequest
from permlm.errors import DataError
from permlm.inference.filling.gaps import OPEN, Gaps
from permlm.messages import note

_WIDEST_WINDOW = 1024  # to which a relative model's window stretches, to hold gaps that lie far apart


@dataclass(frozen=True)
class GapGroup:
    gaps: range
    contexts: list[list[int]]  # the ids before, between and after the gaps
    opening: list[int]  # what the model expects before those
    ending: list[int]  # the end of the text, where the model has learned to predict it and the window reaches it
    abilities: Abilities
    spare_spaces: list[bool]  # for each gap: if it is empty, the token before it goes

    def request(self, fills: Sequence[Sequence[int]]) -> ScoringRequest:
        """For the fills from left to right, given all other tokens."""
        ids, order = self.opening + self.contexts[0], list[int]()
        for fill, context, is_spare in zip(fills, self.contexts[1:], self.spare_spaces, strict=True):
            del ids[len(ids) - (is_spare and not fill) :]
            order += range(len(ids), len(ids) + len(fill))
            ids += [*fill, *context]
        return ScoringRequest(np.array(ids + self.abilities.gap_closing, dtype=int), np.array(order, dtype=int))

    def text_request(self, fills: Sequence[Sequence[int]], reach: int | None = None) -> ScoringRequest:
        """For the whole text from left to right; or only up to `reach` tokens after the last gap, or a hidden one."""
        whole, later = self.request(fills).ids.tolist(), self.contexts[-1] + self.ending
        n_before = len(self.opening) + len(self.contexts[0]) - self.spare_spaces[0]
        n_read = min([*later, OPEN].index(OPEN), len(later) if reach is None else reach)
        ids = whole[: len(whole) - len(self.abilities.gap_closing) - len(self.contexts[-1])] + later[:n_read]
        order = np.arange(len(self.opening) if reach is None else n_before, len(ids))
        closing = [] if self.ending else self.abilities.open_closing
        return ScoringRequest(np.array(ids + closing, dtype=int), order, n_before)

    def alone(self, index: int, fills: Sequence[Sequence[int]], reach: int) -> "GapGroup":
        """One of its gaps, with `reach` tokens on each side. The others have these fills, which may be `OPEN`."""
        earlier = replace(self, contexts=self.contexts[: index + 1], spare_spaces=self.spare_spaces[:index])
        left = earlier.request(fills[:index]).ids.tolist()
        left = left[len(self.opening) : len(left) - len(self.abilities.gap_closing)]
        parts = zip(self.contexts[index + 1 :], [*fills[index + 1 :], []], strict=True)
        right = [token for context, fill in parts for token in (*context, *fill)]
        return GapGroup(
            self.gaps[index : index + 1],
            [left[-reach:], right[:reach]],
            self.opening if len(left) <= reach else self.abilities.window_opening,
            self.ending if len(right) <= reach else [],
            self.abilities,
            [self.spare_spaces[index]],
        )


def widest_window(abilities: Abilities) -> int:
    return min(abilities.longest_pass, max(abilities.window, _WIDEST_WINDOW))


def gap_groups(abilities: Abilities, gaps: Gaps, longest: Sequence[int]) -> Iterator[GapGroup]:
    """All gaps in one window if they fit; else split where they lie furthest apart."""
    contexts, frame = gaps.contexts, len(abilities.opening + abilities.gap_closing)
    widest = widest_window(abilities) - frame
    pending, cut = [range(len(longest))], False
    while pending:
        group = pending.pop()
        inner = sum(longest[gap] for gap in group) + sum(len(contexts[gap]) for gap in group[1:])
        if inner > widest:
            DataError.require(len(group) > 1, f"a gap of {inner} tokens does not fit this model's window of {widest}")
            middle = max(group[1:], key=lambda gap: (len(contexts[gap]), -abs(2 * gap - group.start - group.stop)))
            pending += [range(middle, group.stop), range(group.start, middle)]
            cut = True
            continue
        left, right = contexts[group.start], contexts[group.stop]
        room = min(widest - inner, max(abilities.window - frame - inner, abilities.window // 2))
        n_left = min(len(left), max(room // 2, room - len(right)))
        n_right = min(len(right), room - n_left)
        cut = cut or n_left < len(left) or n_right < len(right)
        start = abilities.opening if group.start == 0 and n_left == len(left) else abilities.window_opening
        has_room = bool(abilities.gap_closing) or inner + n_left + n_right < widest
        reaches_end = group.stop == len(longest) and n_right == len(right) and has_room
        ending = [end] if reaches_end and (end := abilities.text_end) is not None else []
        between = [contexts[gap] for gap in group[1:]]
        own = [left[len(left) - n_left :], *between, right[:n_right]]
        spare = [bool(context) and gaps.spare_space(gap) for gap, context in zip(group, own, strict=False)]
        yield GapGroup(group, own, start, ending, abilities, spare)
    if cut:
        note("The text is longer than the model's window, so each gap is filled from the text near it")
