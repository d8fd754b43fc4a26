"""A pretrained run on text that it has not seen, beside the unigram loss of its training text.

python benchmarks/pretraining/pretraining_quality.py runs/tiny valid.txt [--problems en-8k.npz]
"""

import argparse
import re
from pathlib import Path

import numpy as np

import permlm
from permlm.text.store import TokenStore


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("text", type=Path)
    parser.add_argument("--problems", type=Path, help="an .npz with windows in `tokens` and their targets in `order`")
    args = parser.parse_args()
    lm, text = permlm.load(args.run), args.text.read_text(encoding="utf-8")
    counts = TokenStore.open(Path(f"{args.run.resolve()}.tokens", "data")).counts + 1.0
    unigram = -np.log(counts / counts.sum())

    def show(name, losses, ids):
        print(f"{name:52} {np.mean(losses):.3f} nats, unigram {unigram[ids].mean():.3f}, on {len(ids):,} tokens")

    def losses_of(ids, order):
        return -lm.log_probs(ids, order)[range(len(order)), np.asarray(ids)[order]].numpy()

    if args.problems:
        problems = np.load(args.problems)
        pairs = list(zip(problems["tokens"].astype(int), problems["order"].astype(int), strict=True))
        targets = np.concatenate([ids[order] for ids, order in pairs])
        show("fixed problems", np.concatenate([losses_of(*pair) for pair in pairs]), targets)

    sentences = [sentence.split() for sentence in re.split(r"(?<=\.)\s+(?=[A-Z])", text)]
    rows = [lm.tokenizer.encode(" ".join(words[:8])) for words in sentences if len(words) >= 8][:300]
    ids = np.concatenate(rows)
    one_gap = [losses_of(row, [index]) for row in rows for index in range(len(row))]
    show("eight words alone, each token as a gap", np.concatenate(one_gap), ids)
    show("eight words alone, left to right", np.concatenate([losses_of(x, list(range(len(x)))) for x in rows]), ids)

    paragraphs = [line for line in text.splitlines() if line][::4]
    losses = [-token.log_prob for score in lm.score(paragraphs, per_token=True) for token in score.tokens[:-1]]
    show("paragraphs, `score --method forward`", losses, np.concatenate(lm.tokenizer.encode_batch(paragraphs)))


if __name__ == "__main__":
    main()
