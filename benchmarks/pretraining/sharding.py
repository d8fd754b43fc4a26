"""What each process of a run holds, and how long its steps take. Other flags are those of `permlm pretrain`.

    torchrun --standalone --nproc-per-node 4 benchmarks/pretraining/sharding.py --shard \
        --init HuggingFaceTB/SmolLM2-360M --optimizer adamw --batch-size 4 --seq-len 32

It takes three steps on the project's licence, saves, and deletes the run. With fewer GPUs than processes, all share
the first GPU and talk through gloo, which shows that sharding works but not how fast it is.
"""

import os
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from permlm.cli.main import run
from permlm.training.optimizer import Optimizer
from permlm.training.updater import Updater

TEXT = Path(__file__).parents[2] / "LICENSE"
found = {}


def measure(optimizer):
    """Just before an update, when the weights, the gradients and the optimiser's state all exist."""
    weights = list(optimizer.parameters.values())
    tensors = [*weights, *(x.grad for x in weights if x.grad is not None), *optimizer.state().values()]
    found["whole"] = sum(x.numel() * x.itemsize for x in tensors)
    storages = [(x.to_local() if isinstance(x, DTensor) else x).untyped_storage() for x in tensors]
    found["own"] = sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
    return clip(optimizer)


def timed(*arguments):
    started, result = time.perf_counter(), update(*arguments)
    found["seconds"] = time.perf_counter() - started
    return result


clip, update, Optimizer.clip, Updater.update = Optimizer.clip, Updater.update, measure, timed


def main():
    n_gpus, flags = torch.cuda.device_count(), sys.argv[1:]
    shares_gpu = 0 < n_gpus < int(os.environ["LOCAL_WORLD_SIZE"])
    if n_gpus:
        torch.cuda.set_device(0 if shares_gpu else int(os.environ["LOCAL_RANK"]))
        flags += ["--device", f"cuda:{torch.cuda.current_device()}"]
    dist.init_process_group("nccl" if n_gpus and not shares_gpu else "gloo")
    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(first := [folder])
        if status := run(["pretrain", str(TEXT), "--out", f"{first[0]}/run", "--steps", "3", *flags]):
            sys.exit(status)
        dist.barrier()
    peak = torch.cuda.max_memory_allocated() if n_gpus else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"Process {dist.get_rank()}: {found['own'] / 1e9:.2f} GB of {found['whole'] / 1e9:.2f} GB of training state, "
        f"{found['own'] / found['whole']:.1%}; {peak / 1e9:.2f} GB at its peak; {found['seconds']:.2f} s a step\n",
        end="",
    )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
