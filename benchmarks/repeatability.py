"""Fine-tune in fresh processes, and count the different results. There should be one.

python benchmarks/repeatability.py tests/reference/tf-checkpoint sst2/dev.tsv [--runs 100]
"""

import argparse
import hashlib
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path


def final_state(model, data):
    with tempfile.TemporaryDirectory() as scratch:
        command = ["finetune", model, data, "--task", "classify", "--steps", "6", "--out", scratch]
        subprocess.run([sys.executable, "-m", "permlm", *command], check=True, capture_output=True)
        return hashlib.sha256(Path(scratch, "checkpoints/step-00000006/state.safetensors").read_bytes()).hexdigest()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--runs", type=int, default=100)
    args = parser.parse_args()
    counts = Counter(final_state(args.model, args.data) for _ in range(args.runs))
    for checksum, count in counts.most_common():
        print(f"{count} run(s) ended with weights and optimiser state {checksum[:16]}")
    sys.exit(len(counts) > 1)


if __name__ == "__main__":
    main()
