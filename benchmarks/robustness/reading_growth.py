"""Processor time and peak memory for awkward inputs, and for ten times as much. Linux only.

python benchmarks/robustness/reading_growth.py MODEL CLASSIFIER
"""

import argparse
import gzip
import multiprocessing
import os
import tempfile
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from growth import megabytes

import permlm
from permlm.data.texts import input_texts
from permlm.settings import DataOptions, ReadOptions
from permlm.tasks.common.registry import TASKS, read_examples


def read(path, *_):
    deque(input_texts(path, ReadOptions(), None), 0)


def train_on(task):
    return lambda path, *_: read_examples(TASKS[task], path, DataOptions(), None)


def wide(n):
    header, cells = (",".join(f"{prefix}{i}" for i in range(2000 * n)) for prefix in ("c", ""))
    return f"text,label,{header}\n" + f"a b,0,{cells}\nc d,1,{cells}\n" * 20


WORK = {  # the file's name, its content at n times the size, and what is done with it
    "A table of 2,000 columns": ("a.csv", wide, train_on("classify")),
    "A CSV of 30,000 rows": ("a.csv", lambda n: "id,text\n" + '7,"one, two"\n' * 30_000 * n, read),
    "CoNLL, 30,000 words with no empty line": ("a.conll", lambda n: "Ada B-P\nleft O\n" * 15_000 * n, train_on("tag")),
    "A gzip of 200,000 newlines, as a CSV": ("a.csv.gz", lambda n: "text\na" + "\n" * 200_000 * n, read),
    "The same, as plain text": ("a.txt.gz", lambda n: "\n" * 200_000 * n, read),
    "predict --out, 3,000 rows": (
        "a.csv",
        lambda n: "text,notes\n" + f"a cat,{'7' * 1000}\n" * 3000 * n,
        lambda path, _, tuned: permlm.write_predictions(tuned.predict_file(path), path.with_name("out.csv")),
    ),
    "Stream 500 tokens": (
        "n.txt",
        lambda n: str(500 * n),
        lambda path, lm, _: deque(lm.stream("The", n := int(path.read_text()), min_tokens=n, seed=1), 0),
    ),
    "fill in a text of 2 MB": (
        "a.txt",
        lambda n: "<mask>".join(["The cat drinks milk. " * 50_000 * n] * 2),
        lambda path, lm, _: lm.fill(path.read_text()),
    ),
}


def measure(name, path, models):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    loaded = [permlm.load(model) for model in models]
    started = time.process_time()
    WORK[name][2](path, *loaded)
    return time.process_time() - started, megabytes("VmHWM")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs=2)
    models, context = parser.parse_args().models, multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["permlm.api"])
    for name, (file, content, _) in WORK.items():
        results = []
        for size in (1, 10):
            with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(1, context) as pool:
                data = content(size).encode()
                (path := Path(scratch, file)).write_bytes(gzip.compress(data) if file.endswith(".gz") else data)
                results.append(pool.submit(measure, name, path, models).result())
        (short, low), (long, high) = results
        print(f"{name:40} {short:.2f} s, {long:.2f} s ({long / short:.1f}×); {low:.0f} MB, {high:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
