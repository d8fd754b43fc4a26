"""`permlm finetune`, from the options to the best model."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from permlm.data.reader import Source, name_of
from permlm.engine.abilities import Abilities
from permlm.engine.determinism import own_randomness, seed_generators
from permlm.engine.model import Model
from permlm.engine.weights import rebuilt
from permlm.errors import DataError, SettingsError
from permlm.formats.families import FAMILIES
from permlm.formats.loading import load_tokenizer
from permlm.messages import arg, either, note, say, warn
from permlm.model.heads import HeadConfig, make_head
from permlm.pretraining.recipes import new_network
from permlm.pretraining.start import look_at_neighbours, new_model
from permlm.settings import FinetuneOptions, PretrainOptions
from permlm.tasks.common.finetuning_job import FinetuningJob
from permlm.tasks.common.registry import TASKS, distinct_texts, read_examples, stored_name
from permlm.tasks.common.task import Example, Task
from permlm.text.unknown import report_unknown
from permlm.text.vocabulary import learn_tokenizer
from permlm.training.adapters import adapt, model_of_run, open_start
from permlm.training.checkpoints import Counters
from permlm.training.config import TrainingConfig
from permlm.training.in_memory import NOTHING, InMemory, describe
from permlm.training.loop import describe_results, train
from permlm.training.run import Run, open_run
from permlm.training.world import join_world, training_device

HELD_OUT_SHARE, MOST_HELD_OUT = 0.1, 2000
_FEWEST_STEPS, _MOST_EPOCHS = 200, 100  # a small data set gets more epochs by default
_FASTEST_HEAD = 1e-3
_RATES = {128: 1e-3, 256: 4e-4, 512: 1e-4, 768: 4e-5, math.inf: 2e-5}  # up to each width


def finetune(
    name: str | None, data: Source, task: Task, out: Path, options: FinetuneOptions, given: InMemory = NOTHING
) -> Model:
    _check(name, task, options)
    device = training_device(options.device)
    with join_world(device) as world, own_randomness(device), open_run(out, "finetune", world) as run:
        seed_generators(options.seed or 0, device)
        precision = run.precision(options, device)
        job, training, fingerprints = _set_up(name, data, given, task, options, run, device, precision)
        task_name = next((key for key, built_in in TASKS.items() if task is built_in), describe(task))
        run.bind({"task": task_name} | job.model.card["settings"] | fingerprints)
        _conclude(train(job, training, run), out)
    return replace(model_of_run(out, options, device), task=task)


def _check(name: str | None, task: Task, options: FinetuneOptions) -> None:
    model = either("MODEL", "model")
    if (name is None) == (options.size is None):
        raise SettingsError(f"give either a {model}, or {arg('size')} to train a new network")
    for option in options.given():
        if name is not None and option in ("tokenizer", "vocab_size", "characters"):
            raise SettingsError(f"{arg(option)} goes with {arg('size')}; a {model} has its tokenizer")
        tasks = [key for key, other in TASKS.items() if option in other.options]
        if tasks and option not in task.options:
            raise SettingsError(f"{arg(option)} is only for {arg('task')} {', '.join(tasks)}")


def _set_up(
    name: str | None,
    data: Source,
    given: InMemory,
    task: Task,
    options: FinetuneOptions,
    run: Run,
    device: torch.device,
    precision: str,
) -> tuple[FinetuningJob, TrainingConfig, dict[str, Any]]:
    examples, rng = read_examples(task, data, options, None), np.random.default_rng(options.seed or 0)
    DataError.require(len(examples) > 1, f"{name_of(data)} has a single example, which is too few to train on")
    start = open_start(given.model or name, options, run) if name else None
    model = start.model if start else _untrained(examples, options, run)
    model.tokenizer = run.kept_tokenizer(model.tokenizer)
    head = replace(task.new_head(examples, model, options), task=stored_name(task))
    abilities = Abilities.of(model)
    seq_len = options.seq_len or min(abilities.window, task.defaults["seq_len"])
    if not 8 <= seq_len <= abilities.longest_pass:
        raise SettingsError(f"{arg('seq_len')} must be from 8 to {abilities.longest_pass} for this model")
    head.settings.update(seq_len=seq_len, truncate=bool(options.truncate))
    # A run that has started keeps the head that it started with, and so the order of its labels.
    keeps_head = _fits(model, head, strictly=run.started and not run.stored("own head"))
    model = _with_head(model, head, options, keeps_head)
    if options.lora:
        adapt(model, start, options.lora)
    model.place(device, precision, reads=False)
    assert model.head is not None

    n_read = len(examples)
    if options.max_examples and options.max_examples < n_read:
        examples = [examples[index] for index in sorted(rng.permutation(n_read)[: options.max_examples])]
    if (valid := (options.valid or None) if given.valid is None else given.valid) is not None:
        held_out = read_examples(task, valid, options, model.head.config)
    else:
        examples, held_out = _hold_out(examples, task.shares_passages, rng)
    say(
        f"Read {n_read:,} examples from {name_of(data)}: training on {len(examples):,}, with {len(held_out):,} held out"
    )
    report_unknown(model.tokenizer, distinct_texts([*examples, *held_out]))
    task = task.on(model)
    items = task.training_items(examples)
    DataError.require(items, f"{name_of(data)} has no example that can be trained on")
    task.announce_cuts()

    batch_size = options.batch_size or min(task.defaults["batch_size"], len(items))
    job = FinetuningJob(task, items, held_out, batch_size, options.seed or 0)
    training = TrainingConfig.of(options, _defaults(job, options)).in_steps(job.steps_per_epoch)
    # At the encoder's rate, a new head is slow to grow.
    if run.choose("fast head", task.defaults.get("fast_head") and not keeps_head):
        training = replace(training, head_lr=max(training.lr, min(10 * training.lr, _FASTEST_HEAD)))
    settings = {"model": name, "size": options.size, "seq_len": seq_len, "dropout": model.network.config.dropout}
    settings |= {"summary": head.summary, "truncate": bool(options.truncate), "span_head": options.span_head}
    model.card = {
        "settings": settings | {"max_examples": options.max_examples, "lora": options.lora} | training.fixed()
    }
    fingerprints: dict[str, Any] = {"data": _fingerprint(examples), "held-out data": _fingerprint(held_out)}
    fingerprints["base model"] = model.base and model.base.sha256
    fingerprints["tokenizer"] = model.tokenizer.fingerprint()
    fingerprints |= {"own head": True} if keeps_head and not run.started else {}
    return job, training, fingerprints | {"network": asdict(model.network.config)}


def _untrained(examples: Sequence[Example], options: FinetuneOptions, run: Run) -> Model:
    texts = (text for example in examples for text in example.texts)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else learn_tokenizer(texts, options)
    config = new_network(PretrainOptions(size=options.size), tokenizer.vocab_size, tokenizer.special.mask)
    model = new_model(run.continuing(config), tokenizer)
    look_at_neighbours(model.network)
    return model


def _fits(model: Model, head: HeadConfig, strictly: bool) -> bool:
    """Whether the model's own head does the job of `head`. Unless `strictly`, fields that it never reads may differ."""

    def job_of(head: HeadConfig) -> HeadConfig:
        job = replace(head, labels=sorted(head.labels), settings={})
        if strictly or head.kind in ("sequence", "choice"):
            return job
        return HeadConfig(job.task, job.kind, job.labels, transform=job.transform, end_given_start=job.end_given_start)

    return model.head is not None and job_of(model.head.config) == job_of(head)


