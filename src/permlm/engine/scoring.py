"""How the engine scores: requests become passes, and passes become batches. A shared prefix is read once."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from permlm.engine.batching import by_length, in_blocks
from permlm.engine.model import Model
from permlm.engine.modes import answering
from permlm.engine.requests import Measure, ScoringRequest, Stream
from permlm.errors import UnsupportedError
from permlm.model.batch import Batch, pad, pad_targets, padding_mask
from permlm.model.cache import KeyValues, LayerCache, Past

_SORTED_TOGETHER = 1024
_CHUNK_LOGITS = 2**21
_LEAST_SHARED = 32  # tokens saved; for fewer, one more pass through the weights costs more


class Scored(NamedTuple):
    """The answer for some of a request's targets."""

    tag: Any  # that came with the request
    targets: np.ndarray  # indices into its ids
    values: np.ndarray  # the measure, with a row for each


class _Pass(NamedTuple):
    """One row of a batch. A masked model takes one for each target, with that target and the later ones masked."""

    tag: Any
    request: ScoringRequest
    labels: np.ndarray


def passes(model: Model, request: ScoringRequest) -> Iterator[ScoringRequest]:
    UnsupportedError.require(
        model.objective.can_score(len(request.ids), request.order),
        f"a {model.objective.name} model reads left to right only: "
        "it can predict just a run of tokens that goes to the end of the text",
    )
    if request.is_rough:
        yield request
        return
    for ids, order in model.objective.passes(request.ids, request.order, model.tokenizer.special.mask):
        yield replace(request, ids=ids, order=order)


def batch_of(model: Model, requests: Sequence[ScoringRequest]) -> Batch:
    ids, orders = [request.ids for request in requests], [request.order for request in requests]
    ranks = [model.objective.ranks(len(row), order) for row, order in zip(ids, orders, strict=True)]
    return model.send(Batch(pad(ids), pad(ranks), pad_targets(orders), real=padding_mask(ids)))


