"""The one question that a model answers: how likely are these tokens, in this order, given the others?"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from permlm.errors import UnsupportedError
from permlm.model.batch import Batch
from permlm.model.padding import pad, pad_targets, padding_mask
from permlm.runtime.batching import BATCH_TOKENS, by_length, in_blocks
from permlm.runtime.model import Model

T = TypeVar("T")

_SORTED_TOGETHER = 1024
_CHUNK_LOGITS = 2**21


@dataclass(frozen=True)
class ScoringRequest:
    ids: np.ndarray
    order: np.ndarray  # indices of the targets, in the order of prediction; all other tokens are context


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
        yield ScoringRequest(ids, order), request.ids[order]


def batch_of(model: Model, requests: Sequence[ScoringRequest]) -> Batch:
    ids, orders = [request.ids for request in requests], [request.order for request in requests]
    ranks = [model.objective.ranks(len(row), order) for row, order in zip(ids, orders, strict=True)]
    return Batch(pad(ids), pad(ranks), pad_targets(orders), real=padding_mask(ids))


def label_log_probs(model: Model, states_PD: Tensor, labels_P: np.ndarray) -> np.ndarray:
    labels_P1 = torch.from_numpy(labels_P).to(states_PD.device)[:, None]
    size = max(256, _CHUNK_LOGITS // model.network.config.vocab_size)
    chunks = zip(states_PD.split(size), labels_P1.split(size), strict=True)
    return torch.cat([model.log_probs(states).gather(1, labels) for states, labels in chunks])[:, 0].cpu().numpy()


def score_requests(
    model: Model, requests: Iterable[tuple[T, ScoringRequest]]
) -> Iterator[tuple[T, np.ndarray, np.ndarray]]:
    """Each request's tag, with some of its targets and their log-probabilities, in no fixed order."""
    tagged = ((tag, *step) for tag, request in requests for step in passes(model, request))
    for block in in_blocks(tagged, _SORTED_TOGETHER):
        for chosen in by_length([len(request.ids) for _, request, _ in block]):
            tags, asked, labels = zip(*(block[index] for index in chosen), strict=True)
            with model.evaluating():
                states_BPD, _ = model.target_states(batch_of(model, asked))
                log_probs = label_log_probs(model, states_BPD[padding_mask(labels)], np.concatenate(labels))
            parts = np.split(log_probs, np.cumsum([len(row) for row in labels])[:-1])
            yield from zip(tags, (request.order for request in asked), parts, strict=True)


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