def _with_head(model: Model, head: HeadConfig, options: FinetuneOptions, keeps_head: bool) -> Model:
    """The encoder under a new head, or under its own."""
    config, earlier = model.network.config, model.head and model.head.config
    dropout = (
        (config.dropout or FAMILIES[config.family].finetuning_dropout) if options.dropout is None else options.dropout
    )
    config, weights = replace(config, lm_head=False, dropout=dropout), model.weights()
    if earlier and keeps_head:
        note("The model's own head fits this task, so training goes on from it")
        return rebuilt(replace(model, head=make_head(config, replace(head, labels=earlier.labels))), config, weights)
    model = replace(model, head=make_head(config, head))
    weights = model.weights()
    for name in [name for name in weights if name.startswith(("task.transform.", "task.norm."))]:
        weights[name] = weights.get(name.replace("task.", "network.head."), weights[name]).clone()  # as pretrained
    return rebuilt(model, config, weights)


def _hold_out(examples: list[Any], by_passage: bool, rng: np.random.Generator) -> tuple[list[Any], list[Any]]:
    """A shuffled tenth. Examples with the same text stay on one side, and the last of a class stays in training."""
    groups: dict[object, list[int]] = {}
    for index, example in enumerate(examples):
        groups.setdefault(example.texts[0] if by_passage else example.texts, []).append(index)
    members = list(groups.values()) if len(groups) > 1 else [[index] for index in range(len(examples))]
    classes = [label if isinstance(label := getattr(example, "label", None), str) else "" for example in examples]
    left, wanted = Counter(classes), np.clip(round(len(examples) * HELD_OUT_SHARE), 2, MOST_HELD_OUT)
    held: set[int] = set()
    for group in (members[index] for index in rng.permutation(len(members))):
        taken = Counter(classes[index] for index in group)
        if len(held) < wanted and all(left[label] > count for label, count in taken.items()):
            held.update(group)
            left -= taken
    hint = f"add more, or give {arg('valid')}"
    DataError.require(held, f"{examples[0].place} and on: there are too few examples to hold any out; {hint}")
    return [x for index, x in enumerate(examples) if index not in held], [examples[index] for index in sorted(held)]


def _defaults(job: FinetuningJob, options: FinetuneOptions) -> dict[str, Any]:
    """Wider networks take smaller steps, and adapters larger ones."""
    config = job.model.network.config
    lr = next(lr for width, lr in _RATES.items() if config.width <= width)
    epochs = max(job.task.defaults["epochs"], min(_MOST_EPOCHS, math.ceil(_FEWEST_STEPS / job.steps_per_epoch)))
    return {
        "batch_size": job.batch_size,
        "epochs": epochs,
        "optimizer": "adamw",
        "lr": (min(10 * lr, 2e-3) if options.lora else lr) * (3 if options.optimizer == "muon" else 1),
        "warmup": 0.1,
        "cooldown": 1.0,
        "weight_decay": 0.01,
        "n_evaluations": 4,
    }


def _fingerprint(examples: Sequence[Example]) -> str:
    checksum = hashlib.sha256()
    for example in examples:
        checksum.update(ascii(example).encode())
    return checksum.hexdigest()


def _conclude(counters: Counters, out: Path) -> None:
    say(f"Best held out, at step {counters.best_step:,}: {describe_results(counters.best)}. The model is in {out}")
    if counters.best.get("n_labels_predicted") == 1:
        warn(
            "the model has collapsed, and gives every held-out example the same label. "
            f"Try another {arg('lr')}, a larger {arg('batch_size')} or more {arg('epochs')}"
        )
