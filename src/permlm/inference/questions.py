"""The one question that a model answers: how likely are these tokens, in this order, given the others?"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from permlm.errors import require
from permlm.formats.model import Model
from permlm.model.batch import Batch, filled, pad
from permlm.model.memory import Memory
from permlm.model.network import NO_HEAD
from permlm.model.objectives import target_states
from permlm.model.ranks import ranks_of

T = TypeVar("T")

BATCH_TOKENS = 2048
_SORTED_TOGETHER = 1024
_MOST_PADDING = 128  # tokens in a batch; past that, another pass through the weights costs less
_CHUNK_LOGITS = 2**21


@dataclass(frozen=True)
class Question:
    ids: np.ndarray
    order: np.ndarray  # indices of the targets, in the order of prediction; all other tokens are context


def in_blocks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while block := list(islice(iterator, size)):
        yield block


def by_length(lengths: Sequence[int], budget: int = BATCH_TOKENS) -> Iterator[list[int]]:
    """Indices in batches of like length, so that little is spent on padding."""
    batch: list[int] = []
    n_real = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        padding = len(batch) * lengths[index] - n_real
        if batch and ((len(batch) + 1) * lengths[index] > budget or padding > _MOST_PADDING):
            yield batch
            batch, n_real = [], 0
        batch.append(index)
        n_real += lengths[index]
    if batch:
        yield batch


def require_answerable(model: Model, question: Question) -> None:
    require(model.network.config.lm_head, NO_HEAD)
    length, order = len(question.ids), question.order
    require(
        model.pretraining.objective != "clm" or np.array_equal(order, np.arange(length - len(order), length)),
        "a clm model reads left to right only: it can predict just a run of tokens that goes to the end of the text",
    )


def passes(model: Model, question: Question) -> Iterator[tuple[Question, np.ndarray]]:
    """The passes through the network that a question takes, each with the true tokens of its targets."""
    require_answerable(model, question)
    ids, order = question.ids, question.order
    if model.pretraining.objective != "mlm":
        yield question, ids[order]
        return
    for step in range(len(order)):  # a masked model has to be shown each answer before it can use it
        masked = ids.copy()
        masked[order[step:]] = model.tokenizer.special.mask
        yield Question(masked, order[step : step + 1]), ids[order[step : step + 1]]


def batch_of(model: Model, questions: Sequence[Question]) -> Batch:
    objective, ids = model.pretraining.objective, [question.ids for question in questions]
    ranks = [
        np.arange(len(question.ids)) if objective == "clm" else ranks_of(len(question.ids), question.order)
        for question in questions
    ]
    # Spare slots repeat a target, so that a masked model masks nothing else.
    most = max(1, *(len(question.order) for question in questions))
    targets = pad([np.resize(question.order, most) for question in questions])
    return Batch(pad(ids), None if objective == "mlm" else pad(ranks), targets, real=filled(ids))


def predicting_states(model: Model, batch: Batch, memory: Memory | None = None) -> tuple[Tensor, Memory | None]:
    batch = batch.to(model.network.device)
    return target_states(model.network, model.pretraining.objective, batch, model.tokenizer.special.mask, memory)


def distributions(model: Model, states: Tensor) -> Tensor:
    return model.network.logits(states).float().log_softmax(-1)


def label_log_probs(model: Model, states_PD: Tensor, labels_P: np.ndarray) -> np.ndarray:
    labels_P1 = torch.from_numpy(labels_P).to(states_PD.device)[:, None]
    size = max(256, _CHUNK_LOGITS // model.network.config.vocab_size)
    chunks = zip(states_PD.split(size), labels_P1.split(size), strict=True)
    return torch.cat([distributions(model, states).gather(1, labels) for states, labels in chunks])[:, 0].cpu().numpy()


def answer(model: Model, questions: Iterable[tuple[T, Question]]) -> Iterator[tuple[T, np.ndarray, np.ndarray]]:
    """Each question's tag, with some of its targets and their log-probabilities, in no fixed order."""
    tagged = ((tag, *step) for tag, question in questions for step in passes(model, question))
    for block in in_blocks(tagged, _SORTED_TOGETHER):
        for chosen in by_length([len(question.ids) for _, question, _ in block]):
            tags, asked, labels = zip(*(block[index] for index in chosen), strict=True)
            with model.evaluating():
                states_BPD, _ = predicting_states(model, batch_of(model, asked))
                log_probs = label_log_probs(model, states_BPD[filled(labels)], np.concatenate(labels))
            parts = np.split(log_probs, np.cumsum([len(row) for row in labels])[:-1])
            yield from zip(tags, (question.order for question in asked), parts, strict=True)


def all_log_probs(model: Model, question: Question) -> Tensor:
    """[P, V]: the whole distribution of each target."""
    steps = [step for step, _ in passes(model, question)] if len(question.order) else []
    found = [torch.zeros(0, model.network.config.vocab_size, device=model.network.device)]
    with model.evaluating():
        for block in in_blocks(steps, max(1, BATCH_TOKENS // max(1, len(question.ids)))):
            found.append(distributions(model, predicting_states(model, batch_of(model, block))[0].flatten(0, 1)))
    return torch.cat(found)


def as_reversed(batch: Batch) -> Batch:
    """One unpadded row, read from the right. Its distances stay true, and its memory lies to its right."""
    assert batch.ranks is not None and batch.targets is not None
    targets = batch.tokens.shape[1] - 1 - batch.targets
    return replace(
        batch, tokens=batch.tokens.flip(1), ranks=batch.ranks.flip(1), targets=targets, backwards=torch.tensor([True])
    )
