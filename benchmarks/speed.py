"""permlm beside transformers: the same shapes, threads and precision, in turns, in one run.

    python benchmarks/speed.py [--device cuda] [--rounds 5] [--only small-step scoring]

Weights and tokens are random, which changes no timing. transformers gets its best case: a compact target mapping,
masks built beforehand, and the same fused AdamW.
"""

import argparse
import statistics
import time
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
import transformers

from permlm.api import LanguageModel
from permlm.formats.model import Model, Pretraining
from permlm.formats.xlnet import XLNet
from permlm.model.batch import Batch
from permlm.model.config import SIZES, NetworkConfig
from permlm.model.network import Network
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.job import PretrainingJob
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.stream import Stream
from permlm.pretraining.windows import Windows
from permlm.settings import VocabularyOptions
from permlm.text.vocabulary import learn_tokenizer
from permlm.training.learner import Learner
from permlm.training.plan import Plan
from permlm.training.world import World

ALPHABET = [chr(0x4E00 + index) for index in range(4000)]  # one token each, so that lengths are exact


def models(size, vocab_size, device, **theirs):
    config = NetworkConfig(vocab_size, **SIZES[size], dropout=0.1)
    tokenizer = learn_tokenizer(ALPHABET, VocabularyOptions(characters=True))
    settings = transformers.XLNetConfig(vocab_size=vocab_size, **XLNet().write_config(config, None), **theirs)
    peer = transformers.XLNetLMHeadModel(settings).to(device).eval()
    return Model(Network(config).to(device).eval(), tokenizer, Pretraining()), peer


def text_of(length, seed=0):
    return "".join(np.random.default_rng(seed).choice(ALPHABET, length))


def training_step(size, vocab_size, rows, seq_len, mem_len, device):
    """The paper's recipe with AdamW, through the code that `permlm pretrain` runs. Our time includes making batches."""
    recipe = Recipe("plm", seq_len, 1 / 6, True, mem_len, seq_len // 2, two_segments=True, reversed_rows=True)
    model, peer = models(size, vocab_size, device, mem_len=mem_len, reuse_len=recipe.reuse_len, bi_data=True)
    stream = Stream(np.array(model.tokenizer.encode(text_of(100_000))))
    windows = Windows(stream, model.tokenizer, recipe, framed=False, rows=rows, seed=0)
    job = PretrainingJob(model, windows, HeldOut(model, stream, seq_len)).train()
    plan = Plan(batch_size=rows, optimizer="adamw", lr=1e-4, warmup=0, cooldown=1, weight_decay=0.01, steps=1)
    learner, steps = Learner(job, plan, World()), iter(range(1, 64))
    learner.memory = replace(learner.memory, real=torch.ones_like(learner.memory.real))  # full from the start

    lesson = windows.lesson(1, range(rows)).to(device)
    batch, mems = lesson.batch, [torch.zeros(mem_len, rows, peer.config.d_model, device=device)] * peer.config.n_layer
    is_target = F.one_hot(batch.targets, seq_len).sum(1).bool()
    later = batch.ranks[:, None] > batch.ranks[:, :, None]
    inputs = {
        "input_ids": batch.tokens,
        "token_type_ids": batch.segments,
        "perm_mask": (later | torch.diag_embed(is_target)).float(),
        "target_mapping": F.one_hot(batch.targets, seq_len).float(),
        "labels": lesson.answers["labels"],
    }
    optimizer = torch.optim.AdamW(peer.train().parameters(), lr=1e-4, fused=True)

    def theirs():
        output = peer(**inputs, mems=mems, use_mems=True)
        mems[:] = output.mems
        output.loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return lambda: learner.learn(next(steps), 1.0), theirs


def generation(device, n_tokens):
    """Greedy, after a prompt of 128 tokens, whose reading is included."""
    model, peer = models("base", 32_000, device)
    lm, prompt = LanguageModel(model), text_of(128)
    ids = torch.tensor([lm.tokenizer.encode(prompt)], device=device)
    return (
        lambda: lm.generate(prompt, n_tokens, min_tokens=n_tokens),
        lambda: peer.generate(ids, do_sample=False, max_new_tokens=n_tokens, min_new_tokens=n_tokens),
    )


def scoring(device, rows=32, length=64):
    model, peer = models("base", 32_000, device)
    lm, texts = LanguageModel(model), [text_of(length, seed) for seed in range(rows)]
    ids = torch.tensor(lm.tokenizer.encode_batch(texts), device=device)
    blocked = torch.ones(length, length, device=device).triu().expand(rows, -1, -1)
    mapping = torch.eye(length, device=device).expand(rows, -1, -1)

    @torch.no_grad()
    def theirs():
        logits = peer(ids, perm_mask=blocked, target_mapping=mapping, use_mems=False).logits
        return logits.log_softmax(-1).gather(2, ids[..., None]).sum((1, 2)).tolist()

    return lambda: lm.score(texts), theirs


def encoding(device, rows, length):
    model, peer = models("base", 32_000, device)
    ids = torch.randint(32_000, (rows, length), device=device)
    return torch.no_grad()(lambda: model.network(Batch(ids))), torch.no_grad()(
        lambda: peer.transformer(ids, use_mems=False)
    )


WORK = {
    "small-step": lambda device: training_step("small", 8000, rows=8, seq_len=256, mem_len=128, device=device),
    "base-step": lambda device: training_step("base", 32_000, rows=2, seq_len=512, mem_len=384, device=device),
    "generate-32": lambda device: generation(device, 32),
    "generate-64": lambda device: generation(device, 64),
    "scoring": scoring,
    "encode-2x512": lambda device: encoding(device, 2, 512),
    "encode-8x128": lambda device: encoding(device, 8, 128),
    "encode-1x16": lambda device: encoding(device, 1, 16),
}


def seconds(work, device):
    started = time.perf_counter()
    work()
    if device.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter() - started


def spread(values, unit=""):
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f}-{max(values):.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    parser.add_argument("--rounds", type=int, default=5, choices=range(1, 50), metavar="N")
    parser.add_argument("--only", nargs="+", choices=WORK, default=[name for name in WORK if name != "base-step"])
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {args.device}, float32, ", end="")
    print(f"{torch.get_num_threads()} threads; medians of {args.rounds} rounds after a warm-up, with their range\n")
    print(f"{'':14}{'permlm':24}{'transformers':24}ratio")
    for name in args.only:
        sides = WORK[name](args.device)
        rounds = [[seconds(work, args.device) for work in sides] for _ in range(args.rounds + 1)][1:]
        ours, theirs = zip(*rounds, strict=True)
        ratios = [peer / own for own, peer in rounds]
        print(f"{name:14}{spread(ours, ' s'):24}{spread(theirs, ' s'):24}{spread(ratios, '×')}", flush=True)


if __name__ == "__main__":
    main()
