"""CUDA graphs: the kernels of one step are recorded once, and then launched together without Python."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from permlm.kernels.cuda.checks import agrees

Step = Callable[..., Sequence[Tensor]]

_MOST_GRAPHS = 4  # each holds the memory of its step


class Graph(NamedTuple):
    replay: Callable[[], None]
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]


def can_record(device: torch.device) -> bool:
    return device.type == "cuda"


def record(step: Step, inputs: Sequence[Tensor]) -> Graph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device_of(inputs[0]):
        # Libraries set themselves up at their first call on a stream, which a graph cannot hold.
        (stream := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step(*inputs)
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = step(*inputs)
    return Graph(graph.replay, inputs, outputs)


class Replayed:
    """Runs `step` as a graph. It must be repeatable and never branch on values. A call overwrites the last results."""

    def __init__(self, what: str, step: Step) -> None:
        self.what, self.step, self.is_sound = what, step, True
        self.graphs: dict[object, Graph] = {}

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        shapes = tuple(x.shape for x in inputs)
        if self.is_sound and shapes not in self.graphs and len(self.graphs) < _MOST_GRAPHS:
            self.is_sound = agrees(f"The CUDA graph of {self.what}", lambda: self._first_use(shapes, inputs))
        if not self.is_sound or shapes not in self.graphs:
            return self.step(*inputs)
        graph = self.graphs[shapes]
        for place, given in zip(graph.inputs, inputs, strict=True):
            place.copy_(given)
        graph.replay()
        return graph.outputs

    def _first_use(self, shapes: object, inputs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
        """Both sides draw the same dropout, and leave the generator as it was."""
        devices = [inputs[0].device] if inputs[0].is_cuda else []
        with torch.random.fork_rng(devices):
            expected = self.step(*inputs)
        with torch.random.fork_rng(devices):
            self.graphs[shapes] = graph = record(self.step, [x.clone() for x in inputs])
        with torch.random.fork_rng(devices):
            graph.replay()
        return graph.outputs, expected
