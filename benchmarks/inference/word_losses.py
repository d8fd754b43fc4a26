"""Losses in nats a word, so that models with different tokenizers can be compared.

    python benchmarks/inference/word_losses.py MODEL --passages words.jsonl --stories stories.jsonl

A passage has `text`, and `hidden`: indices into its words. Its gaps are scored jointly, from left to right, given all
other words. The first 24 words of the first 32 passages are also scored from the start token, with no end token.
A story has `sentences`. Each of the first 40 gets one gap of three words, and is scored whole from left to right.
A masked model fills a gap one mask at a time. A decoder reads only the left side of one.
"""

import argparse
import json
import random
from pathlib import Path

import numpy as np

import permlm
from permlm.engine.abilities import Abilities
from permlm.engine.engine import Engine
from permlm.engine.requests import ScoringRequest


def request(model, words, hidden, closed):
    text, before = " ".join(words), Abilities.of(model).opening
    ids, offsets = model.tokenizer.tokenize(text)
    owners = [text.count(" ", 0, max(end, start + 1)) for start, end in offsets]
    targets = [len(before) + index for index, word in enumerate(owners) if word in hidden]
    return ScoringRequest(np.array(before + ids + (Abilities.of(model).closing if closed else [])), np.array(targets))


def loss(model, problems, closed):
    requests = [request(model, words, hidden, closed) for words, hidden in problems]
    asked = (
        requests if model.objective.sees_right else [ScoringRequest(x.ids, np.arange(1, len(x.ids))) for x in requests]
    )
    found = Engine(model).score(enumerate(asked))
    total = sum(log_probs[np.isin(targets, requests[number].order)].sum() for number, targets, log_probs in found)
    return -total / sum(len(hidden) for _, hidden in problems)


def rows(path):
    return [json.loads(line) for line in Path(path).read_text(encoding="utf-8").splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--passages", required=True)
    parser.add_argument("--stories")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    model, rng = permlm.load(args.model, precision=args.precision)._model, random.Random(0)
    passages = [(row["text"].split(" "), set(row["hidden"])) for row in rows(args.passages)]
    stories = [" ".join(row["sentences"]).split() for row in (rows(args.stories)[:40] if args.stories else [])]
    cuts = [rng.randrange(2, len(words) - 5) for words in stories]
    measures = {
        "passages, gaps": (passages, True),
        "passages, left to right": ([(words[:24], range(24)) for words, _ in passages[:32]], False),
        "stories, gaps": ([(words, range(cut, cut + 3)) for words, cut in zip(stories, cuts, strict=True)], True),
        "stories, left to right": ([(words, range(len(words))) for words in stories], False),
    }
    for name, (problems, closed) in measures.items():
        if problems and (closed or model.objective.autoregressive):
            print(f"{name}: {loss(model, problems, closed):.3f}", flush=True)


if __name__ == "__main__":
    main()
