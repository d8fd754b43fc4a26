"""`--shard`: each process holds a share of every weight, of its gradient and of its optimiser state (FSDP2).

Each linear layer of the stack is gathered whole just while it runs. The unit is not the whole `Layer`, because the keys
of the memory and of the distances are made outside that. All other weights are gathered for the length of a pass.
"""

import warnings
from collections.abc import Iterator

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method

from permlm.engine.allocator import release_freed_memory
from permlm.lazy import load_weights
from permlm.training.job import Job
from permlm.training.world import World


def shard(job: Job, world: World, n_shards: int) -> None:
    """Each run of `n_shards` neighbouring processes holds one copy. Lazy weights are read a matrix at a time."""
    model, n_copies = job.model, world.size // n_shards
    mesh = init_device_mesh(model.network.device.type, (n_copies, n_shards), mesh_dim_names=("copies", "shards"))
    mesh = mesh if n_copies > 1 else mesh["shards"]
    # Autocast would keep a whole bf16 copy of each matrix for the backward pass, so they are gathered in bf16.
    in_halves = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32)
    policy = in_halves if model.dtype == torch.bfloat16 else MixedPrecisionPolicy()
    warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")  # which nothing changes in place
    for own in (model, *job.teachers):
        for layer in own.network.layers:
            for linear in _linear_layers(layer):
                load_weights(linear)
                fully_shard(linear, mesh=mesh, mp_policy=policy, reshard_after_forward=True)
            release_freed_memory()
        load_weights(own.modules())
    fully_shard(job, mesh=mesh)
    register_fsdp_forward_method(job, "evaluate")


def _linear_layers(module: nn.Module) -> Iterator[nn.Linear]:
    """An adapter goes with its layer."""
    for child in module.children():
        yield from [child] if isinstance(child, nn.Linear) else _linear_layers(child)
