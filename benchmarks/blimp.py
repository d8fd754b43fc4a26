"""Accuracy on BLiMP's minimal pairs: how often the grammatical sentence scores higher.

python benchmarks/blimp.py runs/tiny blimp.jsonl
python benchmarks/blimp.py distilbert/distilgpt2 blimp.jsonl --transformers
"""

import argparse
import json
from pathlib import Path

import numpy as np
import torch

import permlm


def causal_scores(name, texts):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name).eval()
    rows = [[tokenizer.bos_token_id, *ids] for ids in tokenizer(texts)["input_ids"]]
    scores, lengths = np.zeros(len(rows)), np.array([len(row) for row in rows])
    for length in set(lengths):
        same = np.flatnonzero(lengths == length)
        for chosen in np.array_split(same, len(same) // 64 + 1):
            ids = torch.tensor([rows[index] for index in chosen])
            with torch.no_grad():
                log_probs = model(ids[:, :-1]).logits.log_softmax(-1)
            scores[chosen] = log_probs.gather(2, ids[:, 1:, None]).sum((1, 2)).numpy()
    return scores


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("pairs", type=Path)
    parser.add_argument("--methods", nargs="+", default=["forward", "backward", "random", "pseudo"])
    parser.add_argument("--orders", type=int, default=4)
    parser.add_argument("--every", type=int, default=1, help="use only every n-th pair")
    parser.add_argument("--transformers", action="store_true", help="a left-to-right model, run by transformers")
    args = parser.parse_args()
    pairs = [json.loads(line) for line in args.pairs.read_text(encoding="utf-8").splitlines()][:: args.every]
    texts = [pair[key] for pair in pairs for key in ("sentence_good", "sentence_bad")]
    for method in ["forward"] if args.transformers else args.methods:
        if args.transformers:
            scores = causal_scores(args.model, texts)
        else:
            scores = np.array([x.log_prob for x in permlm.load(args.model).score(texts, method, orders=args.orders)])
        print(f"{method:9} {np.mean(scores[::2] > scores[1::2]):.1%} of {len(pairs):,} pairs", flush=True)


if __name__ == "__main__":
    main()
