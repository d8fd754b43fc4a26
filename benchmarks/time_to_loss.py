"""How soon `permlm pretrain` reaches the held-out loss that transformers' XLNet has after some minutes, at `tiny` size.

    permlm prepare "corpus-en/train-*.txt" --tokenizer en-8k/spiece.model --out store
    python benchmarks/time_to_loss.py store en-8k.npz [--minutes 10] [--rates 5e-4 1e-3 2e-3]

The .npz holds windows in `tokens` and their targets in `order`. transformers trains with AdamW and no dropout, on 16
rows of 128 tokens: with its own collator at each rate, then for half the time with clean input and compact targets.
Its time is its training alone; ours is the whole call, with its set-up, held-out loss and saving.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from workloads import peer_inputs

import permlm
from permlm.formats.families.xlnet import XLNet
from permlm.model.batch import Batch
from permlm.model.config import SIZES, NetworkConfig
from permlm.model.ranks import ranks_of
from permlm.pretraining.recipes import Recipe
from permlm.pretraining.stream import hold_out
from permlm.pretraining.windows import Windows
from permlm.text.store import TokenStore
from permlm.training.plan import Plan

ROWS, SEQ_LEN = 16, 128
# What transformers does with the hand-written collator, in permlm's options.
PLAIN_RECIPE = {"recipe": "paper", "mem_len": 0, "reuse_len": 0, "two_segments": False, "reversed_rows": False}
PLAIN_RECIPE |= {"dropout": 0, "seq_len": SEQ_LEN, "batch_size": ROWS}


class Contest:
    def __init__(self, store, problems):
        self.store = TokenStore.open(store)
        recipe = Recipe("plm", SEQ_LEN, predict_fraction=1 / 6)
        self.windows = Windows(hold_out(self.store)[0], self.store.tokenizer, recipe, framed=False, rows=ROWS, seed=0)
        tokens, order = (np.load(problems)[name].astype(np.int64) for name in ("tokens", "order"))
        ranks = np.stack([ranks_of(tokens.shape[1], row) for row in order])
        self.problems = Batch(*map(torch.from_numpy, (tokens, ranks, order)))

    @torch.no_grad()
    def loss(self, logits_of):
        parts = [self.problems.rows(slice(start, start + 20)) for start in range(0, len(self.problems.tokens), 20)]
        total = sum(F.cross_entropy(logits_of(x).mT, x.tokens.gather(1, x.targets), reduction="sum") for x in parts)
        return total.item() / self.problems.targets.numel()

    def their_collator(self):
        own = self.store.tokenizer
        pieces = tokenizers.models.WordLevel({own.piece(token): token for token in range(own.vocab_size)})
        names = {f"{name}_token": own.piece(getattr(own.special, name)) for name in ("mask", "pad", "sep", "cls")}
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizers.Tokenizer(pieces), **names)
        collator = transformers.DataCollatorForPermutationLanguageModeling(tokenizer)
        stream, rng = self.windows.stream, np.random.default_rng(0)
        return lambda step: collator([stream.read(at, SEQ_LEN).tolist() for at in rng.integers(len(stream), size=ROWS)])

    def hand_written_collator(self, step):
        batch = self.windows.make_batch(step, range(ROWS))
        labels = batch.answers["labels"].masked_fill(~batch.answers["counted"], -100)
        inputs = peer_inputs(batch.inputs)
        spare = ~batch.answers["counted"][:, :, None]  # a row with fewer targets
        return inputs | {"labels": labels, "target_mapping": inputs["target_mapping"].masked_fill(spare, 0)}

    def theirs(self, collate, rate, minutes):
        """The held-out loss, and the steps taken."""
        torch.manual_seed(0)
        config = NetworkConfig(self.store.tokenizer.vocab_size, **SIZES["tiny"])
        settings = transformers.XLNetConfig(vocab_size=config.vocab_size, **XLNet().write_config(config, None))
        peer = transformers.XLNetLMHeadModel(settings).train()
        optimizer = torch.optim.AdamW(peer.parameters(), fused=True)
        plan = Plan(
            batch_size=ROWS, optimizer="adamw", lr=rate, warmup=0.08, cooldown=1, weight_decay=0, minutes=minutes
        )
        step, started = 0, time.perf_counter()
        while plan.progress(step, seconds := time.perf_counter() - started) < 1:
            optimizer.param_groups[0]["lr"] = rate * plan.rate_factor(step, seconds)
            peer(**collate(step), use_mems=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
            step += 1

        def logits_of(batch, masked):
            inputs = peer_inputs(batch)
            if masked:
                inputs["input_ids"] = batch.tokens.scatter(1, batch.targets, self.store.tokenizer.special.mask)
            return peer.eval()(**inputs, use_mems=False).logits

        # Its own collator shows it <mask> at every target, so it is scored both ways and gets the better.
        return min(self.loss(lambda batch, masked=masked: logits_of(batch, masked)) for masked in (False, True)), step

    def ours(self, **options):
        """The held-out loss, and the seconds taken."""
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            lm = permlm.pretrain(self.store.folder, Path(scratch, "run"), device="cpu", eval_every=10**9, **options)
            seconds = time.perf_counter() - started
        return self.loss(lambda batch: lm.network.logits(lm.network(batch).query)), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("store", type=Path)
    parser.add_argument("problems", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--rates", type=float, nargs="+", default=[5e-4, 1e-3, 2e-3])
    args = parser.parse_args()
    contest, losses, half = Contest(args.store, args.problems), {}, args.minutes / 2
    print(f"torch {torch.__version__}, transformers {transformers.__version__}, {torch.get_num_threads()} thread(s)")
    contest.ours(steps=1)  # late imports, and the allocator's setting, for both sides

    def show(name, loss, seconds, remark):
        print(f"{name:50}{loss:.3f} nats {seconds:6.1f} s  {remark}", flush=True)

    for rate in args.rates:
        losses[rate], steps = contest.theirs(contest.their_collator(), rate, args.minutes)
        show(f"transformers, its collator, rate {rate:g}", losses[rate], 60 * args.minutes, f"{steps} steps")
    best = min(losses, key=losses.get)
    by_hand, steps = contest.theirs(contest.hand_written_collator, best, half)
    show(f"transformers, hand-written collator, rate {best:g}", by_hand, 60 * half, f"{steps} steps")
    loss, seconds = contest.ours(steps=steps, lr=best, **PLAIN_RECIPE)
    show("permlm, the same recipe and steps", loss, seconds, f"{60 * half / seconds:.1f}× from the implementation")

    goals = {"its collator": (losses[best], 60 * args.minutes), "the hand-written one": (by_hand, 60 * half)}
    training_seconds = 2.0
    while goals and training_seconds < 60 * args.minutes:
        loss, seconds = contest.ours(minutes=training_seconds / 60)
        reached = {name: goals.pop(name)[1] for name, (goal, _) in list(goals.items()) if loss <= goal}
        remark = "; ".join(f"{theirs / seconds:.1f}× sooner than {name}" for name, theirs in reached.items())
        show(f"permlm, its defaults, {training_seconds:.1f} s of training", loss, seconds, remark)
        training_seconds *= 2**0.5


if __name__ == "__main__":
    main()
