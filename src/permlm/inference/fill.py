"""Filling gaps jointly: a beam search over the gaps' tokens from left to right, with later gaps hidden."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, pairwise, product
from typing import Literal

import numpy as np
import torch

from permlm.console import say
from permlm.errors import DataError, SettingsError
from permlm.inference.gaps import Gaps, Template
from permlm.inference.requests import ScoringRequest, require_scorable, score_requests
from permlm.model.decoding import DecodeState
from permlm.runtime.model import Model
from permlm.runtime.windows import closing, longest_pass, opening, window_of
from permlm.settings import check_choice, check_number

Ranking = Literal["total", "mean"]

MAX_COMBINATIONS = 1000
MAX_SEARCH = 200_000  # combinations of lengths × beam × gap tokens
_WIDEST_WINDOW = 1024  # to which a relative model's window stretches, to hold gaps that lie far apart


@dataclass(frozen=True)
class Filling:
    text: str
    fills: list[str]  # one for each gap
    log_prob: float  # of all the gaps' tokens together
    ids: list[int]  # `log_probs(ids, targets)` gives that log_prob
    targets: list[int]


@dataclass(frozen=True)
class Filler:
    model: Model
    top: int = 5
    beam: int | None = None
    rank: Ranking = "total"

    def __post_init__(self) -> None:
        check_number("top", self.top, 1, MAX_SEARCH)
        check_number("beam", self._beam, self.top)
        check_choice("rank", self.rank, Ranking)
        self.model.network.require_head()

    @property
    def _beam(self) -> int:
        return max(16, 2 * self.top) if self.beam is None else self.beam

    @property
    def _widest(self) -> int:
        return min(longest_pass(self.model), max(window_of(self.model), _WIDEST_WINDOW))

    def search(self, text: str) -> list[Filling]:
        template = Template.parse(text)
        n_combinations = math.prod(min(len(lengths), MAX_COMBINATIONS + 1) for lengths in template.lengths)
        SettingsError.require(
            n_combinations <= MAX_COMBINATIONS,
            f"these gaps have more than the limit of {MAX_COMBINATIONS:,} combinations of lengths; narrow their ranges",
        )
        size = n_combinations * self._beam * sum(lengths[-1] for lengths in template.lengths)
        SettingsError.require(
            size <= MAX_SEARCH,
            f"this search (combinations of lengths × beam × gap tokens = {size:,}) is past the limit of "
            f"{MAX_SEARCH:,}; use fewer or shorter gaps, or a smaller --beam or --top",
        )
        gaps = Gaps(template, self.model.tokenizer, self._widest)
        found = [Filling("", [], 0.0, [], [])]
        for group in self._groups(gaps, [lengths[-1] for lengths in template.lengths]):
            choices = product(*(template.lengths[gap] for gap in group.gaps))
            own = self._best([filling for lengths in choices for filling in self._beam_search(gaps, group, lengths)])
            found = self._best([_joined(first, second) for first in found for second in own[: 2 * self.top]])
        DataError.require(found, "no token of this model's vocabulary fits the gap and the spaces around it")
        return list(islice(_with_texts(found, template), self.top))

    def ranked(self, text: str, candidates: Sequence[Sequence[str]]) -> list[Filling]:
        """All of the candidates, best first. Each has its own length, whatever the gap says."""
        template = Template.parse(text)
        gaps, n_gaps = Gaps(template, self.model.tokenizer, self._widest), len(template.lengths)
        SettingsError.require(candidates, "the list of candidates is empty")
        for fills in candidates:
            DataError.require(
                len(fills) == n_gaps, f"the text has {n_gaps} gap(s), but the candidate {list(fills)} has {len(fills)}"
            )
        distinct = list(dict.fromkeys(tuple(map(gaps.trimmed, range(n_gaps), fills)) for fills in candidates))
        encoded = [[gaps.encoded(gap, fill) for gap, fill in enumerate(fills)] for fills in distinct]
        found = [Filling("", list(fills), 0.0, [], []) for fills in distinct]
        for group in self._groups(gaps, [max(map(len, options)) for options in zip(*encoded, strict=True)]):
            requests = [group.request([ids[gap] for gap in group.gaps]) for ids in encoded]
            totals = np.zeros(len(requests))
            for index, _, log_probs in score_requests(self.model, enumerate(requests)):
                totals[index] += log_probs.sum()
            parts = [
                Filling("", [], total, q.ids.tolist(), q.order.tolist())
                for q, total in zip(requests, totals.tolist(), strict=True)
            ]
            found = list(map(_joined, found, parts))
        return list(_with_texts(sorted(found, key=self._cost), template))

    def _cost(self, filling: Filling) -> float:
        return -filling.log_prob / (len(filling.targets) if self.rank == "mean" else 1)

    def _best(self, fillings: list[Filling]) -> list[Filling]:
        """Different tokens can spell the same text; the likeliest spelling stands for it."""
        distinct: dict[tuple[str, ...], Filling] = {}
        for filling in sorted(fillings, key=self._cost):
            distinct.setdefault(tuple(filling.fills), filling)
        return list(distinct.values())[: self._beam]

    def _groups(self, gaps: Gaps, longest: list[int]) -> Iterator["_Group"]:
        """All gaps in one window if they fit; else split where they lie furthest apart."""
        model, contexts = self.model, gaps.contexts
        before, after = opening(model), closing(model) if model.objective.sees_right else []
        frame = len(before) + len(after)
        widest = self._widest - frame
        pending, cut = [range(len(longest))], False
        while pending:
            group = pending.pop()
            inner = sum(longest[gap] for gap in group) + sum(len(contexts[gap]) for gap in group[1:])
            if inner > widest:
                DataError.require(
                    len(group) > 1, f"a gap of {inner} tokens does not fit this model's window of {widest}"
                )
                middle = max(group[1:], key=lambda gap: (len(contexts[gap]), -abs(2 * gap - group.start - group.stop)))
                pending += [range(middle, group.stop), range(group.start, middle)]
                cut = True
                continue
            left, right = contexts[group.start], contexts[group.stop]
            room = min(widest - inner, max(window_of(model) - frame - inner, window_of(model) // 2))
            n_left = min(len(left), max(room // 2, room - len(right)))
            n_right = min(len(right), room - n_left)
            cut = cut or n_left < len(left) or n_right < len(right)
            start = before if model.framed or (group.start == 0 and n_left == len(left)) else []
            between = [contexts[gap] for gap in group[1:]]
            yield _Group(group, [start + left[len(left) - n_left :], *between, right[:n_right] + after])
        if cut:
            say("The text is longer than the model's window, so each gap is filled from the text near it")

    def _beam_search(self, gaps: Gaps, group: "_Group", lengths: Sequence[int]) -> Iterator[Filling]:
        model = self.model
        request = group.request([[0] * length for length in lengths])
        require_scorable(model, request)
        known = np.setdiff1d(np.arange(len(request.ids)), request.order).tolist()
        state = DecodeState(request.ids[known].tolist(), known, [0] * len(known), request.order.tolist())
        slots = [(gap, step, n) for gap, n in zip(group.gaps, lengths, strict=True) for step in range(n)]
        ordinary_V = model.ordinary_tokens()
        with model.evaluating():
            decoder = model.decoder([state])
            scores_B, chosen_BP = (
                ordinary_V.new_zeros(1, dtype=torch.float32),
                ordinary_V.new_zeros(1, 0, dtype=torch.long),
            )
            for slot in slots:
                allowed_V = ordinary_V.clone()
                allowed_V[: model.tokenizer.vocab_size] &= torch.from_numpy(gaps.allowed(*slot)).to(allowed_V.device)
                totals_BV = scores_B[:, None] + model.log_probs(decoder.states_BD).masked_fill(~allowed_V, -math.inf)
                scores_B, best_B = totals_BV.flatten().topk(min(self._beam, len(scores_B) * int(allowed_V.sum())))
                if len(best_B) == 0:
                    return
                parents_B, tokens_B = best_B // len(allowed_V), best_B % len(allowed_V)
                chosen_BP = torch.cat([chosen_BP[parents_B], tokens_B[:, None]], 1)
                if slot is not slots[-1]:
                    decoder.select(parents_B)
                    decoder.advance(tokens_B)
        for score, chosen in zip(scores_B.tolist(), chosen_BP.tolist(), strict=True):
            parts = [chosen[start:stop] for start, stop in pairwise(np.cumsum([0, *lengths]))]
            fills = [gaps.spelled(gap, part) for gap, part in zip(group.gaps, parts, strict=True)]
            if not any("\ufffd" in fill for fill in fills):
                yield Filling("", fills, score, group.request(parts).ids.tolist(), request.order.tolist())


@dataclass(frozen=True)
class _Group:
    """Gaps that are filled together, with the context ids before, between and after them."""

    gaps: range
    contexts: list[list[int]]

    def request(self, fills: Sequence[Sequence[int]]) -> ScoringRequest:
        ids: list[int] = []
        order: list[int] = []
        for context, fill in zip(self.contexts, [*fills, []], strict=True):
            ids += context
            order += range(len(ids), len(ids) + len(fill))
            ids += fill
        return ScoringRequest(np.array(ids), np.array(order))


def _joined(first: Filling, second: Filling) -> Filling:
    targets = first.targets + [len(first.ids) + target for target in second.targets]
    return Filling("", first.fills + second.fills, first.log_prob + second.log_prob, first.ids + second.ids, targets)


def _with_texts(fillings: list[Filling], template: Template) -> Iterator[Filling]:
    seen: set[str] = set()
    for filling in fillings:
        if (text := template.text(filling.fills)) not in seen:
            seen.add(text)
            yield replace(filling, text=text)
