"""Kill each command that writes at random moments, run it again, and compare with an unbroken run (Linux only).

python benchmarks/robustness/kill_writers.py text.txt labelled.csv
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

from permlm.cli.main import run

COMMANDS = {
    "model": "pretrain TEXT --steps 12 --batch-size 4 --save-every 2 --log-every 1",
    "classifier": "finetune model LABELS --task classify --steps 12 --save-every 2 --max-examples 200",
    "store": "prepare TEXT",
    "vectors.npy": "embed model LABELS --per-token",
    "predictions.csv": "predict classifier LABELS",
    "exported": "export classifier --format transformers",
    "graph.onnx": "export classifier --format onnx",
    "order.svg": "explain ab",
}
TIMED = ("metrics.jsonl", "state.json", "loss.png", ".lock")  # which hold the clock, or nothing
CONTEXT = multiprocessing.get_context("forkserver")


def quietly(arguments):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os._exit(run(arguments))


def attempt(arguments, seconds=None):
    """The exit status; negative if it was killed."""
    (process := CONTEXT.Process(target=quietly, args=(arguments,))).start()
    process.join(seconds)
    process.kill()
    process.join()
    return process.exitcode


def contents(folder):
    files = {path.relative_to(folder): path for path in folder.rglob("*") if path.is_file()}
    found = {name: path.read_bytes() for name, path in files.items() if name.name not in TIMED}
    for name in (name for name in files if name.name == "metrics.jsonl"):
        found[name] = [json.loads(line) | {"seconds": 0} for line in files[name].read_text().splitlines()]
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("labelled", type=Path)
    parser.add_argument("--kills", type=int, default=10)
    args, rng = parser.parse_args(), random.Random(0)
    files = {"TEXT": args.text.resolve(), "LABELS": args.labelled.resolve()}
    CONTEXT.set_forkserver_preload(
        ["torch._dynamo", "matplotlib.figure", "onnxscript", "permlm.api", "permlm.cli.main"]
    )
    attempt(["--version"])
    with tempfile.TemporaryDirectory() as scratch:
        for out, command in COMMANDS.items():
            words = [str(files.get(word, word)) for word in command.split()]
            whole, broken = Path(scratch, f"whole-{out}"), Path(scratch, "broken")
            started = time.perf_counter()
            assert attempt([*words, "--out", str(whole / out)]) == 0, command
            seconds, files[out] = time.perf_counter() - started, whole / out
            n_killed = n_alike = 0
            for _ in range(args.kills):
                shutil.rmtree(broken, ignore_errors=True)
                arguments = [*words, "--out", str(broken / out)]
                n_killed += attempt(arguments, rng.uniform(0.1, 1) * seconds) < 0
                attempt(arguments)  # which is refused if the first had finished
                ours, theirs = contents(broken), contents(whole)
                n_alike += ours == theirs
                if ours != theirs:
                    print(
                        "  these differ:", [str(name) for name in ours | theirs if ours.get(name) != theirs.get(name)]
                    )
            print(f"{out:16} killed {n_killed} times of {args.kills}; {n_alike} ended as the unbroken run", flush=True)


if __name__ == "__main__":
    main()
