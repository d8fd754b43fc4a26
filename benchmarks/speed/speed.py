"""permlm beside its peers: the same shapes, threads and precision, in turns, in one run.

    python benchmarks/speed/speed.py [--quick] [--device cuda --precision bf16] [--only small-step scoring]

A row whose peer is not installed is left out, with a notice. sentence-transformers, ctranslate2 and gguf come from pip,
and llama-bench with llama.cpp.

Fine-tuning takes its lengths from --sentences (SST-2's train.tsv) under --tokenizer; without them, from a like
distribution. The share is of the rate of one large matrix product, timed beside each round.
"""

import argparse
import gc
import math
import platform
import re
import shutil
import statistics
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pretrained_workloads as pretrained
import torch
import transformers
import workloads
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from permlm.engine import allocator
from permlm.kernels.cpu.native import library
from permlm.model.objectives import Plm
from permlm.pretraining.recipes import Recipe
from permlm.settings import LoadOptions

BASE_STEP = partial(workloads.training_step, size="base", vocab_size=32_000, seq_len=512, mem_len=384)
WORK = {
    "small-step": partial(workloads.training_step, size="small", vocab_size=8000, rows=8, seq_len=256, mem_len=128),
    "base-step": partial(BASE_STEP, rows=2),
    "base-step-16": partial(BASE_STEP, rows=16),
    "encode-2x512": partial(workloads.encoding, rows=2, length=512),
    "encode-8x128": partial(workloads.encoding, rows=8, length=128),
    "encode-1x16": partial(workloads.encoding, rows=1, length=16),
    "finetune-shuffled": partial(workloads.finetuning, sort_theirs=False),
    "finetune-sorted": partial(workloads.finetuning, sort_theirs=True),
    "generate-32": partial(workloads.generation, n_tokens=32),
    "generate-64": partial(workloads.generation, n_tokens=64),
    "scoring": partial(workloads.scoring, rows=32, length=64),
    "batches-fast": partial(workloads.batch_making, recipe=Recipe(Plm(), 128, 1 / 2, run_share=0.25), rows=64),
    "batches-paper": partial(
        workloads.batch_making, recipe=Recipe(Plm(), 512, 1 / 6, True, 384, 256, True, True), rows=16
    ),
}
ON_CPU = {
    "generate-int8": partial(workloads.generation, n_tokens=32, precision="int8"),
    "fill-mask": pretrained.mask_filling,
    "minilm": pretrained.sentence_embedding,
    **{f"bert-{x}": partial(pretrained.bert_encoding, precision=x) for x in ("fp32", "bf16", "int8")},
    **{f"smollm-{x}": partial(pretrained.decoder_generation, precision=x) for x in ("fp32", "bf16", "int8")},
    **{f"ctranslate2-{x}": partial(pretrained.ctranslate2_generation, precision=x) for x in ("fp32", "int8")},
    **{f"llama.cpp-{x}": partial(pretrained.llama_cpp_generation, precision=x) for x in ("fp32", "int8")},
}
WORK |= ON_CPU
GPU_ONLY = ["base-step-16"]  # transformers needs 40 GB for it
NOT_QUICK = ["base-step-16", "finetune-shuffled", "finetune-sorted", "generate-64", "scoring", *ON_CPU]
SHORTEST_TIMING = 0.5  # seconds; quicker work is repeated


def seconds(work, device, repeats=1):
    started = time.perf_counter()
    for _ in range(repeats):
        if isinstance(result := work(), workloads.Seconds):
            return result
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return (time.perf_counter() - started) / repeats


def matrix_rate(device, dtype):
    size = 2048 if device.type == "cpu" else 8192
    left, right, product = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    return 2 * size**3 / min(seconds(lambda: torch.mm(left, right, out=product), device) for _ in range(4))


class NewStorages(TorchDispatchMode):
    """Notes the storage of every tensor that is made, without keeping it alive."""

    def __init__(self):
        super().__init__()
        self.sizes = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        given = [] if func is torch.ops.aten.lift_fresh.default else self.storages((args, kwargs))
        self.sizes |= {storage: size for storage, size in self.storages(result).items() if storage not in given}
        return result

    @staticmethod
    def storages(values):
        found = [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, torch.Tensor)]
        return {StorageWeakRef(storage): storage.nbytes() for storage in found}


def bytes_kept(forward):
    """All that a forward pass makes, and that lives for as long as its loss does."""
    # The compiled kernels stand aside for any such mode, but their tensors come from PyTorch, so this one sees them.
    with NewStorages() as made, mock.patch.object(library, "is_in_torch_dispatch_mode", return_value=False):
        loss = forward()
    kept = sum(size for storage, size in made.sizes.items() if not storage.expired())
    del loss
    return kept


