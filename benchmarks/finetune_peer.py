"""Fine-tune with transformers, with the settings that `permlm finetune` takes for a small pretrained model.

python benchmarks/finetune_peer.py classify sst2/train.tsv sst2/dev.tsv --epochs 2 --batch-size 32
python benchmarks/finetune_peer.py tag train.conll dev.conll --epochs 5 --batch-size 16
"""

import argparse
import math
import random
import time
from pathlib import Path

import torch
import transformers as hf
from seqeval.metrics import f1_score


def read_sentences(path):
    rows = [line.split("\t") for line in path.read_text(encoding="utf-8").splitlines()[1:]]
    return [(text, [label]) for text, label in rows]


def read_conll(path):
    blocks = [[line.split() for line in block.splitlines()] for block in path.read_text("utf-8").strip().split("\n\n")]
    return [tuple(map(list, zip(*block, strict=True))) for block in blocks if block[0][0] != "-DOCSTART-"]


def encode(tokenizer, examples, names, tagging):
    inputs = tokenizer([text for text, _ in examples], is_split_into_words=tagging, padding=True, return_tensors="pt")
    if not tagging:
        return {**inputs, "labels": torch.tensor([names.index(labels[0]) for _, labels in examples])}
    targets = torch.full_like(inputs["input_ids"], -100)
    for row, (_, labels) in enumerate(examples):
        for word, label in enumerate(labels):
            targets[row, inputs.word_to_tokens(row, word).start] = names.index(label)
    return {**inputs, "labels": targets}


def batches_by_length(examples, size):
    shuffled, batches = random.sample(examples, len(examples)), []
    for start in range(0, len(shuffled), 50 * size):
        pool = sorted(shuffled[start : start + 50 * size], key=lambda example: len(example[0]))
        batches += [pool[first : first + size] for first in range(0, len(pool), size)]
    return random.sample(batches, len(batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["classify", "tag"])
    parser.add_argument("train", type=Path)
    parser.add_argument("dev", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, required=True)
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    hf.set_seed(args.seed)

    tagging = args.task == "tag"
    train, dev = map(read_conll if tagging else read_sentences, [args.train, args.dev])
    names = sorted({label for _, labels in train for label in labels})
    tokenizer = hf.AutoTokenizer.from_pretrained(args.model)
    kind = hf.AutoModelForTokenClassification if tagging else hf.AutoModelForSequenceClassification
    model = kind.from_pretrained(args.model, num_labels=len(names)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.01, fused=True)
    steps = args.epochs * math.ceil(len(train) / args.batch_size)
    schedule = hf.get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    started = time.perf_counter()
    for _ in range(args.epochs):
        for batch in batches_by_length(train, args.batch_size):
            model(**encode(tokenizer, batch, names, tagging)).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    seconds = time.perf_counter() - started

    model.eval()
    truth, guesses = [], []
    with torch.no_grad():
        for batch in batches_by_length(dev, 32):
            inputs = encode(tokenizer, batch, names, tagging)
            for (_, labels), best, target in zip(
                batch, model(**inputs).logits.argmax(-1), inputs["labels"], strict=True
            ):
                truth.append(labels)
                guesses.append([names[index] for index in best[target != -100].flatten()])
    score = f1_score(truth, guesses) if tagging else sum(a == b for a, b in zip(truth, guesses, strict=True)) / len(dev)
    print(f"{'f1' if tagging else 'accuracy'} {score:.4f} after {seconds:.0f} s of training")


if __name__ == "__main__":
    main()
