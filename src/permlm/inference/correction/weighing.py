"""The second look: how much likelier does each of the screened proposals make its passage?"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest, whole_distribution
from permlm.inference.correction.language import Proposal
from permlm.inference.correction.passages import Passage

_AROUND, _AFTER = 2, 10  # tokens that are scored with an edit: on each side, or for a decoder, after it


class Weighed(NamedTuple):
    proposal: Proposal
    gain: float
    surprise: float  # of the new tokens, in nats. In a name or a rare term, nothing is likely


class _Question(NamedTuple):
    """A request, in a form that tells when two are the same."""

    ids: tuple[int, ...]
    targets: range


def weigh(engine: Engine, proposals: Sequence[tuple[Passage, Proposal]]) -> list[Weighed]:
    pairs = [_questions(passage, proposal) for passage, proposal in proposals]
    answers = _answers(engine, list(dict.fromkeys(x for old, new, _ in pairs for x in (old, new))))
    found = []
    for (_, proposal), (old, new, changed) in zip(proposals, pairs, strict=True):
        surprise = -answers[new][changed.start - new.targets.start :][: max(1, len(changed))].sum()
        found.append(Weighed(proposal, float(answers[new].sum() - answers[old].sum()), float(surprise)))
    return found


def _questions(passage: Passage, proposal: Proposal) -> tuple[_Question, _Question, range]:
    """For the text as typed and as proposed; and the tokens of the second that differ.

    Two texts of one length have the same context, so the ratio of the differing tokens' probabilities is the texts'
    own. Other texts are compared by those tokens together with their neighbours.
    """
    text, abilities = passage.text, passage.engine.abilities
    old, new = passage.ids, passage.encode(text[: proposal.start] + proposal.new + text[proposal.end :])
    n_before = _n_alike(old, new)
    n_after = _n_alike(old[n_before:][::-1], new[n_before:][::-1])

    def question(ids: list[int]) -> _Question:
        stop, last = len(ids) - n_after, len(ids) - len(abilities.closing)
        if not abilities.fills_gaps:
            return _Question(tuple(ids[: min(last, stop + _AFTER)]), range(n_before, min(last, stop + _AFTER)))
        around = _AROUND * (len(old) != len(new))
        return _Question(tuple(ids), range(max(len(abilities.opening), n_before - around), min(last, stop + around)))

    return question(old), question(new), range(n_before, len(new) - n_after)


def _n_alike(first: Sequence[int], second: Sequence[int]) -> int:
    differing = (n for n, pair in enumerate(zip(first, second, strict=False)) if pair[0] != pair[1])
    return next(differing, min(len(first), len(second)))


def _answers(engine: Engine, questions: list[_Question]) -> dict[_Question, np.ndarray]:
    """The log-probability of each target. One pass answers all the questions that differ only in their one target."""
    answers, by_place = {x: np.zeros(len(x.targets)) for x in questions}, dict[object, list[_Question]]()
    for ids, targets in (x for x in questions if len(x.targets) == 1):
        by_place.setdefault((ids[: targets.start], ids[targets.stop :]), []).append(_Question(ids, targets))
    shared = [(alike, _request(alike[0])) for alike in by_place.values()]
    for alike, _, log_probs_1V in engine.score(shared, whole_distribution):
        for question in alike:
            answers[question][0] = log_probs_1V[0, question.ids[question.targets.start]]
    for question, places, log_probs in engine.score((x, _request(x)) for x in questions if len(x.targets) > 1):
        answers[question][places - question.targets.start] = log_probs
    return answers


def _request(question: _Question) -> ScoringRequest:
    return ScoringRequest(np.array(question.ids), np.array(question.targets), n_shared=question.targets.start)
