"""From the options to the report: one token store, and an ordinary resumable run for each variant and seed."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from permlm.engine.devices import find_device
from permlm.errors import DataError, SettingsError
from permlm.formats.loading import load_model, load_tokenizer
from permlm.messages import arg, say
from permlm.pretraining.prepare import open_source
from permlm.pretraining.pretrain import pretrain
from permlm.pretraining.run_tokens import RunTokens
from permlm.pretraining.stream import Data
from permlm.settings import CompareOptions, DataOptions, EvaluateOptions, FinetuneOptions, PretrainOptions
from permlm.studies.compare.evaluation import SharedEvaluation
from permlm.studies.compare.report import write_report
from permlm.studies.compare.results import SPANS, TASK, Comparison, Trial
from permlm.studies.compare.variants import Variant, recipe_of, shared_options, variants_of
from permlm.tasks.common.finetune import finetune
from permlm.tasks.common.registry import TASKS, evaluate_task, read_examples
from permlm.text.store import TokenStore
from permlm.text.tokenizer import Tokenizer
from permlm.training.config import read_options
from permlm.training.metrics_log import read_rows
from permlm.training.run import Run, open_run
from permlm.training.world import World

REPORT = "report.html"
DEFAULT_STEPS = 500


def compare(sources: Sequence[str], out: Path, given: dict[str, Any]) -> Comparison:
    options = read_options(CompareOptions, given)
    _check(options)
    design = _design(options)
    with open_run(out, "compare", World()) as run:
        comparison = _study(sources, run, options, *design)
    say(f"\nThe report is {out / REPORT}")
    return comparison


def _study(
    sources: Sequence[str],
    run: Run,
    options: CompareOptions,
    variants: list[Variant],
    seq_len: int,
    tokenizer: Tokenizer | None,
) -> Comparison:
    out = run.folder
    store, valid = _stores(sources, run, options, tokenizer)
    data = Data.of(store, valid)
    evaluation = SharedEvaluation(data.held_out, store.tokenizer, seq_len)
    held_out = {"valid": valid and [str(valid.folder)]}
    length: dict[str, Any] = {} if options.steps or options.epochs or options.minutes else {"steps": DEFAULT_STEPS}
    seeds = range(options.seed or 0, (options.seed or 0) + (options.seeds or 1))
    trials: list[Trial] = []
    for seed in seeds:
        for variant in variants:
            say(f"\nRun {len(trials) + 1} of {len(seeds) * len(variants)}: {variant.title}, seed {seed}")
            own = variant._replace(options=variant.options | held_out | length | {"seed": seed})
            try:
                trials.append(_trial(store, out / f"{variant.name}-seed{seed}", own, evaluation, options))
            finally:
                run.worth_keeping |= any(out.glob("*-seed*"))
            # Minutes or epochs would give the variants unequal numbers of tokens, so the first sets the steps.
            length = {"steps": trials[0].log[-1]["step"], "epochs": None, "minutes": None}

    settings: dict[str, Any] = {"corpus": " ".join(sources), "recipe": "fast"}
    settings |= {} if options.init or options.width else {"size": "tiny"}
    settings |= shared_options(options) | {"seed": ", ".join(map(str, seeds)), "steps": length["steps"]}
    settings |= {"tokens read by each run": trials[0].log[-1]["n_tokens"], "tokens to train on": len(data.training)}
    settings |= {"tokens held out": len(data.held_out), "vocabulary": store.tokenizer.vocab_size}
    settings |= {name: value for name, value in options.given().items() if name.startswith("task")}
    metric = TASKS[options.task].metric if options.task else None
    unigram = data.unigram(store.tokenizer.vocab_size)
    spans = {SPANS: trials[0].log[-1]["valid_unigram_loss"]} if options.order else {}
    comparison = Comparison(trials, evaluation.unigram(unigram) | spans, settings, metric)
    write_report(comparison, evaluation, out / REPORT)
    return comparison


def _check(options: CompareOptions) -> None:
    """Whatever can be refused before the training."""
    SettingsError.require(
        os.environ.get("WORLD_SIZE", "1") == "1", "compare runs in one process: start it without torchrun"
    )
    SettingsError.require((options.seq_len or 8) >= 8, f"compare needs a {arg('seq_len')} of 8 or more")
    find_device(options.device)
    if options.task:
        for data in (options.task_data, options.task_test):
            read_examples(TASKS[options.task], str(data), DataOptions(**_columns(options)), None)


def _design(options: CompareOptions) -> tuple[list[Variant], int, Tokenizer | None]:
    """The runs, their window, and their tokenizer unless one is to be learned."""
    init = load_model(options.init, options.revision) if options.init else None
    variants = variants_of(options, init)
    tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else init.tokenizer if init else None
    return variants, recipe_of(variants[0].options, init).seq_len, tokenizer


def _columns(options: CompareOptions) -> dict[str, Any]:
    return {"text": options.text, "label": options.label}


def _stores(
    sources: Sequence[str], run: Run, options: CompareOptions, tokenizer: Tokenizer | None
) -> tuple[TokenStore, TokenStore | None]:
    """The text is tokenised once, for all runs."""
    started = [Run(folder, "pretrain") for folder in sorted(run.folder.glob("*-seed*"))]
    for each in started:
        tokenizer = tokenizer and each.kept_tokenizer(tokenizer)
    tokens = RunTokens(
        run, options, in_use={each.stored(role) for each in started for role in ("data", "held-out data")}
    )
    held_out = open_source(options.valid, options) if options.valid else None
    store, valid = tokens.stores(open_source(sources, options, without=held_out), held_out, tokenizer)
    DataError.require(
        valid is None or len(valid.tokens) >= 8, f"{arg('valid')} is too little text: compare needs 8 tokens or more"
    )
    return store, valid


def _trial(
    store: TokenStore, folder: Path, variant: Variant, evaluation: SharedEvaluation, options: CompareOptions
) -> Trial:
    own = PretrainOptions.of(variant.options)
    model = pretrain([str(store.folder)], folder, own, evaluation.for_curves)
    log = read_rows(folder)
    if own.steps not in (None, step := log[-1]["step"]):
        raise SettingsError(f"{folder} has been trained for {step:,} steps already; give {arg('steps', step)} or more")
    scores = evaluation.measure(model) | ({SPANS: log[-1]["valid_loss"]} if options.order else {})
    if options.task:
        given = {"seed": own.seed, "epochs": options.task_epochs, "device": own.device, "precision": own.precision}
        tuning = FinetuneOptions.of(given | _columns(options))
        # Named after the step, so that longer pretraining is fine-tuned anew.
        task, tuned_folder = TASKS[options.task], folder / f"task-{log[-1]['step']}"
        tuned = finetune(str(folder), str(options.task_data), task, tuned_folder, tuning)
        results = evaluate_task(tuned, [str(options.task_test)], EvaluateOptions(**_columns(options)))
        scores[TASK] = results[task.metric]
    return Trial(variant, own.seed or 0, scores, log)
