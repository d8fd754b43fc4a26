"""How well and how fast `correct` mends real people's errors.

    python benchmarks/inference/proofreading.py edits english {learners,spelling,web-clean}-test.jsonl
    python benchmarks/inference/proofreading.py edits harper {learners,spelling,web-clean}-test.jsonl
    python benchmarks/inference/proofreading.py sentences chinese chinese-test.jsonl sighan15.tsv law.tsv medical.tsv
    python benchmarks/inference/proofreading.py speed english web-clean-tune.jsonl

`edits` reads rows with a `text` and its `edits`. One of ours is right if, made alone, it gives the same text as one of
those, white space aside. `harper` needs harper-py, and takes the first suggestion of each finding.

`sentences` reads a text and its right form. F1 is twice the faulty sentences that are made exactly right, over the
faulty ones plus the changed ones. pycorrector's F1 counts only the changed clean ones among those that stay wrong.
"""

import argparse
import json
import statistics
import time

import permlm


def rows_of(path):
    lines = list(permlm.read_lines(path))
    if path.endswith(".tsv"):
        return [dict(zip(("text", "right"), line.split("\t"), strict=True)) for line in lines[1:]]
    return list(map(json.loads, lines))


def made(text, start, end, new):
    return "".join((text[:start] + new + text[end:]).split())


def harper_edits(texts):
    import harper

    linter = harper.Linter()
    for text in texts:
        lints = linter.lint(text, language=harper.Language.PLAINTEXT)
        mended = (linter.apply_suggestion(text, x, x.suggestions[0]) if x.suggestions else text for x in lints)
        yield ["".join(own.split()) for own in mended]


def edits(lm, path):
    rows = rows_of(path)
    texts = [row["text"] for row in rows]
    if lm is None:
        levels = {"Harper": list(harper_edits(texts))}
    else:
        found = lm.correct(texts)
        levels = {
            "edits": [[made(x.text, e.start, e.end, e.new) for e in x.edits] for x in found],
            "with suggestions": [[made(x.text, e.start, e.end, e.new) for e in x.edits + x.suggestions] for x in found],
        }
    truths = [{made(row["text"], **edit) for edit in row["edits"]} for row in rows]
    n_true = sum(len(row["edits"]) for row in rows)
    for level, ours in levels.items():
        line = f"{path}, {level}: {statistics.mean(map(bool, ours)):.1%} of {len(rows)} sentences touched"
        if n_true:
            # Edits that change only white space all give the same text, so a true one counts for no more than one.
            n_right, n_ours = sum(len(set(x) & y) for x, y in zip(ours, truths, strict=True)), sum(map(len, ours))
            line += f"; precision {n_right / n_ours:.3f}, recall {n_right / n_true:.3f}"
            line += f", F0.5 {1.25 * n_right / (n_ours + 0.25 * n_true):.3f}"
        print(line, flush=True)


def sentences(lm, path):
    rows = rows_of(path)
    found = [
        (x.text, row["right"], x.corrected) for row, x in zip(rows, lm.correct(x["text"] for x in rows), strict=True)
    ]
    mended = [ours == right for text, right, ours in found if text != right]
    resized = [ours == right for text, right, ours in found if len(text) != len(right)]
    alarms = [ours != text for text, right, ours in found if text == right]
    n_changed, hits = sum(ours != text for text, _, ours in found), sum(mended)
    line = f"{path}: F1 {2 * hits / (len(mended) + n_changed):.3f}"
    line += f", as pycorrector counts {2 * hits / (hits + len(mended) + sum(alarms)):.3f}"
    line += f"; mended {hits} of {len(mended)}, and {sum(resized)} of {len(resized)} of another length"
    print(f"{line}; changed {sum(alarms)} of {len(alarms)} clean sentences", flush=True)


def timed(work, *arguments):
    started = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - started


def speed(lm, path):
    """No sentence is used twice, but to show what a second check costs."""
    texts = [row["text"] for row in rows_of(path)]
    short = [text for text in texts if 19 <= len(text.split()) <= 21][:21]
    times = [(timed(lm.correct, x), timed(lm.hidden_states, lm.encode(x)), timed(lm.correct, x)) for x in short][1:]
    first, plain, again = map(statistics.median, zip(*times, strict=True))
    print(f"20 words: {first:.3f} s; a plain pass {plain:.3f} s; a second time {again:.4f} s", flush=True)
    rest = iter(text for text in texts if text not in short)
    for size in (1000, 10_000):
        document, n_words = "", 0
        for number, text in enumerate(rest, 1):
            document += text + (" " if number % 5 else "\n\n")
            if (n_words := n_words + len(text.split())) >= size:
                break
        first, again = timed(lm.correct, document), timed(lm.correct, document)
        print(f"{n_words:,} words: {first:.1f} s, {1000 * first / n_words:.1f} ms a word; a second time {again:.2f} s")


def main():
    measures = {measure.__name__: measure for measure in (edits, sentences, speed)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("model")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--precision", default="fp32")
    args = parser.parse_args()
    lm = None if args.model == "harper" else permlm.load(args.model, precision=args.precision)
    for path in args.data:
        measures[args.measure](lm, path)


if __name__ == "__main__":
    main()
