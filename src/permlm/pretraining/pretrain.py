"""`permlm pretrain`, from the options to the trained model."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from permlm.console import say
from permlm.data.reader import Source
from permlm.engine.determinism import own_randomness, seed_generators
from permlm.engine.model import Model
from permlm.engine.provenance import Pretraining
from permlm.errors import SettingsError
from permlm.formats.adapters import Unmerged
from permlm.formats.loading import load_model, load_tokenizer
from permlm.model.config import NetworkConfig
from permlm.model.objectives import objective_named
from permlm.pretraining.batched_windows import BatchedWindows
from permlm.pretraining.conversion import ConversionJob, Mix
from permlm.pretraining.data import DataMaker, TextSource
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.job import PretrainingJob, Probe
from permlm.pretraining.prepare import open_source
from permlm.pretraining.recipes import Recipe, choose_recipe, is_converted, new_network, training_defaults
from permlm.pretraining.run_tokens import RunTokens
from permlm.pretraining.small_corpus import SmallCorpus
from permlm.pretraining.start import continued_model, converted, frozen_copy, new_model, warm_start
from permlm.pretraining.teachers import DecoderTeacher, ForeignTeacher, MaskedTeacher, Teacher
from permlm.pretraining.windows import Windows
from permlm.settings import PretrainOptions, flag
from permlm.text.vocabulary import DEFAULT_VOCAB_SIZE
from permlm.training.adapters import adapt, open_start
from permlm.training.checkpoints import Counters
from permlm.training.in_memory import NOTHING, InMemory
from permlm.training.loop import train
from permlm.training.plan import Plan
from permlm.training.run import Run, open_run
from permlm.training.world import World, join_world, training_device

# With no length given, a run ends at whichever of these comes first.
_DEFAULT_MINUTES, _DEFAULT_EPOCHS = 5, 10
_CONVERSION_OPTIONS = ("teacher", "teacher_share", "gap_share", "token_clip")
_LEAST_RISE = 0.02  # nats; a few steps move the held-out loss by less, in either direction
_HELD_OUT_STATES = 50_000_000  # tokens × width × layers in one evaluation


def pretrain(
    sources: Sequence[Source],
    out: Path,
    options: PretrainOptions,
    probe: Probe | None = None,
    given: InMemory = NOTHING,
) -> Model:
    SettingsError.require(
        options.init or not options.add_tokens, "--add-tokens needs --init; a new tokenizer finds its own terms"
    )
    device = training_device(options.device)
    with join_world(device) as world, own_randomness(device):
        seed_generators(options.seed or 0, device)
        held_out = options.valid if given.valid is None else [given.valid]
        valid = open_source(held_out, options) if held_out else None
        corpus = open_source(sources, options, without=valid)
        with open_run(out, "pretrain", world) as run, RunTokens(run, options) as tokens:
            job, plan = _set_up(corpus, valid, given.model, run, tokens, options, world, device)
            job.probe = probe
            _conclude(train(job, plan, run, world), out, keeps_best=job.best_by is not None)
    is_final = not options.lora and job.best_by is None
    return job.model if is_final else load_model(str(out.resolve())).place(device, options.precision)


def _set_up(
    corpus: TextSource,
    valid: TextSource | None,
    loaded: Model | None,
    run: Run,
    tokens: RunTokens,
    options: PretrainOptions,
    world: World,
    device: torch.device,
) -> tuple[PretrainingJob, Plan]:
    # Settings come first, so that they are refused before any long work. None of them depends on the vocabulary.
    start = open_start(loaded or options.init, options, run, world) if options.init else None
    earlier = continued_model(start.model, options) if start else None
    # A run that an earlier release started, without a conversion, goes on without one.
    if earlier and (not run.started or run.stored("converted")):
        earlier = converted(earlier, options)
    config = earlier.network.config if earlier else new_network(options, vocab_size=1, mask_id=0)
    recipe = choose_recipe(options, config, earlier.pretraining if earlier else None)
    mix = _mix(options, config, recipe)
    defaults = training_defaults(options, config, recipe) | {"minutes": _DEFAULT_MINUTES}
    plan = Plan.of(options, defaults, steps_per_epoch=1)
    settings = _settings(options, config, recipe) | plan.fixed()
    world.first(lambda: run.bind({name: value for name, value in settings.items() if name != "dropout"}))

    tokenizer = earlier.tokenizer if earlier else load_tokenizer(options.tokenizer) if options.tokenizer else None
    tokenizer = tokenizer and run.kept_tokenizer(tokenizer)
    maker = DataMaker(run, tokens, options, world, vocab_size=32_000 if config.width > 256 else DEFAULT_VOCAB_SIZE)
    data = maker.make(corpus, valid, tokenizer, recipe)

    is_small = run.stored("small corpus") if run.started else SmallCorpus.applies(options, len(data.training))
    small = SmallCorpus(len(data.training)) if is_small else None
    if small and options.dropout is None:
        options = replace(options, dropout=small.dropout)
    if earlier is None:
        config = run.continuing(new_network(options, data.tokenizer.vocab_size, data.tokenizer.special.mask))
    settings["dropout"] = config.dropout
    world.first(lambda: run.bind({"dropout": config.dropout, "small corpus": is_small, "network": asdict(config)}))
    unigram = data.unigram(config.vocab_size)
    model = earlier or new_model(config, data.tokenizer)
    model.tokenizer = data.tokenizer
    if not earlier and options.recipe != "paper" and not run.started:
        warm_start(model.network, data, objective_named(recipe.objective), small.vector_length if small else None)
    if options.lora:
        adapt(model, start, options.lora)
    # Only an accelerator outruns the drawing of one row at a time. A run keeps its way, so that its batches stay.
    can_batch = device.type != "cpu" and recipe.objective == "plm" and not config.placeholders and not mix
    is_batched = run.stored("batched draws") if run.started else can_batch
    world.first(lambda: run.bind({"batched draws": is_batched}))
    options = replace(options, precision=world.first(lambda: run.precision(options, device)))
    world.first(lambda: run.bind({"base model": model.base and model.base.sha256}))
    teachers = _teachers(model, start, device, options) if mix and mix.teacher_share and start else []
    model.place(device, options.precision)
    earlier_seq_len = earlier.pretraining.longest_seq_len if earlier else 0
    model.pretraining = Pretraining(recipe.objective, recipe.seq_len, recipe.mem_len, data.text_end, earlier_seq_len)
    model.card = {"settings": {name: value for name, value in settings.items() if value is not None}}

    windows = (BatchedWindows if is_batched else Windows)(
        data.training, data.tokenizer, recipe, model.framed, plan.batch_size, plan.seed
    )
    max_tokens = min(50_000, max(8192, _HELD_OUT_STATES // (config.width * config.n_layers)))
    held_out = HeldOut(model, data.held_out, recipe.seq_len, max_tokens, small.held_out_tokens if small else 0)
    parts = model, windows, held_out, unigram
    job = ConversionJob(*parts, mix, teachers) if mix else PretrainingJob(*parts)
    defaults["steps"] = max(100, math.ceil(_DEFAULT_EPOCHS * windows.steps_per_epoch))
    if small:
        job.best_by, job.label_noise = "loss", small.label_noise
        defaults |= small.schedule(windows.steps_per_epoch)
        say(f"The corpus is small, so the run has a dropout of {config.dropout} and keeps its best weights")
    return job, Plan.of(options, defaults, windows.steps_per_epoch)


def _mix(options: PretrainOptions, config: NetworkConfig, recipe: Recipe) -> Mix | None:
    """None, unless the run follows the conversion recipe."""
    given = {name: value for name, value in options.given().items() if name in _CONVERSION_OPTIONS}
    converts = is_converted(config) and objective_named(recipe.objective).uses_query_stream
    if converts and options.recipe != "paper" and not recipe.two_segments and not recipe.reuse_len:
        return Mix(**{name: value for name, value in given.items() if name != "teacher"})
    for name in given:
        raise SettingsError(f"{flag(name)} needs --init with a masked model or a decoder, and the default recipe")
    return None


def _teachers(model: Model, start: Unmerged, device: torch.device, options: PretrainOptions) -> list[Teacher]:
    """The decoder that --teacher names; and the frozen base, if it is at hand and has a head to predict with."""
    teachers: list[Teacher] = []
    if options.teacher:
        decoder = load_model(options.teacher).place(device, options.precision)
        is_decoder = decoder.tokenizer.special.layout == "decoder" and decoder.network.config.lm_head
        SettingsError.require(
            is_decoder and not decoder.objective.uses_query_stream,
            f"--teacher {options.teacher} must be a left-to-right language model, such as GPT-2 or SmolLM2",
        )
        teachers.append(ForeignTeacher(decoder, model))
    was = start.base_pretraining
    if was and not objective_named(was.objective).uses_query_stream and start.model.network.config.lm_head:
        base = frozen_copy(model, was).place(device, options.precision)
        teachers.append(MaskedTeacher(base) if base.objective.sees_right else DecoderTeacher(base))
    for teacher in teachers:
        teacher.model.network.requires_grad_(False)
        teacher.model.cast_frozen_layers()
    return teachers


def _settings(options: PretrainOptions, config: NetworkConfig, recipe: Recipe) -> dict[str, Any]:
    """What a resumed run must keep, under the names of the flags."""
    return {
        "recipe": options.recipe or "fast",
        "size": None if options.init else options.size or (None if options.width else "tiny"),
        **{name: getattr(options, name) for name in ("layers", "width", "heads", "ff_width")},
        "init": options.init,
        "converted": is_converted(config) or None,
        "lora": options.lora,
        **{name: getattr(options, name) for name in _CONVERSION_OPTIONS},
        "positions": config.positions,
        "dropout": config.dropout,
        "vocab_size": options.vocab_size,
        "characters": bool(options.characters),
    } | asdict(recipe)


def _conclude(counters: Counters, out: Path, keeps_best: bool) -> None:
    if not counters.latest:
        return
    before, unigram = counters.before["loss"], counters.latest["unigram_loss"]
    after = (counters.best if keeps_best else counters.latest)["loss"]
    say(f"Held-out loss: {before:.3f} before, {after:.3f} after (unigram loss {unigram:.3f}). The model is in {out}")
    if after > counters.best["loss"] + 0.1:
        say(
            f"Warning: the held-out loss was lower, {counters.best['loss']:.3f}, at step {counters.best_step:,}. "
            "The model is learning its text by heart: use more text, a shorter run, or --dropout 0.1"
        )
    elif after > unigram - 0.1:
        say(
            f"Warning: the held-out loss is still {'near' if after < unigram + 0.5 else 'above'} the unigram loss, "
            "so the model makes little use of context. "
            "Train for longer or on more text, or try another --lr"
        )
    elif after > before + _LEAST_RISE:
        say("Warning: the model is worse on this text than it was before; try a lower --lr")
