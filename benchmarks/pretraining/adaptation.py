"""A BERT-family model before and after `pretrain --init`, on the same held-out span targets.

python benchmarks/pretraining/adaptation.py distilbert/distilbert-base-uncased runs/distilbert valid.txt
"""

import argparse
import tempfile
from dataclasses import replace
from pathlib import Path

import permlm
from permlm.data.corpus import Corpus
from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.start import converted
from permlm.pretraining.stream import Stream
from permlm.settings import CorpusOptions, PretrainOptions
from permlm.text.store import TokenStore
from permlm.training.world import World


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("original")
    parser.add_argument("adapted")
    parser.add_argument("text")
    parser.add_argument("--tokens", type=int, default=4096, help="about this many, in evenly spaced windows")
    args = parser.parse_args()
    original, adapted = permlm.load(args.original)._model, permlm.load(args.adapted)._model
    corpus = Corpus([args.text], CorpusOptions())
    with tempfile.TemporaryDirectory() as scratch:
        store = TokenStore.write(Path(scratch, "store"), corpus, corpus.name, adapted.tokenizer, "")

        def held_out(model):
            return HeldOut(model, Stream(store.tokens), adapted.pretraining.seq_len, args.tokens)

        untrained = converted(original, PretrainOptions()).place(original.network.device)
        untrained.pretraining = replace(original.pretraining, objective="plm")
        rows = {"independent masks": original, "as a permutation model": untrained, "adapted": adapted}
        for name, model in rows.items():
            results = held_out(model).measure(World())
            print(
                f"{name:24} {results['loss']:.3f} nats on {results['n_targets']} targets, 1 pass a window", flush=True
            )

        samples = held_out(adapted).samples(World())
        problems = [row for sample in samples for row in zip(sample.tokens, sample.ranks, strict=True)]
        requests = [ScoringRequest(tokens, ranks.argsort()[(ranks == 0).sum() :]) for tokens, ranks in problems]
        log_probs = [log_prob for _, _, part in Engine(original).score(enumerate(requests)) for log_prob in part]
        loss, passes = -sum(log_probs) / len(log_probs), len(log_probs) / len(problems)
        print(
            f"{'unmasked one at a time':24} {loss:.3f} nats on {len(log_probs)} targets, {passes:.1f} passes a window"
        )


if __name__ == "__main__":
    main()
