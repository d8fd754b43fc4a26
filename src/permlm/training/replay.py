"""Forward and backward passes, recorded once as a CUDA graph and then replayed.

A pass is thousands of small kernels, and at ordinary batch sizes Python takes longer to launch them than a GPU takes
to run them. A graph launches them all at once. It reads and writes fixed addresses, so each pass copies its inputs
into the recorded ones, and gradients must be zeroed in place.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from permlm.model.memory import Memory
from permlm.training.job import Lesson

Pass = Callable[[Lesson, Memory | None, Tensor], tuple[Tensor, Memory | None]]

_PLAIN_PASSES = 2  # of each shape before it is recorded; they also set up whatever PyTorch makes on first use
_MOST_GRAPHS = 16


@dataclass(frozen=True)
class _Recording:
    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    loss: Tensor
    memory: Memory | None


class Replayer:
    def __init__(self, run: Pass, device: torch.device) -> None:
        self.run, self.device, self.stream = run, device, torch.cuda.Stream(device)
        self.pool = torch.cuda.graph_pool_handle()  # the graphs never run at once, so they share their activations
        self.seen: Counter[Any] = Counter()
        self.recordings: dict[Any, _Recording] = {}

    def __call__(self, lesson: Lesson, memory: Memory | None, scale: Tensor) -> tuple[Tensor, Memory | None]:
        inputs = list(_tensors(lesson, memory, scale))
        shapes = tuple(tensor.shape for tensor in inputs)
        self.seen[shapes] += 1
        with torch.cuda.device(self.device):
            if shapes not in self.recordings:
                if self.seen[shapes] <= _PLAIN_PASSES or len(self.recordings) == _MOST_GRAPHS:
                    return self.run(lesson, memory, scale)
                self.recordings[shapes] = self._record(lesson, _copy(memory), scale.clone())
            recording = self.recordings[shapes]
            for recorded, given in zip(recording.inputs, inputs, strict=True):
                recorded.copy_(given)
            recording.graph.replay()
        return recording.loss.clone(), _copy(recording.memory)

    def _record(self, lesson: Lesson, memory: Memory | None, scale: Tensor) -> _Recording:
        graph = torch.cuda.CUDAGraph()
        # Another thread is making the next lessons meanwhile, which is none of the recording's business.
        with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode="thread_local"):
            loss, next_memory = self.run(lesson, memory, scale)
        return _Recording(graph, list(_tensors(lesson, memory, scale)), loss, next_memory)


def _tensors(lesson: Lesson, memory: Memory | None, scale: Tensor) -> Iterator[Tensor]:
    yield from (value for value in vars(lesson.batch).values() if isinstance(value, Tensor))
    yield from lesson.answers.values()
    yield from () if memory is None else (memory.states, memory.real)
    yield scale


def _copy(memory: Memory | None) -> Memory | None:
    return None if memory is None else Memory(memory.states.clone(), memory.real.clone())
