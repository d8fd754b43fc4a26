"""Kill one run many times at random moments, and compare its end with that of an unbroken run.

python benchmarks/survive_kills.py text.txt --kills 50
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def logged(run):
    path = run / "metrics.jsonl"
    return path.read_text().split("\n")[:-1] if path.exists() else []


def outcome(run):
    rows = [json.loads(line) | {"seconds": 0} for line in logged(run)]
    return max(run.glob("checkpoints/step-*/state.safetensors")).read_bytes(), rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--kills", type=int, default=50)
    args = parser.parse_args()
    rng, steps, n_killed, n_in_a_save = random.Random(0), 8 * args.kills, 0, 0
    flags = f"--recipe paper --seq-len 32 --batch-size 4 --vocab-size 500 --steps {steps} --save-every 2 --log-every 1"
    command = [sys.executable, "-m", "permlm", "pretrain", args.text, *flags.split(), "--out"]
    with tempfile.TemporaryDirectory() as scratch:
        whole, broken = Path(scratch, "whole"), Path(scratch, "broken")
        subprocess.run([*command, whole], check=True, capture_output=True)
        for _ in range(args.kills):
            reached = len(logged(broken))
            with subprocess.Popen([*command, broken], stderr=subprocess.DEVNULL) as process:
                while process.poll() is None and len(logged(broken)) <= reached:
                    time.sleep(0.02)
                time.sleep(rng.uniform(0, 0.2))
                process.kill()
            n_killed += process.returncode < 0
            n_in_a_save += any(broken.rglob(".*.partial"))
        subprocess.run([*command, broken], check=True, capture_output=True)
        same = outcome(broken) == outcome(whole)
    print(f"{n_killed} kills in {steps} steps, {n_in_a_save} of them while a file was being written")
    print(f"weights, optimiser, memory and metrics are {'bit for bit the same' if same else 'DIFFERENT'}")
    sys.exit(not same)


if __name__ == "__main__":
    main()
