"""Gaps of unknown length in five-sentence stories: a few words, or the third sentence.

    python benchmarks/inference/open_gaps.py words english stories.jsonl --count 120
    python benchmarks/inference/open_gaps.py sentences english stories.jsonl --count 60
    python benchmarks/inference/open_gaps.py letters english stories.jsonl --count 100
    python benchmarks/inference/open_gaps.py several english stories.jsonl --count 40
    python benchmarks/inference/open_gaps.py times english stories.jsonl --count 5

Story n hides 1 + n % 3 neighbouring words of its third sentence, never the first, and no punctuation. A filling counts
only if it is exactly those words. ROUGE-1 is the F1 of lower-cased words, without stemming.

`letters` hides one word of five letters or more. `several` hides two runs of words, and compares the best filling with
that of a search over all 25 combinations of their lengths.
"""

import argparse
import json
import random
import re
import statistics
import time
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

import permlm
from permlm.inference.filling import problems
from permlm.merging import with_parts


def hidden_words(sentences, number):
    """The text before and after the gap, and the truth; or None if the sentence has no such run of words."""
    runs = re.finditer(rf"(?<= )(?=([A-Za-z]+(?: [A-Za-z]+){{{number % 3}}})(?![\w'-]))", sentences[2])
    if not (spans := [run.span(1) for run in runs]):
        return None
    start, end = random.Random(number).choice(spans)
    before, after = " ".join([*sentences[:2], sentences[2][:start]]), " ".join([sentences[2][end:], *sentences[3:]])
    return before, after, sentences[2][start:end]


def with_open_gaps(sentences, number, count):
    """The story with <mask:?> for `count` runs of one or two words, and those runs. A word stays between two gaps."""
    rng, story = random.Random(number), " ".join(sentences)
    longest = max(sentences, key=len)
    part = longest if number % 2 and count == 2 and len(longest.split()) > 7 else story
    runs = [re.finditer(rf"(?<= )(?=([a-z]+(?: [a-z]+){{{more}}})(?![\w'-]))", part) for more in (0, 1)]
    spans = [[story.index(part) + edge for edge in run.span(1)] for own in runs for run in own]
    while True:
        chosen = sorted(rng.sample(spans, count))
        if all(first[1] + 1 < second[0] for first, second in pairwise(chosen)):
            return with_parts(story, [(*span, "<mask:?>") for span in chosen]), [story[a:b] for a, b in chosen]


def words(lm, stories):
    hits = defaultdict(list)
    for before, after, truth in filter(None, (hidden_words(sentences, number) for number, sentences in stories)):
        found = [filling.fills for filling in lm.fill(f"{before}<mask:?>{after}")]
        hits["two or three words" if " " in truth else "one word"].append([truth] in found)
    for kind, own in sorted(hits.items()):
        print(f"{kind}: in the top five for {sum(own)} of {len(own)}, {statistics.mean(own):.1%}")


def letters(lm, stories):
    hits = defaultdict(list)
    for number, sentences in stories:
        story = " ".join(sentences)
        word = random.Random(number).choice(list(re.finditer(r"(?<= )[a-z]{5,}(?![\w'-])", story)))
        gaps = {"no letters": "<mask:?>", "first three": word[0][:3] + "<mask:?>"}
        for name, gap in gaps.items():
            hits[name].append(lm.fill(with_parts(story, [(*word.span(), gap)]))[0].text == story)
    for name, own in hits.items():
        print(f"{name}: the best filling is right for {sum(own)} of {len(own)}")


def several(lm, stories):
    texts = [with_open_gaps(sentences, number, 2)[0] for number, sentences in stories]
    found = [lm.fill(text)[0].text for text in texts]
    problems.FEWEST_COMBINATIONS = 25
    n_same = sum(lm.fill(text)[0].text == own for text, own in zip(texts, found, strict=True))
    print(f"The best filling is that of the exhaustive search for {n_same} of {len(texts)}")


def rouge(first, second):
    first, second = (Counter(re.findall(r"[a-z0-9]+", text.lower())) for text in (first, second))
    return 200 * (first & second).total() / (first.total() + second.total())


def sentences(lm, stories):
    rows = []
    for _, story in stories:
        fill = lm.fill(" ".join([*story[:2], "<mask:sentence>", *story[3:]]), 1)[0].fills[0]
        print(*story[:2], f"[{fill}]", *story[3:], flush=True)
        is_whole = bool(re.fullmatch(r"[A-Z][^.!?]* [^.!?]*[.!?]", fill))
        is_new = all(rouge(fill, other) < 80 for other in story[:2] + story[3:])
        lengths = len(fill.split()), len(story[2].split())
        rows.append((is_whole and is_new, *lengths, rouge(fill, story[2]), rouge(story[1], story[2])))
    good, length, true_length, ours, copied = map(statistics.mean, zip(*rows, strict=True))
    print(f"One new, whole sentence: {good:.1%}. Length: {length / true_length:.2f} of the true one.")
    print(f"ROUGE-1: {ours:.1f}, and {copied:.1f} for a copy of the second sentence.")


def times(lm, stories):
    found = defaultdict(list)
    lm.fill("A warm-up <mask:?>.")
    for number, story in stories:
        before, after, truth = hidden_words(story, 1)
        ids = lm.tokenizer.encode(before + truth + after)
        texts = {gap: before + gap + after for gap in ("<mask>", "<mask:3>", "<mask:?>")}
        texts["<mask:sentence>"] = " ".join([*story[:2], "<mask:sentence>", *story[3:]])
        texts |= {f"{count} open gaps": with_open_gaps(story, number, count)[0] for count in (2, 4)}
        for name, text in ({"plain pass": None} | texts).items():
            started = time.perf_counter()
            lm.fill(text) if text else lm.hidden_states(ids)
            found[name].append(time.perf_counter() - started)
    for name, seconds in found.items():
        passes = statistics.median(own / plain for own, plain in zip(seconds, found["plain pass"], strict=True))
        print(f"{name}: {statistics.median(seconds):.2f} s, {passes:.1f} passes")


def main():
    measures = {measure.__name__: measure for measure in (words, letters, several, sentences, times)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("stories", type=Path)
    parser.add_argument("--first", type=int, default=0, help="the defaults were chosen on the stories from 400 on")
    parser.add_argument("--count", type=int, default=60)
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    stories = [json.loads(line)["sentences"] for line in permlm.read_lines(args.stories)]
    lm = permlm.load(args.model, precision=args.precision)
    measures[args.measure](lm, list(enumerate(stories))[args.first : args.first + args.count])


if __name__ == "__main__":
    main()
