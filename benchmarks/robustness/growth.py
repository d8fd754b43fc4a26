"""How time and peak memory grow with the input. Each row runs in a process of its own (Linux only).

python benchmarks/robustness/growth.py runs/tiny texts/train-*.txt [--only long-text prepare load large]
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import permlm


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def timed(work):
    before, started = megabytes("VmRSS"), time.perf_counter()
    work()
    return f"{time.perf_counter() - started:7.2f} s, peak {megabytes('VmHWM'):,.0f} MB ({before:,.0f} before)"


def score(model, text):
    lm = permlm.load(model)
    lm.score(text[:2000])
    return timed(lambda: lm.score(text))


def prepare(model, corpus, out):
    permlm.load(model)
    return timed(lambda: permlm.prepare(corpus, out, tokenizer=model))


def load(small_model, model):
    permlm.load(small_model).hidden_states([9])
    return timed(lambda: permlm.load(model).hidden_states([9]))


def pretrain(store, out, options):
    return timed(lambda: permlm.pretrain(store, out, **options))


def show(name, function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        print(f"{name:44}{pool.submit(function, *arguments).result()}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--only", nargs="+", default=["long-text", "prepare", "load", "large"])
    args = parser.parse_args()
    text, tokenizer = (
        "\n".join(path.read_text(encoding="utf-8") for path in args.texts),
        permlm.load(args.model).tokenizer,
    )
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        if "long-text" in args.only:
            offsets = tokenizer.tokenize(text[:1_000_000]).offsets
            for length in (10_000, 100_000):
                show(f"score {length:,} tokens as one text", score, args.model, text[: offsets[length][0]])
        for copies in (1, 10) if "prepare" in args.only else ():
            (corpus := scratch / f"{copies}.txt").write_text(text * copies, encoding="utf-8")
            show(
                f"prepare {corpus.stat().st_size / 1e6:.0f} MB", prepare, args.model, corpus, scratch / f"store{copies}"
            )
            steps = 20 * copies
            show(
                f"pretrain on it for {steps} steps",
                pretrain,
                scratch / f"store{copies}",
                scratch / f"run{copies}",
                {"steps": steps},
            )
        if "load" in args.only:
            import transformers

            config = transformers.XLNetConfig(d_model=768, n_layer=12, n_head=12, d_inner=3072)
            transformers.XLNetLMHeadModel(config).save_pretrained(scratch / "base")
            size = (scratch / "base" / "model.safetensors").stat().st_size / 1e6
            show(f"load and run base, {size:.0f} MB of weights", load, args.model, scratch / "base")
        if "large" in args.only:
            (corpus := scratch / "large.txt").write_text(text[:4_000_000], encoding="utf-8")
            (valid := scratch / "valid.txt").write_text(text[-300:], encoding="utf-8")
            options = {"size": "large", "recipe": "paper", "batch_size": 2, "steps": 2, "valid": valid}
            show("large, 2 rows of 512, memory 384, 2 steps", pretrain, corpus, scratch / "large", options)


if __name__ == "__main__":
    main()
