"""A decoder's scores beside those of minicons and of lm-evaluation-harness's transformers backend.

    pip install minicons lm-eval accelerate
    python benchmarks/inference/scoring_peers.py minicons distilbert/distilgpt2 blimp.jsonl
    python benchmarks/inference/scoring_peers.py context distilbert/distilgpt2 lambada.txt
    python benchmarks/inference/scoring_peers.py harness distilbert/distilgpt2 lambada.txt

minicons gets its texts sorted by length, and the fastest of three batch sizes counts. Both sides tokenise.
"""

import argparse
import json
import statistics
import time

import numpy as np
import torch

import permlm


def timed(work, *arguments):
    started = time.perf_counter()
    return work(*arguments), time.perf_counter() - started


def minicons(name, lines, count):
    from minicons.scorer import IncrementalLMScorer

    lm, peer = permlm.load(name, device="cpu"), IncrementalLMScorer(name, "cpu", dtype=torch.float32)
    texts = [json.loads(line)["sentence_good"] for line in lines[:: len(lines) // count][:count]]
    texts.sort(key=lambda text: len(lm.tokenizer.encode(text)))

    def theirs(size):
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        return [x for batch in batches for x in peer.sequence_score(batch, lambda x: x.sum().item(), bos_token=True)]

    lm.score(texts[:8]), theirs(32)
    size, ratios = min((16, 32, 64), key=lambda size: timed(theirs, size)[1]), []
    for _ in range(3):
        (ours, own), (expected, other) = timed(lm.score, texts), timed(theirs, size)
        ratios.append(other / own)
    difference = np.abs([x.log_prob for x in ours] - np.array(expected)).max()
    print(f"Largest difference over {len(texts)} texts: {difference:.1e}")
    print(f"{statistics.median(ratios):.2f}× ({min(ratios):.2f}-{max(ratios):.2f}) as fast as batches of {size}")


def context(name, lines, _):
    lm = permlm.load(name, device="cpu")
    start = lm.tokenizer.decode(lm.tokenizer.encode(" ".join(lines[:10]))[:200])
    texts = [" ".join(line.split()[:8]) for line in lines[10:60]]
    lm.score(texts[0], context=start)
    together, own = timed(lambda: lm.score(texts, context=start))
    apart, other = timed(lambda: [lm.score(text, context=start) for text in texts])
    difference = max(abs(x.log_prob - y.log_prob) for x, y in zip(together, apart, strict=True))
    print(f"50 continuations of 8 words: {own:.2f} s together, {other:.2f} s apart, {own / other:.3f} of the time")
    print(f"Largest difference: {difference:.1e}")


def harness(name, lines, count):
    import datasets
    import lm_eval
    from lm_eval.models.huggingface import HFLM

    from permlm.harness import HarnessModel

    task = {
        "task": "lambada",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_dict({"text": lines[:count]})},
        "test_split": "test",
        "output_type": "loglikelihood",
        "doc_to_text": "{{text.split(' ')[:-1]|join(' ')}}",
        "doc_to_target": "{{' '+text.split(' ')[-1]}}",
        "metric_list": [{"metric": "acc"}, {"metric": "perplexity"}],
    }
    for model in (HarnessModel(name, device="cpu"), HFLM(name, device="cpu", dtype="float32", batch_size=8)):
        found = lm_eval.simple_evaluate(model, tasks=[dict(task)], bootstrap_iters=0)["results"]["lambada"]
        print(f"{type(model).__name__}: accuracy {found['acc,none']:.3f}, perplexity {found['perplexity,none']:.3f}")


def main():
    measures = {measure.__name__: measure for measure in (minicons, context, harness)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--count", type=int, default=500, help="of texts")
    args = parser.parse_args()
    measures[args.measure](args.model, list(permlm.read_lines(args.data)), args.count)


if __name__ == "__main__":
    main()
