"""A converted model beside its masked base in transformers, which needs a pass for each token.

    python benchmarks/inference/one_pass.py english answerdotai/ModernBERT-base

Both sides give the chain rule's probability, run in turns in one process, and search with the same beam. transformers
gets its passes in one batch, and computes logits at the targets alone. Ours includes tokenising.
"""

import argparse
import statistics
import time

import torch
import transformers

import permlm

SENTENCE = (
    "The old harbour was quiet that morning, and only a few small boats went out past the lighthouse before the wind "
    "rose and the first heavy clouds came over us."
)
BEFORE = (
    "The town library stands at the top of the hill, next to the school. It was built more than a century ago, and for "
    "many years it was the only place where people could read the newspapers. Last winter the roof began to leak, and"
)
AFTER = (
    " before the books were ruined. The council has now agreed to pay for the repairs, which will begin in the spring. "
    "Until then, readers can borrow books from a van that stops in the market square every Friday."
)
GAP, BEAM = 8, 16


class Peer:
    def __init__(self, name):
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = transformers.AutoModelForMaskedLM.from_pretrained(name, dtype=torch.float32).eval()

    def log_probs(self, rows, columns):
        def at_targets(_, __, output):
            output["last_hidden_state"] = output.last_hidden_state[range(len(rows)), columns]
            return output

        with torch.inference_mode(), self.model.base_model.register_forward_hook(at_targets):
            return self.model(rows).logits.log_softmax(-1)

    def score(self, text):
        ids = torch.tensor(self.tokenizer.encode(text))
        targets = torch.arange(1, len(ids) - 1)
        hidden = (torch.arange(len(ids)) >= targets[:, None]) & (torch.arange(len(ids)) < len(ids) - 1)
        return (
            self.log_probs(ids.where(~hidden, self.tokenizer.mask_token_id), targets)
            .gather(1, ids[targets, None])
            .sum()
        )

    def fill(self, before, after):
        rows, scores = (
            torch.tensor([self.tokenizer.encode(before + self.tokenizer.mask_token * GAP + after)]),
            torch.zeros(1),
        )
        for column in (rows[0] == self.tokenizer.mask_token_id).nonzero()[:, 0].tolist():
            totals = scores[:, None] + self.log_probs(rows, column)
            scores, best = totals.flatten().topk(BEAM)
            rows = rows[best // totals.shape[1]]
            rows[:, column] = best % totals.shape[1]
        return rows


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("base")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    lm, peer, gapped = permlm.load(args.model, device="cpu"), Peer(args.base), f"{BEFORE} <mask:{GAP}>{AFTER}"
    work = {
        f"score {len(SENTENCE.split())} words": (lambda: lm.score(SENTENCE), lambda: peer.score(SENTENCE)),
        f"fill {GAP} tokens among {len((BEFORE + AFTER).split())} words": (
            lambda: lm.fill(gapped, beam=BEAM),
            lambda: peer.fill(BEFORE, AFTER),
        ),
    }
    lm.fill("A <mask>."), peer.score("A warm-up.")
    for name, sides in work.items():
        rounds = [[seconds(side) for side in sides] for _ in range(args.rounds)]
        ours, theirs = (statistics.median(side) for side in zip(*rounds, strict=True))
        ratios = [peer / own for own, peer in rounds]
        spread = f"{statistics.median(ratios):.1f}× ({min(ratios):.1f}-{max(ratios):.1f})"
        print(f"{name}: {ours:.2f} s against {theirs:.2f} s, {spread}", flush=True)


if __name__ == "__main__":
    main()
