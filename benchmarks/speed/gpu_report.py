"""Run the GPU tests and benchmarks, and write a report to send to the project. It takes under 10 minutes.

    make gpu-report

Each part has a time limit. One that fails or runs out of time is reported as such, and the others still run.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]
SPEED = "benchmarks/speed/speed.py --device cuda --precision bf16 --rounds 3"
TORCHRUN = "-m torch.distributed.run --standalone --nproc-per-node {processes}"
PARTS = [  # a title, seconds, and Python's arguments
    ("Tests", 130, "-m pytest -q -p no:cacheprovider tests/test_gpu.py"),
    ("Without --compile", 80, f"{SPEED} --only {{step}} generate-64 encode-8x128"),
    ("With --compile", 120, f"{SPEED} --compile --only {{step}} generate-64"),
    ("Both sides compiled", 130, f"{SPEED} --compile --compile-peer --only {{step}}"),
    ("Sharded", 90, f"{TORCHRUN} benchmarks/pretraining/sharding.py --shard --size base --seq-len 128 --batch-size 64"),
]


def output_of(arguments, seconds):
    command, how = [sys.executable, "-u", *arguments.split()], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        done = subprocess.run(command, cwd=ROOT, timeout=seconds, check=False, **how)
        output, ending = done.stdout, f"Exit status {done.returncode}"
    except subprocess.TimeoutExpired as stopped:
        output, ending = stopped.stdout or b"", f"Stopped at its limit of {seconds} seconds"
    return f"{output.decode(errors='replace')[-8000:]}\n{ending}".replace(os.path.expanduser("~"), "~")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("gpu-report.md"))
    out = parser.parse_args().out
    if out.exists() or not torch.cuda.is_available():
        parser.error(f"{out} exists; give another --out" if out.exists() else "PyTorch finds no CUDA device")
    gpu = torch.cuda.get_device_properties()
    step = "base-step-16" if gpu.total_memory > 60e9 else "base-step"
    report = (
        f"# {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB\n\ntorch {torch.__version__}, CUDA {torch.version.cuda}\n"
    )
    for title, seconds, arguments in PARTS:
        print(f"{title}…", flush=True)
        own = arguments.format(step=step, processes=max(2, torch.cuda.device_count()))
        report += f"\n## {title}\n\n```text\n$ python {own}\n{output_of(own, seconds)}\n```\n"
        out.write_text(report, encoding="utf-8")
    print(f"Wrote {out}")


if __name__ == "__main__":
    main()
