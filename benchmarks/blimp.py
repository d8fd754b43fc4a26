"""Accuracy on BLiMP's minimal pairs: how often the grammatical sentence scores higher.

python benchmarks/blimp.py runs/tiny blimp.jsonl
python benchmarks/blimp.py distilbert/distilgpt2 blimp.jsonl --methods forward
"""

import argparse
import json
from pathlib import Path

import numpy as np

import permlm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--methods", nargs="+", default=["forward", "backward", "random", "pseudo"])
    parser.add_argument("--orders", type=int, default=4)
    parser.add_argument("--every", type=int, default=1, help="use only every n-th pair")
    args = parser.parse_args()
    pairs = [json.loads(line) for line in args.pairs.read_text(encoding="utf-8").splitlines()][:: args.every]
    texts = [pair[key] for pair in pairs for key in ("sentence_good", "sentence_bad")]
    lm = permlm.load(args.model)
    for method in args.methods:
        scores = np.array([x.log_prob for x in lm.score(texts, method, orders=args.orders)])
        print(f"{method:9} {np.mean(scores[::2] > scores[1::2]):.1%} of {len(pairs):,} pairs", flush=True)


if __name__ == "__main__":
    main()
