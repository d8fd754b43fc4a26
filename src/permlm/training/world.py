"""The processes of one run. torchrun starts them; without it there is one."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from permlm.engine.devices import find_device
from permlm.errors import PermlmError, TrainingError, UnsupportedError
from permlm.messages import arg

T = TypeVar("T")


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    host_group: Any = None  # gloo, for numbers and objects on the host

    def share(self, count: int) -> range:
        """This process's part of `count` items."""
        return self.shares(count)[self.rank]

    def shares(self, count: int) -> list[range]:
        return [range(count * rank // self.size, count * (rank + 1) // self.size) for rank in range(self.size)]

    def sum(self, *numbers: float) -> list[float]:
        if self.size == 1:
            return list(numbers)
        total = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(total, group=self.host_group)
        return total.tolist()

    def gather(self, part: T) -> list[T]:
        """Every process's part, in the order of their ranks."""
        parts = [part] * self.size
        if self.size > 1:
            dist.all_gather_object(parts, part, group=self.host_group)
        return parts

    def first(self, work: Callable[[], T]) -> T:
        """Do `work` in the first process while the others wait. All get its result, or its error."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except PermlmError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, src=0, group=self.host_group)
        if isinstance(outcome[0], PermlmError):
            raise outcome[0]
        return outcome[0]


def _is_one_of_several() -> bool:
    return int(os.environ.get("WORLD_SIZE", 1)) > 1 and "RANK" in os.environ


def training_device(name: str | None) -> torch.device:
    """Processes exchange gradients through NCCL or gloo, and neither carries the tensors of MPS."""
    device = find_device(name)
    if device.type != "mps" or not _is_one_of_several():
        return device
    UnsupportedError.require(
        name in (None, "auto"),
        f"{arg('device', 'mps')} trains in one process only: start it without torchrun, or use {arg('device', 'cpu')}",
    )
    return torch.device("cpu")


@contextmanager
def join_world(device: torch.device) -> Iterator[World]:
    if not _is_one_of_several():
        yield World()
        return
    with ExitStack() as stack:
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if not dist.is_initialized():
            store, rank, size = next(dist.rendezvous("env://"))
            # torchrun's store outlives a restart, and still holds the addresses of the processes that died.
            store = dist.PrefixStore(_name_of_attempt(store, rank, size), store)
            backend = "nccl" if device.type == "cuda" else "gloo"
            dist.init_process_group(backend, store=store, rank=rank, world_size=size)
            stack.callback(dist.destroy_process_group)
        # Preparing a large corpus can keep the others waiting for days.
        host_group = dist.new_group(backend="gloo", timeout=timedelta(days=14))
        stack.callback(dist.destroy_process_group, host_group)
        yield World(dist.get_rank(), dist.get_world_size(), host_group)


def _name_of_attempt(store: dist.Store, rank: int, size: int) -> str:
    """A key prefix that is new for each restart. torchrun's own count of restarts differs between nodes.

    Each process posts a random request id, and the first process replies to each with the prefix until all have it.
    Replies to requests from a process that has died are never read.
    """
    own = uuid.uuid4().hex
    if rank:
        store.set(f"question/{rank}", own)
        first = store.get(f"answer/{own}").decode()
        store.add(f"heard/{first}", 1)
        return first
    deadline = time.monotonic() + dist.default_pg_timeout.total_seconds()
    while (n_missing := size - 1 - store.add(f"heard/{own}", 0)) > 0:
        if time.monotonic() > deadline:
            raise TrainingError(f"{n_missing} of the run's {size} processes did not start; check the other nodes' logs")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'question/{other}').decode()}", own)
        time.sleep(0.02)
    return own