class Scoring:
    def __init__(self, model: Model, measure: Measure, memory_of: Callable[[Stream], Any]) -> None:
        self.model, self.measure, self.memory_of = model, measure, memory_of

    def __call__(self, requests: Iterable[tuple[Any, ScoringRequest]]) -> Iterator[Scored]:
        rows = (_Pass(tag, x, request.ids[x.order]) for tag, request in requests for x in passes(self.model, request))
        for block in in_blocks(rows, _SORTED_TOGETHER):
            plain, masked, by_prefix = [], [], dict[object, list[_Pass]]()
            for row in block:
                if row.request.stream:
                    yield from self._with_memory(row, row.request.stream)
                elif row.request.is_rough and self.model.network.config.placeholders:
                    masked.append(row)
                elif prefix := self._prefix_of(row.request):
                    by_prefix.setdefault(prefix, []).append(row)
                else:
                    plain.append(row)
            for group in by_prefix.values():
                if (len(group) - 1) * group[0].request.n_shared < _LEAST_SHARED:
                    plain += group
                else:
                    yield from self._after_prefix(group)
            yield from self._in_batches(plain, self._target_states)
            yield from self._in_batches(masked, self._masked_states)

    def _target_states(self, batch: Batch) -> Tensor:
        return self.model.target_states(batch)[0]

    def _masked_states(self, batch: Batch) -> Tensor:
        """A converted model still reads masks as its base did, which spares it a query and a token for each target."""
        assert batch.targets is not None
        tokens_BT = batch.tokens.scatter(1, batch.targets, self.model.tokenizer.special.mask)
        states_BTD = self.model.network(Batch(tokens_BT, real=batch.real)).content
        return states_BTD.take_along_dim(batch.targets[:, :, None], 1)

    def _in_batches(
        self, rows: list[_Pass], states_of: Callable[[Batch], Tensor], n_cached: int = 0
    ) -> Iterator[Scored]:
        rows = [row for row in rows if len(row.labels)]
        # Each row gets a copy of a layer's cached keys, which takes far less memory than running as many tokens.
        for chosen in by_length([len(row.request.ids) - n_cached + n_cached // 16 for row in rows]):
            own = [rows[index] for index in chosen]
            with answering(self.model):
                states_BPD = states_of(batch_of(self.model, [row.request for row in own]))
                states_PD = states_BPD[padding_mask([row.labels for row in own])]
            yield from self._measured(own, states_PD)

    def _measured(self, rows: list[_Pass], states_PD: Tensor) -> Iterator[Scored]:
        """A chunk of targets at a time, because a whole batch's distributions can take gigabytes."""
        model, size = self.model, max(256, _CHUNK_LOGITS // self.model.network.config.vocab_size)
        owners_P = np.repeat(np.arange(len(rows)), [len(row.labels) for row in rows])
        targets_P = np.concatenate([row.request.order for row in rows])
        labels_P1 = model.send(torch.from_numpy(np.concatenate([row.labels for row in rows])))[:, None]
        for chunk in (slice(start, start + size) for start in range(0, len(owners_P), size)):
            with answering(model):
                values = self.measure(model.log_probs(states_PD[chunk]), labels_P1[chunk]).cpu().numpy()
            owners, targets = owners_P[chunk], targets_P[chunk]
            for start, stop in pairwise([0, *np.flatnonzero(np.diff(owners)) + 1, len(owners)]):
                yield Scored(rows[owners[start]].tag, targets[start:stop], values[start:stop])

    def _prefix_of(self, request: ScoringRequest) -> object:
        """What requests must have in common for one pass over their first tokens to serve them all."""
        n_shared, order = request.n_shared, request.order
        if n_shared < 2 or not self.model.objective.autoregressive:
            return None
        n_early = int((order < n_shared).sum())
        is_prefix = len(order) - n_early == len(request.ids) - n_shared > 0 and (order[:n_early] < n_shared).all()
        return (request.ids[:n_shared].tobytes(), order[:n_early].tobytes()) if is_prefix else None

    def _after_prefix(self, group: list[_Pass]) -> Iterator[Scored]:
        _, first, labels = group[0]
        n_early = int((first.order < first.n_shared).sum())
        start = ScoringRequest(first.ids[: first.n_shared], first.order[:n_early])
        for scored in self._in_batches([_Pass(None, start, labels[:n_early])], self._target_states):
            yield from (scored._replace(tag=row.tag) for row in group)
        with answering(self.model):
            prefix = Prefix(self.model, batch_of(self.model, [start]), max(len(row.request.ids) for row in group))
        later = [_Pass(tag, replace(x, order=x.order[n_early:]), labels[n_early:]) for tag, x, labels in group]
        yield from self._in_batches(later, prefix.target_states, first.n_shared)

    def _with_memory(self, row: _Pass, stream: Stream) -> Iterator[Scored]:
        # A clm model predicts from the token before, so a window's last token is left for the next one to read.
        model, ids = self.model, np.array([*stream.unkept, *row.request.ids])
        n_kept = len(ids) - model.objective.shift
        batch = batch_of(model, [ScoringRequest(ids, row.request.order + len(stream.unkept))])
        batch = _reversed(batch) if stream.backwards else replace(batch, reuse_len=n_kept)
        with answering(model):
            states_1PD, stream.memory = model.target_states(batch, self.memory_of(stream))
        stream.unkept = ids[n_kept:].tolist()
        return self._measured([row], states_1PD[0])


def _reversed(batch: Batch) -> Batch:
    """One unpadded row, read from the right. Its distances stay true, and its memory lies to its right."""
    assert batch.ranks is not None and batch.targets is not None
    targets = batch.tokens.shape[1] - 1 - batch.targets
    return replace(
        batch, tokens=batch.tokens.flip(1), ranks=batch.ranks.flip(1), targets=targets, backwards=torch.tensor([True])
    )


class Prefix:
    """The tokens that many texts start with. They rank below all that follow, so their keys and values serve all."""

    def __init__(self, model: Model, row: Batch, longest: int) -> None:
        """`row` holds the prefix alone, and `longest` is the length of the longest text."""
        self.model, network = model, model.network
        # A decoder predicts from the token before a target, so that token runs with the rest.
        self.length = row.tokens.shape[1] - model.objective.shift
        self.tokens_1T, self.index = row.tokens[:, : self.length], row.index()[:, : self.length]
        past = network.past(longest, row, None)
        self.cache, self.max_distance = [LayerCache(layer, self.length) for layer in past.layers], past.max_distance
        network.streams(self.tokens_1T, self.index, None, replace(past, layers=self.cache))

    def target_states(self, batch: Batch) -> Tensor:
        """As `Model.target_states`, for whole rows that start with the prefix and have all their targets after it."""
        objective = self.model.objective
        assert batch.targets is not None
        first_B = torch.zeros(len(batch.tokens), dtype=torch.long, device=batch.tokens.device)
        rows = (len(first_B), -1, -1, -1)
        layers = [
            KeyValues(layer.distance_key, layer.key.expand(rows), layer.value.expand(rows)) for layer in self.cache
        ]
        past = Past(layers, self.index[first_B], self.max_distance, self.tokens_1T[first_B])
        index = batch.index()[:, self.length :]
        index = replace(index, ranks=index.ranks + self.index.ranks.max())
        targets_BP = batch.targets - self.length - objective.shift
        query = index.take(targets_BP) if objective.uses_query_stream else None
        output = self.model.network.streams(batch.tokens[:, self.length :], index, query, past)
        if output.query is not None:
            return output.query
        assert output.content is not None
        return output.content.take_along_dim(targets_BP[:, :, None], 1)
