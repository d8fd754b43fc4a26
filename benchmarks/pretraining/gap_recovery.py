"""How often a gap of two or three tokens is restored exactly: jointly, and with each token chosen on its own.

python benchmarks/pretraining/gap_recovery.py runs/tiny valid.txt
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import permlm
from permlm.inference.filling.gaps import Gaps
from permlm.inference.filling.template import Template

CONTEXT = 20  # tokens on each side


def problems(tokenizer, lines, length, rng):
    """Texts with a gap of whole words, and what it hides. No letter touches the gap, or it would be spelled anew."""
    starts_word = ~tokenizer.spacing.suffix
    while True:
        line = lines[rng.integers(len(lines))]
        ids, offsets = tokenizer.tokenize(line)
        if len(ids) < 2 * CONTEXT + length:
            continue
        at = rng.integers(CONTEXT, len(ids) - CONTEXT - length + 1)
        whole_words = starts_word[ids[at]] and starts_word[ids[at + length]]
        if whole_words and tokenizer.special.unknown not in ids[at : at + length]:
            start, end = offsets[at][0], offsets[at + length - 1][1]
            before, after = line[offsets[at - CONTEXT][0] : start], line[end : offsets[at + length + CONTEXT - 1][1]]
            if not (before[-1].isalnum() or after[0].isalnum()):
                yield f"{before}<mask:{length}>{after}", ids[at : at + length]


def independent(lm, text, filling):
    """Each token's best choice while the others stay hidden: all targets share one rank."""
    ranks = torch.zeros(1, len(filling.ids), dtype=torch.long)
    ranks[0, filling.targets] = 1
    with torch.no_grad():
        states = lm.network(permlm.Batch(torch.tensor([filling.ids]), ranks, torch.tensor([filling.targets]))).query
        logits = lm.network.logits(states[0])
    gaps, length = Gaps(Template.parse(text), lm.tokenizer, len(text)), len(filling.targets)
    allowed = torch.from_numpy(np.stack([gaps.allowed(0, step, length) for step in range(length)]))
    return logits.masked_fill(~(allowed & torch.from_numpy(lm._engine.ordinary_V)), -torch.inf).argmax(1).tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--gaps", type=int, default=1000)
    args = parser.parse_args()
    lm, lines = permlm.load(args.model), args.text.read_text(encoding="utf-8").splitlines()
    for length in (2, 3):
        source, joint, apart = problems(lm.tokenizer, lines, length, np.random.default_rng(0)), 0, 0
        for _ in range(args.gaps):
            text, truth = next(source)
            best = lm.fill(text, top=1, beam=8)[0]
            joint += [best.ids[target] for target in best.targets] == truth
            apart += independent(lm, text, best) == truth
        print(f"{length} tokens: joint {joint / args.gaps:.1%}, independent {apart / args.gaps:.1%}", flush=True)


if __name__ == "__main__":
    main()
