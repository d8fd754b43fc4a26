"""Make a model that comes with permlm: train adapters over its base, and store them in 16 bits in the package.

    python recipes/ready_model.py english corpus-en/train-0[01].txt novels/train.txt --minutes 80
    python recipes/ready_model.py chinese corpus-zh/train-*.txt --minutes 18

The same command resumes the run. `--init english` trains the present adapters further. The model's card, README.md,
is kept: measure the new model, and write its budget and figures there.
"""

import argparse
import json
from pathlib import Path

import permlm
from permlm.formats.tensors import read_tensors, write_tensors

BASES = {"english": "answerdotai/ModernBERT-base", "chinese": "google-bert/bert-base-chinese"}
OPTIONS = {"lora": 16, "batch_size": 5, "micro_batch": 5, "precision": "bf16", "dropout": 0, "optimizer": "muon"}


def pack(run, folder):
    """Without the tokenizer, which is the base's, and without the checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    halves = {name: weight.half() for name, weight in read_tensors(run / "adapter.safetensors").items()}
    write_tensors(folder / "adapter.safetensors", halves, checked=True)
    description = json.loads((run / "permlm.json").read_text(encoding="utf-8"))
    (folder / "permlm.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=BASES)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--init")
    parser.add_argument("--run", type=Path, help="default: runs/NAME")
    args = parser.parse_args()
    run = args.run or Path("runs", args.name)
    permlm.pretrain(args.corpus, run, init=args.init or BASES[args.name], minutes=args.minutes, **OPTIONS)
    pack(run, Path(__file__).parent.parent / "src" / "permlm" / "ready" / args.name)


if __name__ == "__main__":
    main()