def spread(values, unit=""):
    return f"{statistics.median(values):#.3g}{unit} ({min(values):#.3g}-{max(values):#.3g})"


def show(*cells):
    print("".join(f"{cell:{width}}" for cell, width in zip(cells, (19, 28, 28, 20, 24, 1), strict=False)), flush=True)


def compare(name, work, device, dtype, n_rounds):
    sides = work.ours, work.theirs
    for _ in range(1 if device.type == "cpu" else 5):
        repeats = [math.ceil(SHORTEST_TIMING / seconds(side, device)) for side in sides]
    rounds = [
        (seconds(work.ours, device, repeats[0]), seconds(work.theirs, device, repeats[1]), matrix_rate(device, dtype))
        for _ in range(n_rounds)
    ]
    ours, theirs, rates = zip(*rounds, strict=True)
    rate, ratios = statistics.median(rates), [peer / own for own, peer, _ in rounds]
    share = f"{work.flops / statistics.median(ours) / rate:.0%} of {rate / 1e9:,.0f} GFLOP/s"
    show(name, spread(ours, " s"), spread(theirs, " s"), spread(ratios, "×"), share, work.peer)
    if work.note:
        print(f"  {work.note}")
    if work.forwards:
        own, peer = (bytes_kept(forward) / 1e9 for forward in work.forwards)
        show("  activations", f"{own:.2f} GB", f"{peer:.2f} GB", f"{peer / own:.2f}×")
    work.close()


def lacking(name):
    """What a row needs and does not find here."""
    package = {"minilm": "sentence_transformers", "ctranslate2": "ctranslate2", "llama.cpp": "gguf"}.get(
        name.split("-")[0]
    )
    if package and not find_spec(package):
        return package
    if name.startswith("llama.cpp") and not shutil.which("llama-bench"):
        return "llama-bench"
    return "a processor with bf16 instructions" if name == "bert-bf16" and not library.has_bf16() else None


def processor():
    info = Path("/proc/cpuinfo")
    fields = dict(
        re.findall(r"^(model name|cpu family)\s*: (.*)", info.read_text() if info.exists() else "", re.MULTILINE)
    )
    name = f"{fields['model name']} (family {fields['cpu family']})" if len(fields) == 2 else platform.processor()
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def time_help():
    command = partial(subprocess.run, [sys.executable, "-m", "permlm", "--help"], capture_output=True, check=True)
    show("help", spread([seconds(command, torch.device("cpu")) for _ in range(9)], " s"))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--quick", action="store_true", help="two rounds, without the longest rows")
    parser.add_argument("--rounds", type=int, choices=range(1, 50), metavar="N")
    parser.add_argument("--only", nargs="+", choices=[*WORK, "help"])
    parser.add_argument("--stock-allocator", action="store_true", help="neither side gets permlm's malloc setting")
    parser.add_argument("--compile", action="store_true", help="our training steps and generation")
    parser.add_argument("--compile-peer", action="store_true", help="transformers' layers, in training steps")
    parser.add_argument("--sentences")
    parser.add_argument("--tokenizer")
    args = parser.parse_args()
    if bool(args.sentences) != bool(args.tokenizer):
        parser.error("--sentences and --tokenizer go together")
    if args.stock_allocator:
        mock.patch.object(allocator, "_glibc", return_value=None).start()
    left_out = (
        NOT_QUICK * args.quick + GPU_ONLY * (args.device.type != "cuda") + [*ON_CPU] * (args.device.type != "cpu")
    )
    n_rounds, dtype = args.rounds or (2 if args.quick else 5), {"fp32": torch.float32, "bf16": torch.bfloat16}
    setting = workloads.Setting(
        LoadOptions(device=args.device, precision=args.precision, compile=args.compile),
        args.sentences,
        args.tokenizer,
        args.compile_peer,
    )

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    where = torch.cuda.get_device_name() if args.device.type == "cuda" else processor()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {where}, {args.precision}")
    if args.device.type == "cpu":
        print(f"permlm's compiled kernels: {Path(library.LIBRARY._name).name if library.LIBRARY else 'not in use'}")
    print(f"Medians of {n_rounds} rounds after a warm-up, with their range\n")
    show("", "permlm", "peer", "ratio", "share of peak FLOP/s")
    for name in args.only or [name for name in [*WORK, "help"] if name not in left_out]:
        if name == "help":
            time_help()
        elif needed := lacking(name):
            show(name, f"left out: it needs {needed}")
        else:
            compare(name, WORK[name](setting), args.device, dtype[args.precision], n_rounds)
            gc.collect()


if __name__ == "__main__":
    main()
