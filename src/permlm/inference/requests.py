"""The one question that a model answers: how likely are these tokens, in this order, given the others?"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from permlm.engine.batching import BATCH_TOKENS, by_length, in_blocks
from permlm.engine.model import Model
from permlm.errors import UnsupportedError
from permlm.inference.prefix import Prefix
from permlm.model.batch import Batch, pad, pad_targets, padding_mask

T = TypeVar("T")
Measure = Callable[[Tensor, Tensor], Tensor]  # from [P, V] log-probabilities and [P, 1] true tokens, to [P] or [P, K]

_SORTED_TOGETHER = 1024
_CHUNK_LOGITS = 2**21
_LEAST_SHARED = 32  # tokens saved; for fewer, one more pass through the weights costs more


@dataclass(frozen=True)
class ScoringRequest:
    ids: np.ndarray
    order: np.ndarray  # indices of the targets, in the order of prediction; all other tokens are context
    n_shared: int = 0  # leading tokens that other requests may start with too, and that see none of the rest


def require_scorable(model: Model, request: ScoringRequest) -> None:
    model.network.require_head()
    UnsupportedError.require(
        model.objective.can_score(len(request.ids), request.order),
        f"a {model.objective.name} model reads left to right only: "
        "it can predict just a run of tokens that goes to the end of the text",
    )


def passes(model: Model, request: ScoringRequest) -> Iterator[tuple[ScoringRequest, np.ndarray]]:
    """The passes through the network that a request takes, each with the true tokens of its targets."""
    require_scorable(model, request)
    for ids, order in model.objective.passes(request.ids, request.order, model.tokenizer.special.mask):
        yield replace(request, ids=ids, order=order), request.ids[order]


def batch_of(model: Model, requests: Sequence[ScoringRequest]) -> Batch:
    ids, orders = [request.ids for request in requests], [request.order for request in requests]
    ranks = [model.objective.ranks(len(row), order) for row, order in zip(ids, orders, strict=True)]
    return Batch(pad(ids), pad(ranks), pad_targets(orders), real=padding_mask(ids))


def log_prob_of_label(log_probs_PV: Tensor, labels_P1: Tensor) -> Tensor:
    return log_probs_PV.gather(1, labels_P1)[:, 0]


def label_log_probs(
    model: Model, states_PD: Tensor, labels_P: np.ndarray, measure: Measure = log_prob_of_label
) -> np.ndarray:
    labels_P1 = torch.from_numpy(labels_P).to(states_PD.device)[:, None]
    size = max(256, _CHUNK_LOGITS // model.network.config.vocab_size)
    chunks = zip(states_PD.split(size), labels_P1.split(size), strict=True)
    return torch.cat([measure(model.log_probs(states), labels) for states, labels in chunks]).cpu().numpy()


def score_requests(
    model: Model, requests: Iterable[tuple[T, ScoringRequest]], measure: Measure = log_prob_of_label
) -> Iterator[tuple[T, np.ndarray, np.ndarray]]:
    """Each request's tag, with some of its targets and their log-probabilities, in no fixed order."""
    tagged = ((tag, *step) for tag, request in requests for step in passes(model, request))
    for block in in_blocks(tagged, _SORTED_TOGETHER):
        groups: dict[object, list[tuple[T, ScoringRequest, np.ndarray]]] = {}
        for entry in block:
            groups.setdefault(_shared_start(model, entry[1]), []).append(entry)
        alone = groups.pop(None, [])
        for group in groups.values():
            if (len(group) - 1) * group[0][1].n_shared < _LEAST_SHARED:
                alone += group
            else:
                yield from _score_after_prefix(model, group, measure)
        yield from _score_batches(model, alone, lambda batch: model.target_states(batch)[0], measure)


def total_log_probs(model: Model, requests: Sequence[ScoringRequest]) -> np.ndarray:
    totals = np.zeros(len(requests))
    for index, _, log_probs in score_requests(model, enumerate(requests)):
        totals[index] += log_probs.sum(dtype=np.float64)
    return totals


def _score_batches(
    model: Model,
    entries: Sequence[tuple[T, ScoringRequest, np.ndarray]],
    states_of: Callable[[Batch], Tensor],
    measure: Measure,
    n_cached: int = 0,
) -> Iterator[tuple[T, np.ndarray, np.ndarray]]:
    # Each row gets a copy of a layer's cached keys, which takes far less memory than running as many tokens.
    for chosen in by_length([len(request.ids) - n_cached + n_cached // 16 for _, request, _ in entries]):
        tags, asked, labels = zip(*(entries[index] for index in chosen), strict=True)
        with model.evaluating():
            states_PD = states_of(batch_of(model, asked))[padding_mask(labels)]
            found = label_log_probs(model, states_PD, np.concatenate(labels), measure)
        parts = np.split(found, np.cumsum([len(row) for row in labels])[:-1])
        yield from zip(tags, (request.order for request in asked), parts, strict=True)


def _shared_start(model: Model, request: ScoringRequest) -> object:
    """What requests must have in common for one pass over their first tokens to serve them all."""
    n_shared, order = request.n_shared, request.order
    if n_shared < 2 or not model.objective.autoregressive:
        return None
    n_early = int((order < n_shared).sum())
    is_prefix = len(order) - n_early == len(request.ids) - n_shared > 0 and (order[:n_early] < n_shared).all()
    return (request.ids[:n_shared].tobytes(), order[:n_early].tobytes()) if is_prefix else None


def _score_after_prefix(
    model: Model, group: list[tuple[T, ScoringRequest, np.ndarray]], measure: Measure
) -> Iterator[tuple[T, np.ndarray, np.ndarray]]:
    first = group[0][1]
    n_early = int((first.order < first.n_shared).sum())
    start = ScoringRequest(first.ids[: first.n_shared], first.order[:n_early])
    if n_early:
        [(_, order, found)] = score_requests(model, [(None, start)], measure)
        yield from ((tag, order, found) for tag, _, _ in group)
    with model.evaluating():
        prefix = Prefix(model, batch_of(model, [start]), max(len(request.ids) for _, request, _ in group))
    later = [(tag, replace(request, order=request.order[n_early:]), labels[n_early:]) for tag, request, labels in group]
    yield from _score_batches(model, later, prefix.target_states, measure, first.n_shared)


def all_log_probs(model: Model, request: ScoringRequest) -> Tensor:
    """[P, V]: the whole distribution of each target."""
    steps = [step for step, _ in passes(model, request)] if len(request.order) else []
    found = [torch.zeros(0, model.network.config.vocab_size, device=model.network.device)]
    with model.evaluating():
        for block in in_blocks(steps, max(1, BATCH_TOKENS // max(1, len(request.ids)))):
            found.append(model.log_probs(model.target_states(batch_of(model, block))[0].flatten(0, 1)))
    return torch.cat(found)


def as_reversed(batch: Batch) -> Batch:
    """One unpadded row, read from the right. Its distances stay true, and its memory lies to its right."""
    assert batch.ranks is not None and batch.targets is not None
    targets = batch.tokens.shape[1] - 1 - batch.targets
    return replace(
        batch, tokens=batch.tokens.flip(1), ranks=batch.ranks.flip(1), targets=targets, backwards=torch.tensor([True])
    )
