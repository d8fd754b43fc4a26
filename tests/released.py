"""A program written against the first release (commit 2fa1bec), through its public interface alone.

`stored/v1-runs.tar.xz` holds small models of each family, the runs that `stop_runs` left under that release, and what
`answers` then gave there, as answers.json. That release ran with PERMLM_NATIVE=0. `end=True` is an upgrade step.
"""

import itertools
import shutil
from dataclasses import asdict
from pathlib import Path

import torch

import permlm

FAMILIES = ["xlnet", "bert", "roberta", "distilbert"]
TASKS = ["classify", "regress", "tag", "qa", "choice"]
TEXT = "the cat drinks milk. " * 9
TRAINING = {"steps": 3, "save_every": 1, "log_every": 1, "batch_size": 4, "lr": 0.01, "dropout": 0.1}


def train():
    """Yields the name and the model of each run."""
    for family, recipe, objective in itertools.product(FAMILIES[:2], ["fast", "paper"], ["plm", "clm", "mlm"]):
        name = f"{family}-{recipe}-{objective}"
        # Spans would leave rows with unequal numbers of targets, which that release got wrong under mlm.
        options = {"init": family, "recipe": recipe, "objective": objective, "spans": objective != "mlm"}
        yield name, permlm.pretrain(f"{family}-store", name, seq_len=16, **options, **TRAINING)
    for family, task in zip(itertools.cycle(FAMILIES), TASKS * 2):
        yield f"{family}-{task}", permlm.finetune(family, f"{task}.jsonl", task, f"{family}-{task}", **TRAINING)


def stop_runs():
    for name, _ in train():
        shutil.rmtree(Path(name, "checkpoints", "step-00000003"))
        Path(name, "loss.png").unlink()


def answers():
    found = {family: _of_language_model(permlm.load(family), family) for family in FAMILIES}
    for name, lm in train():
        found[name] = _of_language_model(lm, name) if lm.network.config.lm_head else _of_task(lm, name)
    return found


def _of_language_model(lm, name):
    forwards_only, ids = name.endswith("clm"), lm.tokenizer.encode(TEXT)[:8]
    methods = ["forward"] if forwards_only else ["forward", "backward", "random", "pseudo"]
    batch = permlm.Batch(torch.tensor([ids]), torch.tensor([[0, 0, 2, 0, 1, 0, 3, 0]]), torch.tensor([[4, 2, 6]]))
    memory = permlm.Memory.empty(lm.network.config, 1, 4) if lm.network.config.relative else None
    return {
        "scores": [lm.score(TEXT, method, context="milk", orders=1, end=True).log_prob / 100 for method in methods],
        "fillings": [asdict(x) for x in lm.fill("the <mask:1-2>" + ("" if forwards_only else " milk."), top=2)],
        "generated": lm.generate(TEXT, 6, seed=1, top_k=3),
        "embedded": lm.embed(TEXT).tolist(),
        "logits": lm.network.logits(lm.network(batch, lm.network(batch, memory).memory).query)[0, :, :4].tolist(),
    }


def _of_task(lm, name):
    task, record = name.split("-")[1], {"text": TEXT, "context": TEXT, "question": "cat", "options": ["the", "milk"]}
    return [lm.predict(TEXT if task == "tag" else record), lm.evaluate(f"{task}.jsonl")]
