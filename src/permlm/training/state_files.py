"""A checkpoint's tensors, through PyTorch's distributed checkpoints. Those decide which process writes and reads what.

Their own files are pickles, which can run code, so ours are safetensors: `state.safetensors` from the first process,
and `state-RANK.safetensors` from each other one. A block of a tensor's rows is named `NAME@FIRST_ROW`.
"""

import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from permlm.formats.tensors import lazy_tensors, write_tensors
from permlm.lazy import LazyTensor
from permlm.training.world import World


def state_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("state*.safetensors"))


def save_state(folder: Path, tensors: dict[str, Tensor], world: World) -> None:
    """All processes call this together. A tensor that several have is written once."""
    tensors = dict(sorted(tensors.items()))  # their order decides who writes it
    _call(dcp.save, tensors, storage_writer=_Writer(folder), process_group=world.host_group, no_dist=world.size == 1)


class _Writer(dcp.FileSystemWriter):
    def prepare_global_plan(self, plans: list[dcp.SavePlan]) -> list[dcp.SavePlan]:
        return [replace(plan, storage_data=f"state-{rank}" if rank else "state") for rank, plan in enumerate(plans)]

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Future[Any]:
        tensors: dict[str, Any] = {}
        for item in plan.items:
            assert item.tensor_data
            chunk, name = item.tensor_data.chunk, item.index.fqn
            if chunk.sizes == item.tensor_data.size:
                tensors[name] = planner.resolve_data(item)
            elif chunk.sizes.numel():
                tensors[f"{name}@{chunk.offsets[0]}"] = planner.resolve_data(item)
        write_tensors(Path(self.path, f"{plan.storage_data}.safetensors"), tensors)
        return _done([])

    def finish(self, metadata: dcp.Metadata, results: Any) -> None:
        """The tensors' names say all that the pickled metadata would."""


class SavedState(dcp.FileSystemReader):
    """Each process reads only the blocks that it needs, however many processes wrote them."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self._blocks: dict[str, dict[int, Tensor]] = {}  # by name and first row
        for path in state_files(folder):
            for key, block in lazy_tensors(path).items():
                name, _, first_row = key.partition("@")
                self._blocks.setdefault(name, {})[int(first_row or 0)] = block
        self.whole = {name: _joined(own) for name, own in self._blocks.items()}  # they are lazy

    def load_into(self, tensors: dict[str, Tensor]) -> None:
        _call(dcp.load, tensors, storage_reader=self, no_dist=True)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        def described(name: str, whole: Tensor) -> dcp.TensorStorageMetadata:
            chunks = [
                dcp.ChunkStorageMetadata(torch.Size([row, *[0] * whole.ndim][: whole.ndim]), block.shape)
                for row, block in self._blocks[name].items()
            ]
            return dcp.TensorStorageMetadata(TensorProperties(whole.dtype), whole.shape, chunks)

        return dcp.Metadata({name: described(name, whole) for name, whole in self.whole.items()})

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """The files are open already."""

    def read_data(self, plan: dcp.LoadPlan, planner: dcp.LoadPlanner) -> Future[None]:
        for item in plan.items:
            block = self._blocks[item.storage_index.fqn][next(iter(item.storage_index.offset or ()), 0)]
            part = block.narrow(0, item.storage_offsets[0], item.lengths[0]) if block.ndim else block
            planner.resolve_tensor(item).detach().copy_(part)
        return _done(None)


def _joined(blocks: dict[int, Tensor]) -> Tensor:
    first, *others = parts = [blocks[row] for row in sorted(blocks)]
    if not others:
        return first
    like = torch.empty(sum(map(len, parts)), *first.shape[1:], dtype=first.dtype, device="meta")
    return LazyTensor(like, partial(torch.cat, parts))


def _done(result: Any) -> Future[Any]:
    future = Future[Any]()
    future.set_result(result)
    return future


def _call(function: Callable[..., Any], tensors: dict[str, Tensor], **how: Any) -> None:
    """If one process fails, each raises that error."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # not running, as is usual for one process
            function(tensors, **how)
    except dcp.CheckpointException as error:
        raise next(iter(error.failures.values()))[0] from None
