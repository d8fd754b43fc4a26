"""`permlm pretrain`, from the options to the trained model."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch

from permlm.console import say
from permlm.errors import require
from permlm.formats.loading import load_tokenizer
from permlm.formats.model import Model, Pretraining
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.job import PretrainingJob
from permlm.pretraining.prepare import open_source, origin_of, store_for
from permlm.pretraining.recipes import Recipe, choose_recipe, new_network, training_defaults
from permlm.pretraining.start import continued_model, new_model
from permlm.pretraining.stream import Stream, hold_out
from permlm.pretraining.windows import Windows
from permlm.settings import PretrainOptions
from permlm.text.corpus import Corpus
from permlm.text.store import TokenStore
from permlm.text.tokenizer import Tokenizer
from permlm.training.checkpoints import Counters
from permlm.training.devices import find_device, place
from permlm.training.loop import train
from permlm.training.plan import Plan
from permlm.training.run import Run, open_run
from permlm.training.world import World, join_world

# With no length given, a run ends at whichever of these comes first.
_DEFAULT_MINUTES, _DEFAULT_EPOCHS = 5, 10
_HELD_OUT_STATES = 50_000_000  # tokens × width × layers in one evaluation


def pretrain(sources: Sequence[str], out: Path, options: PretrainOptions) -> Model:
    require(options.init or not options.add_tokens, "--add-tokens needs --init; a new tokenizer finds its own terms")
    with join_world(find_device(options.device)) as world, torch.random.fork_rng(devices=[]):
        torch.manual_seed(options.seed or 0)
        valid = open_source(options.valid, options) if options.valid else None
        corpus = open_source(sources, options, without=valid)
        with open_run(out, "pretrain", world) as run:
            job, plan = _set_up(corpus, valid, run, options, world)
            _conclude(train(job, plan, run, world), out)
    return job.model


def _set_up(
    corpus: Corpus | TokenStore, valid: Corpus | TokenStore | None, run: Run, options: PretrainOptions, world: World
) -> tuple[PretrainingJob, Plan]:
    # Settings first: they are refused before any long work.
    earlier = continued_model(options) if options.init else None
    config = earlier.network.config if earlier else new_network(options, vocab_size=16, mask_id=0)
    recipe = choose_recipe(options, config, earlier.pretraining if earlier else None)
    defaults = training_defaults(options, config, recipe)
    settings: dict[str, Any] = {"recipe": options.recipe or "fast", "size": None if earlier else options.size or "tiny"}
    settings |= {"init": options.init, "positions": config.positions, "dropout": config.dropout} | asdict(recipe)
    settings |= Plan.of(options, defaults | {"steps": 1}, 1).fixed()
    settings |= {"vocab_size": options.vocab_size, "characters": bool(options.characters)}
    world.first(lambda: run.bind(settings))

    tokenizer = earlier.tokenizer if earlier else load_tokenizer(options.tokenizer) if options.tokenizer else None
    vocab_size = 32_000 if config.width > 256 else 8000
    store = _stored(corpus, "data", run, options, tokenizer, vocab_size, world)
    tokenizer = store.tokenizer
    needed = 2 * (recipe.seq_len + recipe.mem_len) + 64
    require(
        len(store.tokens) >= needed,
        f"too little text: {len(store.tokens):,} tokens, where --seq-len {recipe.seq_len} needs at least {needed:,}",
    )
    counts = np.array(store.counts)
    if valid is None:
        world.first(lambda: run.bind({"held-out data": None}))
        training, held_out = hold_out(store)
        counts -= np.bincount(held_out.read(0, len(held_out)), minlength=len(counts))
    else:
        valid_store = _stored(valid, "valid", run, options, tokenizer, vocab_size, world)
        training, held_out = Stream(store.tokens), Stream(valid_store.tokens)

    n_rows = earlier.network.config.vocab_size if earlier else tokenizer.vocab_size
    smoothed = np.pad(counts, (0, n_rows - len(counts))) + 1.0
    unigram = np.log(smoothed / smoothed.sum())
    if earlier is None:
        config = new_network(options, tokenizer.vocab_size, tokenizer.special.mask)
    model = earlier or new_model(config, tokenizer, None if options.recipe == "paper" else unigram)
    world.first(lambda: run.bind({"network": asdict(config), "token store": store.fingerprint}))
    model.pretraining = _pretraining(recipe, tokenizer, counts)
    model.card = {"settings": {name: value for name, value in settings.items() if value is not None}}
    place(model, options)

    batch_size = options.batch_size or defaults["batch_size"]
    windows = Windows(training, tokenizer, recipe, model.framed, batch_size, options.seed or 0)
    default_steps = max(100, math.ceil(_DEFAULT_EPOCHS * windows.steps_per_epoch))
    plan = Plan.of(options, defaults | {"minutes": _DEFAULT_MINUTES, "steps": default_steps}, windows.steps_per_epoch)
    max_tokens = min(50_000, max(8192, _HELD_OUT_STATES // (config.width * config.n_layers)))
    return PretrainingJob(model, windows, HeldOut(model, held_out, recipe.seq_len, max_tokens), unigram), plan


def _stored(
    source: Corpus | TokenStore,
    name: str,
    run: Run,
    options: PretrainOptions,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    world: World,
) -> TokenStore:
    """The source as a store: the user's own, or the run's folder `name`, which one process makes."""
    what = "data" if name == "data" else "held-out data"
    if isinstance(source, TokenStore):
        own = source.tokenizer
        fits = tokenizer is None or tokenizer.fingerprint() == own.fingerprint()
        require(fits, f"{source.folder} was prepared with another tokenizer than this run's; give the text itself")
        asks = tokenizer is None and (options.vocab_size or options.characters)
        require(not asks, f"{source.folder} has its tokenizer already; leave out --vocab-size and --characters")
        world.first(lambda: run.bind({"tokenizer": own.fingerprint(), what: source.fingerprint}))
        return source

    def make() -> None:
        origin = origin_of(source, options, tokenizer)
        run.bind(({"tokenizer": origin.vocabulary} if name == "data" else {}) | {what: origin.text})
        store_for(source, run.folder / name, str(origin), options, tokenizer, vocab_size)

    world.first(make)
    return TokenStore.open(run.folder / name)


def _pretraining(recipe: Recipe, tokenizer: Tokenizer, counts: np.ndarray) -> Pretraining:
    text_end = max(tokenizer.special.line_end, tokenizer.special.document_end, key=lambda token: counts[token])
    return Pretraining(recipe.objective, recipe.seq_len, recipe.mem_len, text_end)


def _conclude(counters: Counters, out: Path) -> None:
    if not counters.latest:
        return
    before, after, unigram = counters.before["loss"], counters.latest["loss"], counters.latest["unigram_loss"]
    say(f"Held-out loss: {before:.3f} before, {after:.3f} after (unigram loss {unigram:.3f}). The model is in {out}")
    if after > counters.best["loss"] + 0.1:
        say(
            f"Warning: the held-out loss was lower, {counters.best['loss']:.3f}, at step {counters.best_step:,}. "
            "The model is learning its text by heart: use more text, a shorter run, or --dropout 0.1"
        )
    elif after > unigram - 0.1:
        say(
            "Warning: the held-out loss is still near the unigram loss, so the model makes little use of context. "
            "Train for longer or on more text, or try another --lr"
        )
    elif after > before:
        say("Warning: the model is worse on this text than it was before; try a lower --lr")
