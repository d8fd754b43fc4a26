"""The forward and backward pass of a micro-batch as one CUDA graph."""

from dataclasses import replace

import torch
from torch import Tensor

from permlm.kernels.cuda.graphs import Replayed
from permlm.model.memory import Memory
from permlm.training.job import Job, TrainingBatch
from permlm.training.optimizer import Optimizer


class ReplayedPasses:
    """Records the passes once and replays them. Every batch must have the same shapes."""

    batch: TrainingBatch
    names: list[str]  # of its inputs that are tensors

    def __init__(self, job: Job, optimizer: Optimizer) -> None:
        self.job, self.optimizer, self.replayed = job, optimizer, Replayed("a training step", self._step)
        self.used: list[Tensor] = []

    def __call__(self, batch: TrainingBatch, memory: Memory | None, scale: float) -> tuple[Tensor, Memory | None]:
        """Add the gradient of `scale` times the loss to the weights'. Gives the loss and the next memory."""
        inputs = {name: x for name, x in vars(batch.inputs).items() if isinstance(x, Tensor)}
        self.batch, self.names = batch, list(inputs)
        given = [*inputs.values(), *batch.answers.values(), *([] if memory is None else [memory.states, memory.real])]
        loss, *rest = self.replayed(torch.full((), scale, device=given[0].device), *given)
        for weight, grad in zip(self.used, rest, strict=False):
            weight.grad = (
                grad.clone(memory_format=torch.contiguous_format) if weight.grad is None else weight.grad.add_(grad)
            )
        return loss.clone(), None if memory is None else Memory(*(x.clone() for x in rest[-2:]))

    def _step(self, scale: Tensor, *tensors: Tensor) -> list[Tensor]:
        left = iter(tensors)
        inputs = replace(self.batch.inputs, **dict(zip(self.names, left, strict=False)))  # type: ignore[arg-type]
        batch = replace(self.batch, inputs=inputs, answers=dict(zip(self.batch.answers, left, strict=False)))
        with self.job.model.autocast():
            loss, memory = self.job(batch, Memory(*remembered) if (remembered := list(left)) else None)
        weights = list(self.optimizer.parameters.values())
        grads = torch.autograd.grad(self.optimizer.scaler.scale(loss * scale), weights, allow_unused=True)
        self.used = [weight for weight, grad in zip(weights, grads, strict=True) if grad is not None]
        kept = [] if memory is None else [memory.states, memory.real]
        return [loss.detach(), *(grad for grad in grads if grad is not None), *kept]
