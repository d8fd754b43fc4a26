"""The one place where the network runs for a job. Any number of threads can share an engine."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch

from permlm.engine.abilities import Abilities
from permlm.engine.batching import by_length
from permlm.engine.model import Model
from permlm.engine.modes import answering
from permlm.engine.requests import DecodeRequest, Measure, ScoringRequest, StatesRequest, Stream, log_prob_of_label
from permlm.engine.scoring import Scored, Scoring
from permlm.kernels.cuda.decoding import FEWEST_STEPS, ReplayedDecoder
from permlm.lazy import LazyTensor
from permlm.model.batch import Batch, pad, padding_mask
from permlm.model.decoding import CachedDecoder, Decoder
from permlm.model.memory import Memory

T = TypeVar("T")

_CACHED_TOKENS, _DECODED_ROWS = 8192, 256  # of all the requests that are decoded together


class Engine:
    """It takes requests of any number and length, and chooses the batches. No answer depends on its batch."""

    def __init__(self, model: Model) -> None:
        self.model, self.tokenizer, self.abilities = model, model.tokenizer, Abilities.of(model)
        self._kept: dict[object, Any] = {}

    def require_head(self) -> None:
        """For a job that predicts tokens."""
        self.model.network.require_head()

    def kept(self, build: Callable[["Engine"], T]) -> T:
        """What `build` gives, built at the first call only. Two threads may both build it, and then share one."""
        return self._kept[build] if build in self._kept else self._kept.setdefault(build, build(self))

    def weights_stamp(self) -> bytes:
        """It changes with the weights, for a job that keeps answers. PyTorch's own count misses a fused optimiser."""
        weights = [x.detach().flatten() for x in self.model.network.parameters() if not isinstance(x, LazyTensor)]
        versions = [0 if weight.is_inference() else weight._version for weight in weights]
        samples = torch.cat([weight[:: len(weight) // 64 + 1].float() for weight in weights])
        return repr(versions).encode() + samples.cpu().numpy().tobytes()

    @cached_property
    def ordinary_V(self) -> np.ndarray:
        """True for the tokens that stand for text. The embedding may have rows that no token uses."""
        ordinary_V = np.arange(self.abilities.vocab_size) < self.tokenizer.vocab_size
        ordinary_V[list(self.tokenizer.special.all)] = False
        return ordinary_V

    def score(
        self, requests: Iterable[tuple[Any, ScoringRequest]], measure: Measure = log_prob_of_label
    ) -> Iterator[Scored]:
        """Each request comes with a tag. The answers stream in no fixed order, and a request may get several."""
        self.require_head()
        return Scoring(self.model, measure, self._memory_of)(requests)

    def total_log_probs(self, requests: Sequence[ScoringRequest]) -> np.ndarray:
        totals = np.zeros(len(requests))
        for index, _, log_probs in self.score(enumerate(requests)):
            totals[index] += log_probs.sum(dtype=np.float64)
        return totals

    def decode(self, requests: Iterable[DecodeRequest]) -> None:
        """Run each request until it has no target left, or chooses no row."""
        for _ in self.decode_in_steps(requests):
            pass

    def decode_in_steps(self, requests: Iterable[DecodeRequest]) -> Iterator[None]:
        """As `decode`, but it pauses after each step."""
        self.require_head()
        for batch in _decoding_batches(requests):
            with answering(self.model):
                decoder = self._decoder(batch)
            live, step = [(request, 1) for request in batch], 0  # each with its number of rows
            while live:
                with answering(self.model):
                    logits_BPV = self.model.network.logits(decoder.states_BPD).float()
                going_on, rows, tokens, places, n_rows = [], list[int](), list[int](), list[int](), 0
                for request, n_own in live:
                    choice = request.choose(step, logits_BPV[n_rows : n_rows + n_own])
                    if choice.rows and step + 1 < len(request.start.targets):
                        going_on.append((request, len(choice.rows)))
                        rows += [n_rows + row for row in choice.rows]
                        tokens += choice.tokens
                        places += choice.places
                    n_rows += n_own
                yield
                live, step = going_on, step + 1
                if live:
                    with answering(self.model):
                        if rows != list(range(n_rows)):
                            decoder.select(self.model.send(torch.tensor(rows)))
                        if decoder.has_free_order:
                            decoder.take_next(self.model.send(torch.tensor(places)))
                        decoder.advance(self.model.send(torch.tensor(tokens)))

    def _decoder(self, requests: list[DecodeRequest]) -> Decoder:
        model, starts, memory = self.model, [request.start for request in requests], None
        if any(request.stream and request.stream.memory is not None for request in requests):
            memory = Memory.joined([self._memory_of(request.stream or Stream()) for request in requests])
        decoder = model.objective.decoder(model.network, starts, self.tokenizer.special.mask, memory)
        is_long = model.replays and max(len(start.targets) for start in starts) >= FEWEST_STEPS
        if is_long and isinstance(decoder, CachedDecoder) and not decoder.has_free_order:
            return ReplayedDecoder(decoder)
        return decoder

    def states(self, requests: Sequence[StatesRequest]) -> Iterator[tuple[int, np.ndarray]]:
        """Each request's index, with its [T, D] states. Those of one stream come in their order."""
        alike: dict[object, list[int]] = {}  # the requests that can share a batch
        for index, request in enumerate(requests):
            if request.stream:
                yield index, self._states([request], request.stream)[0]
            else:
                alike.setdefault((request.segments is None, request.ranks is None), []).append(index)
        for indices in alike.values():
            for chosen in by_length([len(requests[index].ids) for index in indices]):
                own = [indices[index] for index in chosen]
                yield from zip(own, self._states([requests[index] for index in own]), strict=True)

    def _states(self, requests: list[StatesRequest], stream: Stream | None = None) -> list[np.ndarray]:
        ids, first = [request.ids for request in requests], requests[0]
        batch = Batch(pad(ids), real=padding_mask(ids))
        if first.segments is not None:
            batch = replace(batch, segments=pad([request.segments or () for request in requests]))
        if first.ranks is not None:
            batch = replace(batch, ranks=pad([request.ranks or () for request in requests]))
        with answering(self.model):
            output = self.model.network(self.model.send(batch), stream and self._memory_of(stream))
        if stream:
            stream.memory = output.memory
        return [states_TD[: len(row)] for states_TD, row in zip(output.content.float().cpu().numpy(), ids, strict=True)]

    def head_outputs(
        self, lengths: Sequence[int], batch_of: Callable[[list[int]], T], outputs_of: Callable[[T], Sequence[Any]]
    ) -> list[Any]:
        """For a task, whose head is also trained and so runs the network itself. Gives an output for each length.

        `batch_of` takes the indices of the items that share a batch, and `outputs_of` gives one output for each.
        """
        outputs: dict[int, Any] = {}
        for chosen in by_length(lengths):
            with answering(self.model):
                outputs.update(zip(chosen, outputs_of(self.model.send(batch_of(chosen))), strict=True))
        return [outputs[index] for index in range(len(lengths))]

    def _memory_of(self, stream: Stream) -> Memory:
        if stream.memory is not None:
            return stream.memory
        return Memory.empty(self.model.network.config, 1, self.abilities.memory_length, self.model.network.device)


def _decoding_batches(requests: Iterable[DecodeRequest]) -> Iterator[list[DecodeRequest]]:
    """A request of one step is one pass, as in scoring. Longer ones share each step, as far as their caches fit."""

    def length(request: DecodeRequest) -> int:
        return len(request.start.tokens) + len(request.start.targets)

    requests = sorted(requests, key=length)
    single = [request for request in requests if len(request.start.targets) == 1]
    for chosen in by_length(list(map(length, single))):
        yield [single[index] for index in chosen]
    # Requests with a free order are asked about all their open targets at each step, so they must have as many.
    alike: dict[int, list[DecodeRequest]] = {}
    for request in (request for request in requests if len(request.start.targets) > 1):
        alike.setdefault(len(request.start.targets) if request.start.has_free_order else 1, []).append(request)
    for n_queries, own in alike.items():
        batch, n_rows = list[DecodeRequest](), 0
        for request in own:
            n_rows += request.most_rows
            if batch and (n_rows * n_queries > _DECODED_ROWS or n_rows * length(request) > _CACHED_TOKENS):
                yield batch
                batch, n_rows = [], request.most_rows
            batch.append(request)
        yield batch
