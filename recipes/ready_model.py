"""Make a model like those that come with permlm: train adapters over its base, and store them in the package.

    python recipes/ready_model.py english corpus-en/train-*.txt novels/train.txt
    python recipes/ready_model.py chinese corpus-zh/train-*.txt

By default a run takes half as many steps as the shipped model did, which is still hours on a CPU. The same command
resumes it, and `torchrun` spreads it over several processes. For `chinese`, run recipes/finish_chinese.py afterwards.

The new adapters replace those in src/permlm/ready/NAME. Measure them, and rewrite the README.md there.
"""

import argparse
import os
import shutil
from pathlib import Path

import permlm
from permlm.formats.tensors import read_tensors, write_tensors

PACKAGE = Path(__file__).parent.parent / "src" / "permlm" / "ready"
COMMON = {
    "lora": 16,
    "seq_len": 128,
    "batch_size": 20,
    "micro_batch": 10,
    "optimizer": "muon",
    "lr": 2e-3,
    "weight_decay": 0.2,
    "dropout": 0,
}
MODELS = {
    "english": {
        "init": "answerdotai/ModernBERT-base",
        "teacher": "HuggingFaceTB/SmolLM2-135M",
        "teacher_share": 0.8,
        "gap_share": 0.15,
        "steps": 1200,
    },
    "chinese": {"init": "google-bert/bert-base-chinese", "teacher_share": 0.5, "gap_share": 0.8, "steps": 450},
}


def pack(run, folder):
    """The adapters in 16 bits, without the checkpoints, and without the tokenizer, which is the base's."""
    weights = read_tensors(run / "adapter.safetensors")
    write_tensors(folder / "adapter.safetensors", {name: x.half() for name, x in weights.items()}, checked=True)
    shutil.copyfile(run / "permlm.json", folder / "permlm.json")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=MODELS)
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--steps", type=int, help="default: 1200 for english, 450 for chinese")
    parser.add_argument("--precision", help="bf16 on a GPU or a CPU that has it; int8 on other x86 CPUs")
    parser.add_argument("--out", type=Path, help="the run's folder; default: runs/NAME")
    args = parser.parse_args()
    run = args.out or Path("runs", args.name)
    options = COMMON | MODELS[args.name] | ({"steps": args.steps} if args.steps else {})
    permlm.pretrain(args.corpus, run, precision=args.precision, **options)
    if os.environ.get("RANK", "0") == "0":
        pack(run, PACKAGE / args.name)


if __name__ == "__main__":
    main()
