"""`permlm pretrain`, from the options to the trained model."""

from collections.abc import Sequence
from pathlib import Path

import torch

from permlm.data.corpus import Corpus
from permlm.data.reader import Source
from permlm.engine.determinism import own_randomness, seed_generators
from permlm.engine.model import Model
from permlm.engine.modes import cast_frozen_layers
from permlm.engine.provenance import Pretraining
from permlm.engine.weights import skeleton
from permlm.errors import SettingsError
from permlm.formats.adapters import Unmerged
from permlm.formats.loading import load_model, load_tokenizer
from permlm.messages import arg, note, say, warn
from permlm.model.objectives import objective_named
from permlm.pretraining.config import PretrainConfig
from permlm.pretraining.conversion_job import ConversionJob
from permlm.pretraining.heldout import HeldOut
from permlm.pretraining.prepare import open_source
from permlm.pretraining.pretraining_job import PretrainingJob, Probe
from permlm.pretraining.run_tokens import RunTokens
from permlm.pretraining.sampler import Sampler
from permlm.pretraining.start import continued_model, converted, frozen_copy, new_model, warm_start
from permlm.pretraining.stream import Data
from permlm.pretraining.teachers import DecoderTeacher, ForeignTeacher, MaskedTeacher, Teacher
from permlm.settings import PretrainOptions
from permlm.text.store import TokenStore
from permlm.text.vocabulary import DEFAULT_VOCAB_SIZE
from permlm.training.adapters import adapt, model_of_run, open_start
from permlm.training.checkpoints import Counters
from permlm.training.footprint import require_room, state_bytes
from permlm.training.in_memory import NOTHING, InMemory
from permlm.training.loop import train
from permlm.training.run import Run, open_run
from permlm.training.world import join_world, training_device

_LEAST_RISE = 0.02  # nats; a few steps move the held-out loss by less, in either direction
_HELD_OUT_STATES = 50_000_000  # tokens × width × layers in one evaluation
_SMALL_HELD_OUT_TOKENS = 12_000  # a small corpus's held-out text is read until there are so many, with other targets
_SMALL_LABEL_NOISE = 0.2


def pretrain(
    sources: Sequence[Source],
    out: Path,
    options: PretrainOptions,
    probe: Probe | None = None,
    given: InMemory = NOTHING,
) -> Model:
    if options.add_tokens and not options.init:
        raise SettingsError(f"{arg('add_tokens')} needs {arg('init')}; a new tokenizer finds its own terms")
    device = training_device(options.device)
    with join_world(device) as world, own_randomness(device):
        seed_generators(options.seed or 0, device)
        held_out = options.valid if given.valid is None else [given.valid]
        valid = open_source(held_out, options) if held_out else None
        corpus = open_source(sources, options, without=valid)
        with open_run(out, "pretrain", world) as run:
            model = _train(corpus, valid, options, probe, given, run, device)
    return model or model_of_run(out, options, device)


def _train(
    corpus: Corpus | TokenStore,
    valid: Corpus | TokenStore | None,
    options: PretrainOptions,
    probe: Probe | None,
    given: InMemory,
    run: Run,
    device: torch.device,
) -> Model | None:
    """Gives the trained model, unless the one in the run's folder differs from it."""
    start = open_start(given.model or options.init, options, run) if options.init else None
    earlier = continued_model(start.model, options) if start else None
    # A run that an earlier release started without a conversion goes on without one.
    if earlier and (not run.started or run.stored("converted")):
        earlier = converted(earlier, options)

    config = PretrainConfig.of(options, earlier, given)
    order = config.recipe.order
    run.bind(config.fixed | {"order function": order and order.fingerprint(config.recipe.seq_len)})

    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
    tokens = RunTokens(run, options, vocab_size=32_000 if config.network.width > 256 else DEFAULT_VOCAB_SIZE)
    store, valid_store = tokens.stores(corpus, valid, earlier.tokenizer if earlier else tokenizer)
    config.recipe.require_text(len(store.tokens))
    data = Data.of(store, valid_store)
    config = config.fitted(data.tokenizer, len(data.training), run)

    if not earlier:  # a new network's weights are not lazy, so it is measured before they are drawn
        shapes = skeleton(config.network, data.tokenizer, Pretraining(), None)
        require_room(state_bytes(shapes, [], config.training), config.training, run.world, device)
    model = _model(config, start, earlier, data, run)
    job = _job(config, model, start, data, device, run.precision(options, device))
    job.probe = probe
    counters = train(job, config.schedule(job.sampler.steps_per_epoch), run)
    _conclude(counters, run.folder, keeps_best=config.is_small_corpus)
    return None if config.lora or config.is_small_corpus or options.shard else model


