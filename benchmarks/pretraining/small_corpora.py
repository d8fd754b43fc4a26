"""The default run on the first bytes of a text, beside the unigram loss.

python benchmarks/pretraining/small_corpora.py en.txt zh.txt --kilobytes 20 60 180
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import permlm


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--kilobytes", type=int, nargs="+", default=[20, 60, 180])
    args = parser.parse_args()
    for path in args.texts:
        for size in args.kilobytes:
            with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
                text = path.read_bytes()[: 1000 * size].decode(errors="ignore")
                (corpus := Path(scratch, "text.txt")).write_text(text, encoding="utf-8")
                lm = permlm.pretrain(corpus, Path(scratch, "run"))
            print(f"{path}, {size} kB, {len(text):,} characters, {lm.tokenizer.vocab_size:,} pieces:", end=" ")
            print(lm._model.card["results"], flush=True)


if __name__ == "__main__":
    main()
