"""How well and how fast `correct` mends spelling.

    python benchmarks/inference/spelling.py sentences chinese sighan15.tsv law.tsv medical.tsv
    python benchmarks/inference/spelling.py speed chinese sighan15.tsv law.tsv medical.tsv
    python benchmarks/inference/spelling.py synthetic english stories.jsonl

`sentences` reads columns `typed` and `right`, and counts as pycorrector does: a faulty sentence made exactly right is a
hit, any other faulty one a miss, and a changed clean one a false alarm.

`synthetic` takes one sentence of each story and spoils a word in two of three: by a slip of one letter, or by another
real word. It needs pyspellchecker, which gets every word but the capitalised ones inside a sentence.
"""

import argparse
import json
import random
import re
import string
import time
from collections import Counter

import permlm

MIXED_UP = "their there|to too|than then|of off|were where|lose loose|from form|quite quiet|now know|here hear|an and"
OTHER_WORD = {a: b for pair in map(str.split, MIXED_UP.split("|")) for a, b in (pair, pair[::-1])}


def table(path):
    return [line.split("\t") for line in permlm.read_lines(path)][1:]


def sentences(lm, args):
    for path in args.data:
        rows = table(path)[: args.count]
        found = zip(rows, lm.correct([typed for typed, _ in rows]), strict=True)
        counts = Counter((typed != right, x.corrected == right) for (typed, right), x in found)
        hits, misses, alarms, kept = counts[True, True], counts[True, False], counts[False, False], counts[False, True]
        print(
            f"{path}: F1 {2 * hits / (2 * hits + misses + alarms):.3f}, recall {hits / (hits + misses):.3f}, ", end=""
        )
        print(f"{alarms} of {alarms + kept} clean sentences changed", flush=True)


def speed(lm, args):
    """Against `score --method pseudo`, which hides each token in turn, in batches."""
    for path in args.data:
        texts, seconds = [typed for typed, _ in table(path)[: args.count or 24]], []
        lm.correct(texts[0])
        for work in (lm.correct, lambda texts: lm.score(texts, "pseudo")):
            started = time.perf_counter()
            work(texts)
            seconds.append(time.perf_counter() - started)
        print(f"{path}: {seconds[0] / len(texts):.2f} s a sentence, {seconds[1] / seconds[0]:.1f}× as fast", flush=True)


def slipped(word, rng):
    at, letter = rng.randrange(1, len(word) - 1), rng.choice(string.ascii_lowercase)
    start, own, end = word[:at], word[at], word[at + 1 :]
    slips = [start + end, start + letter + own + end, start + letter + end, start + end[0] + own + end[1:]]
    return rng.choice([slip for slip in slips if slip != word])


def spoiled(sentence, number):
    """The words and what lies between them, as typed and as meant."""
    rng, right = random.Random(number), re.split(r"([\w'’-]+)", sentence)
    typed, is_slip = list(right), number % 3 == 1
    places = [at for at, x in enumerate(right) if (re.fullmatch("[a-z]{4,}", x) if is_slip else x in OTHER_WORD)]
    if number % 3 and places:
        at = rng.choice(places)
        typed[at] = slipped(right[at], rng) if is_slip else OTHER_WORD[right[at]]
    return typed, right, "slips" if is_slip else "real words"


def synthetic(lm, args):
    from spellchecker import SpellChecker

    dictionary = SpellChecker()

    def looked_up(parts):
        def mended(at, word):
            is_asked = re.fullmatch("[A-Z]?[a-z]+" if at == 1 else "[a-z]+", word) and word not in dictionary
            new = (is_asked and dictionary.correction(word)) or word
            return new.capitalize() if word.istitle() and new != word else new

        return [mended(at, word) for at, word in enumerate(parts)]

    def corrected(parts):
        new, starts = list(parts), {len("".join(parts[:at])): at for at in range(len(parts))}
        for edit in lm.correct("".join(parts)).edits:
            new[starts.get(edit.start, 0)] = edit.new or "(removed)"
        return new

    stories = list(enumerate(json.loads(line)["sentences"] for line in permlm.read_lines(args.data[0])))
    rows = [spoiled(story[number % 5], number) for number, story in stories[args.first :][: args.count or 400]]
    for name, mend in (("permlm", corrected), ("pyspellchecker", looked_up)):
        counts = Counter()
        for typed, right, kind in rows:
            for old, meant, new in zip(typed, right, mend(typed), strict=True):
                counts.update({"edits": new != old, kind: old != meant, f"mended {kind}": old != meant == new})
        precision = (counts["mended slips"] + counts["mended real words"]) / counts["edits"]
        recalls = (f"{kind} {counts[f'mended {kind}']} of {counts[kind]}" for kind in ("slips", "real words"))
        print(f"{name}: precision {precision:.3f} over {counts['edits']} edits; mended", *recalls)


def main():
    measures = {measure.__name__: measure for measure in (sentences, speed, synthetic)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--first", type=int, default=0, help="the costs were chosen on the stories from 400 on")
    parser.add_argument("--count", type=int, help="of sentences from each file")
    args = parser.parse_args()
    measures[args.measure](permlm.load(args.model), args)


if __name__ == "__main__":
    main()