def _model(config: PretrainConfig, start: Unmerged | None, earlier: Model | None, data: Data, run: Run) -> Model:
    recipe, model = config.recipe, earlier or new_model(config.network, data.tokenizer)
    if config.warm_starts and not run.started:
        warm_start(model.network, data, recipe.objective, config.is_small_corpus)
    if config.lora:
        adapt(model, start, config.lora)
    run.bind({"base model": model.base and model.base.sha256})
    model.tokenizer = data.tokenizer
    earlier_seq_len = earlier.pretraining.longest_seq_len if earlier else 0
    model.pretraining = Pretraining(
        recipe.objective.name, recipe.seq_len, recipe.mem_len, data.text_end, earlier_seq_len
    )
    model.card = {"settings": {name: value for name, value in config.fixed.items() if value is not None}}
    return model


def _job(
    config: PretrainConfig, model: Model, start: Unmerged | None, data: Data, device: torch.device, precision: str
) -> PretrainingJob:
    network, recipe, mix, training = config.network, config.recipe, config.mix, config.training
    teachers = _teachers(model, start, mix.teacher, device, precision) if mix and mix.teacher_share and start else []
    model.place(device, precision, reads=False)
    sampler = Sampler(data.training, data.tokenizer, recipe, model.framed, training.batch_size, training.seed)
    max_tokens = min(50_000, max(8192, _HELD_OUT_STATES // (network.width * network.n_layers)))
    min_tokens = _SMALL_HELD_OUT_TOKENS if config.is_small_corpus else 0
    held_out = HeldOut(model, data.held_out, recipe.seq_len, max_tokens, min_tokens)
    parts = model, sampler, held_out, data.unigram(network.vocab_size)
    job = ConversionJob(*parts, mix, teachers) if mix else PretrainingJob(*parts)
    if config.is_small_corpus:
        job.best_by, job.label_noise = "loss", _SMALL_LABEL_NOISE
        note(f"The corpus is small, so the run has a dropout of {network.dropout} and keeps its best weights")
    return job


def _teachers(model: Model, start: Unmerged, name: str | None, device: torch.device, precision: str) -> list[Teacher]:
    """The decoder that --teacher names; and the frozen base, if it is at hand and has a head to predict with."""
    teachers: list[Teacher] = []
    if name:
        decoder = load_model(name).place(device, precision, reads=False)
        is_decoder = decoder.tokenizer.special.layout == "decoder" and decoder.network.config.lm_head
        SettingsError.require(
            is_decoder and not decoder.objective.uses_query_stream,
            f"{arg('teacher', name)} must be a left-to-right language model, such as GPT-2 or SmolLM2",
        )
        teachers.append(ForeignTeacher(decoder, model))
    was = start.base_pretraining
    if was and not objective_named(was.objective).uses_query_stream and start.model.network.config.lm_head:
        base = frozen_copy(model, was).place(device, precision, reads=False)
        teachers.append(MaskedTeacher(base) if base.objective.sees_right else DecoderTeacher(base))
    for teacher in teachers:
        teacher.model.network.requires_grad_(False)
        cast_frozen_layers(teacher.model)
    return teachers


def _conclude(counters: Counters, out: Path, keeps_best: bool) -> None:
    if not counters.latest:
        return
    before, unigram = counters.before["loss"], counters.latest["unigram_loss"]
    after = (counters.best if keeps_best else counters.latest)["loss"]
    say(f"Held-out loss: {before:.3f} before, {after:.3f} after (unigram loss {unigram:.3f}). The model is in {out}")
    if after > counters.best["loss"] + 0.1:
        warn(
            f"the held-out loss was lower, {counters.best['loss']:.3f}, at step {counters.best_step:,}. "
            f"The model is learning its text by heart: use more text, a shorter run, or {arg('dropout', 0.1)}"
        )
    elif after > unigram - 0.1:
        warn(
            f"the held-out loss is still {'near' if after < unigram + 0.5 else 'above'} the unigram loss, "
            "so the model makes little use of context. "
            f"Train for longer or on more text, or try another {arg('lr')}"
        )
    elif after > before + _LEAST_RISE:
        warn(f"the model is worse on this text than it was before; try a lower {arg('lr')}")
