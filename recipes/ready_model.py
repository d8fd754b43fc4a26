"""Make a model that comes with permlm: train adapters over its base, and store them in 16 bits in the package.

    python recipes/ready_model.py english 1 corpus-en/train-0[01].txt novels/train.txt
    python recipes/ready_model.py english 2 corpus-en/train-0[12].txt novels/train.txt
    torchrun --nproc-per-node 2 recipes/ready_model.py english 3 corpus-en/train-0[012].txt novels/train.txt
    python recipes/ready_model.py english 4 corpus-en/train-0[023].txt novels/train.txt
    python recipes/ready_model.py english 5 corpus-en/train-*.txt novels/train.txt
    torchrun --nproc-per-node 2 recipes/ready_model.py english 6 corpus-en/train-0[13].txt novels/train.txt
    torchrun --nproc-per-node 2 recipes/ready_model.py english 7 corpus-en/train-0[023].txt novels/train.txt
    python recipes/ready_model.py chinese 1 corpus-zh/train-*.txt
    python recipes/ready_model.py chinese 2 corpus-zh/train-*.txt
    python recipes/ready_model.py chinese 3 corpus-zh/train-*.txt

Stage 1 starts from the base, and each later stage from the adapters in the package. The same command resumes a stage.
A rerun differs a little from the models in the package. Their first two stages drew most texts at the starts of lines,
and all stages but english's last two gave full weight to the targets that a teacher could not label.
Its seventh ran on faster kernels than permlm's, which rounded the layers' gradients to int8.
The model's card, README.md, is kept: measure the new model, and write its budget and figures there.
"""

import argparse
import json
import os
from pathlib import Path

import permlm
from permlm.formats.tensors import read_tensors, write_tensors

PACKAGE = Path(__file__).parent.parent / "src" / "permlm" / "ready"
BASES = {"english": "answerdotai/ModernBERT-base", "chinese": "google-bert/bert-base-chinese"}
COMMON = {"lora": 16, "dropout": 0, "optimizer": "muon"}
FIRST = {"batch_size": 5, "micro_batch": 5, "precision": "bf16"}
LATER = {"batch_size": 10, "micro_batch": 10, "seed": 1, "lr": 3e-3, "precision": "bf16"}
LAST = {"batch_size": 20, "micro_batch": 10, "weight_decay": 0.2}
LARGE = LAST | {"batch_size": 40, "seq_len": 96, "precision": "bf16"}
INT8 = LAST | {"minutes": 96, "precision": "int8"}
SMOL = {"teacher": "HuggingFaceTB/SmolLM2-135M"}
STAGES = {
    "english": [
        FIRST | {"minutes": 80},
        LATER | SMOL | {"minutes": 80, "teacher_share": 0.9},
        LAST | SMOL | {"steps": 416, "teacher_share": 0.8, "seed": 2, "lr": 2.5e-3, "precision": "bf16"},
        LAST | SMOL | {"minutes": 105, "teacher_share": 0.8, "gap_share": 0.15, "seed": 3, "lr": 1.8e-3},
        INT8 | SMOL | {"teacher_share": 0.8, "gap_share": 0.15, "seed": 4, "lr": 1.6e-3, "token_clip": 4},
        INT8 | SMOL | {"minutes": 102, "seq_len": 96, "teacher_share": 0.8, "gap_share": 0.2, "seed": 6, "lr": 1.6e-3},
        LARGE | SMOL | {"steps": 422, "teacher_share": 0.8, "gap_share": 0.15, "seed": 7, "lr": 2e-3},
    ],
    "chinese": [
        FIRST | {"minutes": 18},
        LATER | {"minutes": 75, "gap_share": 0.8, "teacher_share": 0.5},
        INT8 | {"teacher_share": 0, "gap_share": 0.9, "seed": 2, "lr": 1.5e-3},
    ],
}
KEPT = {("english", 6): 0.25}  # the share of the earlier adapters that gave the lowest mean loss on development text


def pack(run, folder, kept=0):
    """Without the tokenizer, which is the base's, and without the checkpoints."""
    folder.mkdir(parents=True, exist_ok=True)
    weights = read_tensors(run / "adapter.safetensors")
    if kept:
        earlier = read_tensors(folder / "adapter.safetensors")
        weights = {name: kept * earlier[name].float() + (1 - kept) * weight for name, weight in weights.items()}
    write_tensors(folder / "adapter.safetensors", {name: x.half() for name, x in weights.items()}, checked=True)
    description = json.loads((run / "permlm.json").read_text(encoding="utf-8"))
    description["pretraining"]["seq_len"] = 128  # the default of users' runs with --init, which must still resume
    (folder / "permlm.json").write_text(json.dumps(description, indent=2) + "\n", encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("name", choices=BASES)
    parser.add_argument("stage", type=int, choices=range(1, 8))
    parser.add_argument("corpus", nargs="+")
    parser.add_argument("--minutes", type=float, help="default: as long as for the model in the package")
    parser.add_argument("--out", type=Path, help="default: runs/NAME-STAGE")
    args = parser.parse_args()
    run = args.out or Path("runs", f"{args.name}-{args.stage}")
    if args.stage > len(STAGES[args.name]):
        parser.error(f"{args.name} has {len(STAGES[args.name])} stages")
    options = COMMON | STAGES[args.name][args.stage - 1]
    options |= {"minutes": args.minutes, "steps": None} if args.minutes else {}
    permlm.pretrain(args.corpus, run, init=BASES[args.name] if args.stage == 1 else args.name, **options)
    if os.environ.get("RANK", "0") == "0":
        pack(run, PACKAGE / args.name, KEPT.get((args.name, args.stage), 0))


if __name__ == "__main__":
    main()
