"""The two recipes, as defaults that the user's options override."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

from permlm.engine.provenance import Pretraining
from permlm.errors import DataError, SettingsError
from permlm.formats.families import FAMILIES
from permlm.messages import arg
from permlm.model.config import SIZES, NetworkConfig
from permlm.model.objectives import Objective, objective_named
from permlm.pretraining.orders import Order
from permlm.settings import PretrainOptions
from permlm.training.in_memory import NOTHING, InMemory

_SEPARATORS = 4  # the most that two segments add


@dataclass(frozen=True)
class Recipe:
    """How windows, targets and orders are drawn."""

    objective: Objective
    seq_len: int
    predict_fraction: float
    spans: bool = True
    mem_len: int = 0
    reuse_len: int = 0
    two_segments: bool = False
    reversed_rows: bool = False
    run_share: float = 0.0  # of the rows, whose targets are one unbroken stretch with little or no context
    order: Order | None = None  # of every row. Without one, the recipe mixes orders of its own

    def __post_init__(self) -> None:
        seq_len, reuse_len = self.seq_len, self.reuse_len
        window, reused = arg("seq_len", seq_len), arg("reuse_len", reuse_len)
        SettingsError.require(reuse_len <= seq_len, f"{reused} must be at most {window}")
        SettingsError.require(
            self.n_targets or self.objective.predicts_every_token,
            f"{arg('predict_fraction')} {self.predict_fraction:.3g} of {window} is less than one target",
        )
        SettingsError.require(
            not self.two_segments or seq_len - reuse_len >= _SEPARATORS + 2,
            f"two segments need {_SEPARATORS + 2} tokens after {reused}, and {arg('seq_len')} is {seq_len}; "
            f"change those, or give {arg('two_segments', False)}",
        )
        SettingsError.require(
            not self.order or self.objective.uses_query_stream,
            f"{arg('order')} is for {arg('objective', 'plm')}; {self.objective.name} has no order to choose",
        )

    def require_text(self, n_tokens: int) -> None:
        needed = 2 * (self.seq_len + self.mem_len) + 64
        if n_tokens < needed:
            window = arg("seq_len", self.seq_len)
            raise DataError(f"too little text: {n_tokens:,} tokens, where {window} needs {needed:,} or more")

    @property
    def n_targets(self) -> int:
        return int(self.seq_len * self.predict_fraction + 1e-6)


@dataclass(frozen=True)
class Mix:
    """How a conversion mixes its rows and its labels."""

    teacher: str | None = None  # a decoder's name
    gap_share: float = 0.4  # of the rows; the others are open-ended
    teacher_share: float = 0.7  # of a label, where a teacher gives one
    token_clip: float | None = None  # the most that a token's gradient may be, over its text's median

    def has_gaps(self, row: int) -> bool:
        """The rows with gaps are evenly spaced."""
        return math.ceil(round((row + 1) * self.gap_share, 6)) > math.ceil(round(row * self.gap_share, 6))


def is_converted(config: NetworkConfig) -> bool:
    return config.placeholders or config.query_start == "left"


def choose_recipe(
    options: PretrainOptions, config: NetworkConfig, earlier: Pretraining | None, objects: InMemory = NOTHING
) -> Recipe:
    """`earlier` is the pretraining of the --init model, and `config` its network after any conversion."""
    paper, seq_len = options.recipe == "paper", _window(options, config.width)
    if not config.supports_memory:
        for name in ("mem_len", "reversed_rows"):
            SettingsError.require(
                not getattr(options, name), f"{arg(name)} needs relative positions, and these are {config.positions}"
            )
    values: dict[str, Any] = {"objective": "plm", "predict_fraction": 1 / 2, "run_share": 0.25}
    if earlier:
        values["predict_fraction"] = 1 / 4 if is_converted(config) else 1 / 3
        seq_len = min(seq_len, config.position_limit or seq_len)
        if earlier.text_end is not None:  # permlm trained it, so it goes on as it was
            values |= {"objective": earlier.objective, "mem_len": earlier.mem_len}
            seq_len = earlier.seq_len
    seq_len = values["seq_len"] = options.seq_len or seq_len
    if paper:
        values |= {"predict_fraction": 1 / 6, "run_share": 0.0, "two_segments": not config.causal}
        if config.supports_memory:
            mem_len = values.get("mem_len") or seq_len * 3 // 4
            values |= {"mem_len": mem_len, "reuse_len": seq_len // 2, "reversed_rows": True}
    if config.placeholders and options.reuse_len:
        raise SettingsError(f"{arg('reuse_len')} does not go with placeholders")
    given = options.given()
    values |= {field.name: given[field.name] for field in fields(Recipe) if field.name in given}
    values["objective"] = objects.objective or objective_named(values["objective"])
    order = objects.order or options.order
    values["order"] = None if order is None else Order.of(order)
    return Recipe(**values)


def new_network(options: PretrainOptions, vocab_size: int, mask_id: int) -> NetworkConfig:
    paper = options.recipe == "paper"
    family = FAMILIES["bert" if options.positions == "absolute" else "xlnet"]
    dropout = 0.1 * paper if options.dropout is None else options.dropout
    mask = {"mask_id": mask_id} if family.architecture.get("query_start") == "mask" else {}
    config = family.config(**_shape(options), **mask, vocab_size=vocab_size, dropout=dropout)
    seq_len = _window(options, config.width)
    if config.position_limit:
        return replace(config, max_positions=seq_len)
    # Short windows never show long distances. Clamping lets the network read longer ones all the same.
    return replace(config, clamp_len=None if paper else seq_len // 2)


def _shape(options: PretrainOptions) -> dict[str, Any]:
    """The shape of --size, overridden by --layers, --width and so on. What is not given follows the width."""
    fitting = next((name for name, shape in SIZES.items() if shape["width"] >= (options.width or 0)), "large")
    shape = SIZES[options.size or fitting]
    width = options.width or shape["width"]
    # A head needs an even width, since each sine has its cosine.
    counts = [count for count in range(1, width) if width % (2 * count) == 0]
    SettingsError.require(counts, f"{arg('width')} must be even, not {width}")
    n_heads = options.heads or min(counts, key=lambda count: abs(width / count - (64 if width >= 256 else 32)))
    if n_heads not in counts:
        listed = ", ".join(map(str, counts[:12]))
        raise SettingsError(f"{arg('heads', n_heads)} must divide a width of {width} into even parts, as {listed} do")
    sizes = {"n_layers": options.layers or shape["n_layers"], "ff_width": options.ff_width or 4 * width}
    return shape | sizes | {"width": width, "n_heads": n_heads, "head_width": width // n_heads}


def _window(options: PretrainOptions, width: int) -> int:
    if options.seq_len:
        return options.seq_len
    if options.recipe == "paper":
        return 512 if width > 256 else 256 if width > 128 else 128
    return 128 if width > 256 else 64


def training_defaults(options: PretrainOptions, config: NetworkConfig, recipe: Recipe) -> dict[str, Any]:
    paper, narrowness = options.recipe == "paper", 128 / config.width
    optimizer = options.optimizer or ("adamw" if paper or options.init else "muon")
    if options.lora:
        lr = {"adamw": 1e-3, "muon": 4e-3}[optimizer]
    elif options.init:
        lr = {"adamw": min(1e-3, 1e-4 * (6 * narrowness) ** 1.3), "muon": 2e-3 * narrowness}[optimizer]
    else:
        lr = {"adamw": 2e-3 * narrowness, "muon": 0.02 * narrowness**0.5}[optimizer]
    tokens = 1024 if options.init else 2048 if config.width <= 256 else 8192
    return {
        "batch_size": max(2, tokens // recipe.seq_len),
        "optimizer": optimizer,
        "lr": lr,
        "warmup": 0.08 if optimizer == "adamw" else 0.02,
        "cooldown": 1.0 if paper else 0.7,
        "weight_decay": 0.01,
        "adam_beta2": 0.999 if paper else 0.98,
        "n_evaluations": 10 if config.width <= 256 else 3,
    }
