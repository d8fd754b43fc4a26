"""What pretraining and each task give to the one training loop."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from permlm.engine.model import Model
from permlm.model.batch import Batch
from permlm.model.memory import Memory
from permlm.training.world import World


@dataclass(frozen=True)
class TrainingBatch:
    """Some rows of an update, with their answers."""

    inputs: Batch
    answers: dict[str, Tensor]
    weight: int  # how many terms its loss sums; an update takes the mean over all its batches' terms
    n_tokens: int

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        answers = {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in self.answers.items()}
        return replace(self, inputs=self.inputs.to(device, non_blocking), answers=answers)


class Job(nn.Module, ABC):
    """A module, so that DDP or FSDP can wrap the whole way from a batch to its loss."""

    mem_len = 0
    memory_key = b""  # encrypts the memory in checkpoints. It must not follow from anything in the run's folder
    has_fixed_shapes = False  # all its batches have the same shapes, so a step can be recorded as a CUDA graph
    evaluates_at_start = False  # an untrained task head is not worth it
    best_by: str | None = None  # keep the model with the best such held-out result; None keeps the latest
    teachers: Sequence[Model] = ()  # frozen models that `forward` runs too

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model, self.parts = model, model.modules()

    def kinds_of_rows(self, step: int, n_rows: int) -> list[Sequence[int]]:
        """A step's rows in groups, each rising. Batches of one group take the same passes through the networks."""
        return [range(n_rows)]

    @abstractmethod
    def make_batch(self, step: int, rows: Sequence[int]) -> TrainingBatch:
        """A function of the seed, the step and the rows alone, so that any process can make any part of any update."""

    @abstractmethod
    def row_tokens(self, step: int) -> int:
        """The most tokens that one row of this step puts through the network."""

    @abstractmethod
    def forward(self, batch: TrainingBatch, memory: Memory | None) -> tuple[Tensor, Memory | None]:
        """The summed loss, and the memory for these rows' next step."""

    @abstractmethod
    def evaluate(self, world: World) -> dict[str, float]:
        """Held-out results. All processes call this together, and all get the same answer."""

    def adopt(self, results: dict[str, float]) -> None:
        """Store in the model any settings that were tuned on the held-out data, such as a threshold."""
