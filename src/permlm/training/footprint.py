"""How much memory a run needs in each process, worked out before any weight is read."""

import os
from collections.abc import Sequence

import psutil
import torch

from permlm.engine.model import Model
from permlm.errors import TrainingError
from permlm.messages import arg
from permlm.training.config import TrainingConfig
from permlm.training.world import World


def state_bytes(model: Model, teachers: Sequence[Model], config: TrainingConfig) -> int:
    """The least that the weights, their gradients and the optimiser's state take, over all shards."""
    n_weights, n_trained = (sum(x.numel() for x in own.values()) for own in (model.weights(), model.trained_weights()))
    n_frozen = n_weights - n_trained
    if not n_frozen:  # under adapters, a teacher may share the student's weights
        n_frozen = sum(weight.numel() for teacher in teachers for weight in teacher.weights().values())
    n_averages, in_halves = 1 if config.optimizer == "muon" else 2, model.dtype in (torch.bfloat16, torch.float16)
    return 4 * (2 + n_averages) * n_trained + (2 if in_halves else 4) * n_frozen


def require_room(n_bytes: int, config: TrainingConfig, world: World, device: torch.device) -> None:
    """Activations are not counted, so a run that could fit is never refused."""
    n_shards, room = config.n_shards(world.size), min(world.gather(_room(device)))
    if n_bytes / n_shards <= room:
        return
    helps = [f"{arg('shard', True)} under torchrun, over at least {-(-n_bytes // room):,} devices of this size"]
    helps += [f"a larger {arg('shard_size')}"] * (1 < n_shards < world.size)
    helps += [arg("optimizer", "muon")] * (config.optimizer != "muon")
    raise TrainingError(
        f"this run needs {n_bytes / n_shards / 1e9:,.1f} GB in each process for its weights, gradients and optimiser "
        f"state, and {device} has {room / 1e9:,.1f} GB for each. These help: {'; '.join(helps)}; "
        f"{arg('lora')} for a model that exists; or a smaller model"
    )


def _room(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
