"""Fine-tune with permlm and with transformers: the same model, rows, rate, batch size, schedule and epochs.

    python benchmarks/finetuning/finetune_peer.py tag splits/wikigold --epochs 5 --batch-size 16 --seeds 3
    python benchmarks/finetuning/finetune_peer.py classify splits/sst2 --epochs 1 --batch-size 32 --sides permlm lora
    python benchmarks/finetuning/finetune_peer.py tag splits/wikigold --epochs 1 --batch-size 16 --sides identical

The rows come from finetune_splits.py. Each run has a process of its own, trains on all the rows, and keeps its last
weights. Its time is the processor's, with loading and saving. `identical` gives both libraries the same first
weights and batches, without dropout, and shows how far apart they end.
"""

import argparse
import json
import math
import multiprocessing
import random
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from peer_tasks import TASKS

import permlm
from permlm.tasks.tag import Tag

LORA_RANK = 16


def rows_of(args, part):
    return [json.loads(line) for line in permlm.read_lines(f"{args.rows}-{part}.jsonl")]


def peer_task(args):
    hf.logging.set_verbosity_error(), hf.logging.disable_progress_bar()
    return TASKS[args.task](hf.AutoTokenizer.from_pretrained(args.model), rows_of(args, "train"))


def batches_by_length(task, rows, size):
    shuffled, batches = random.sample(rows, len(rows)), []
    for start in range(0, len(shuffled), 50 * size):
        pool = sorted(shuffled[start : start + 50 * size], key=task.length)
        batches += [pool[first : first + size] for first in range(0, len(pool), size)]
    return random.sample(batches, len(batches))


def autocast(args):
    return torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bf16")


def train_theirs(args, model, batches, n_steps):
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=args.lr, weight_decay=0.01, fused=True)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, n_steps // 10, n_steps)
    for batch in batches:
        with autocast(args):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step(), schedule.step(), optimizer.zero_grad()


def score_theirs(args, task, model):
    batches = batches_by_length(task, rows_of(args, "dev"), 32)
    with torch.inference_mode(), autocast(args):
        guesses = [guess for batch in batches for guess in task.predict(model.eval(), batch)]
    return task.score([row for batch in batches for row in batch], guesses)


def theirs(args, seed):
    task, rows, started = peer_task(args), rows_of(args, "train"), time.process_time()
    hf.set_seed(seed)
    model = task.model(args.model)
    batches = [batch for _ in range(args.epochs) for batch in batches_by_length(task, rows, args.batch_size)]
    train_theirs(args, model, map(task.batch, batches), len(batches))
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
    return time.process_time() - started, peak(), score_theirs(args, task, model)


def ours(args, seed, **options):
    rows, started = rows_of(args, "train"), time.process_time()
    options = {"model": args.model, "lr": None if "lora" in options else args.lr} | options
    options |= {"epochs": args.epochs, "batch_size": args.batch_size, "precision": args.precision, "seed": seed}
    with tempfile.TemporaryDirectory() as out:
        lm = permlm.finetune(data=rows, task=args.task, out=out, valid=rows[:8], eval_every=10**6, **options)
        return time.process_time() - started, peak(), lm.evaluate(rows_of(args, "dev"))[TASKS[args.task].metric]


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def identical(args, seed):
    """transformers trains on the batches that permlm made."""
    task, batches, make_batch = peer_task(args), [], Tag.make_batch
    hf.set_seed(seed)
    model = task.model(args.model, hidden_dropout_prob=0, attention_probs_dropout_prob=0)

    def noted(self, items):
        batches.append(make_batch(self, items))
        return batches[-1]

    def converted(batch):
        tokens, answers = batch.inputs.tokens, batch.answers
        tags = answers["tags"].masked_fill(~answers["counted"], -100)
        labels = torch.full_like(tokens, -100).scatter(1, answers["firsts"], tags)
        return {"input_ids": tokens, "attention_mask": batch.inputs.real, "labels": labels}

    with tempfile.TemporaryDirectory() as start, mock.patch.object(Tag, "make_batch", noted):
        model.save_pretrained(start), task.tokenizer.save_pretrained(start)
        own = ours(args, seed, model=start, dropout=0)[-1]
    n_steps = args.epochs * math.ceil(len(rows_of(args, "train")) / args.batch_size)
    train_theirs(
        args, model, map(converted, [x for x in batches if len(x.inputs.tokens) == args.batch_size][:n_steps]), n_steps
    )
    return own, score_theirs(args, task, model)


def run(args, side, seed):
    if side == "identical":
        return "permlm {:.4f}, transformers {:.4f}".format(*identical(args, seed))
    options = {"lora": LORA_RANK} if side == "lora" else {}
    seconds, gigabytes, score = theirs(args, seed) if side == "transformers" else ours(args, seed, **options)
    return f"{score:.4f} in {seconds:.0f} s, with a peak of {gigabytes:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("rows", type=Path, help="what comes before -train.jsonl and -dev.jsonl")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1e-4, help="adapters take permlm's default")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--seeds", type=int, default=1)
    sides = ["permlm", "transformers", "lora", "identical"]
    parser.add_argument("--sides", nargs="+", choices=sides, default=sides[:2])
    args = parser.parse_args()
    if "identical" in args.sides and args.task != "tag":
        parser.error("identical is only for tag")

    task, dev = peer_task(args), rows_of(args, "dev")
    print(f"{args.rows.name}, {task.metric}: the trivial baseline has {task.score(dev, task.trivial(dev)):.4f}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        for seed in range(args.seeds):
            for side in args.sides:
                print(f"seed {seed}, {side}: {processes.submit(run, args, side, seed).result()}", flush=True)


if __name__ == "__main__":
    main()
