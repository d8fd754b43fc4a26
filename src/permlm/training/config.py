"""A run's training settings, with every default filled in."""

import math
import tomllib
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Literal, Self, TypeVar

from permlm.data.textfile import TextFile
from permlm.errors import SettingsError
from permlm.messages import arg
from permlm.settings import DURATIONS, TrainingOptions
from permlm.storage import fields_of

Kind = TypeVar("Kind", bound=TrainingOptions)


def read_options(kind: type[Kind], given: dict[str, Any]) -> Kind:
    """The settings of the TOML file, if there is one, under those that were given directly."""
    options = _with_config(kind, kind.of(given))
    int8, shard = arg("precision", "int8"), arg("shard", True)
    SettingsError.require(
        options.precision != "int8" or "lora" in options.given(), f"{int8} cannot train without {arg('lora')}"
    )
    SettingsError.require(options.shard or not options.shard_size, f"{arg('shard_size')} needs {shard}")
    SettingsError.require(not (options.shard and options.compile), f"{shard} does not go with {arg('compile')}")
    if clash := clash_with(options.precision, options):
        raise SettingsError(f"{arg('precision', options.precision)} cannot train with {clash}")
    return options


def clash_with(precision: str | None, options: TrainingOptions) -> str | None:
    """A flag that was given, and that cannot train in this precision."""
    if precision in ("int8", "fp16") and options.shard:
        return arg("shard", True)
    return arg("compile") if precision == "int8" and options.compile else None


def _with_config(kind: type[Kind], options: Kind) -> Kind:
    if options.config is None:
        return options
    try:
        table = tomllib.loads("\n".join(TextFile(Path(options.config)).lines()))
    except tomllib.TOMLDecodeError as error:
        raise SettingsError(f"{options.config} is not valid TOML: {error}") from error
    with fields_of(Path(options.config), SettingsError):
        stored = kind.of({key.replace("-", "_"): value for key, value in table.items()}).given()
    if any(name in options.given() for name in DURATIONS):
        stored = {name: value for name, value in stored.items() if name not in DURATIONS}
    return kind.of(stored | options.given())


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    batch_size: int
    optimizer: Literal["adamw", "muon"]
    lr: float
    warmup: float  # the share of the run over which the rate rises
    cooldown: float  # the share, at the end, over which it falls to zero
    weight_decay: float
    adam_beta2: float = 0.999
    layer_decay: float = 1.0
    head_lr: float | None = None  # of a task's head, in place of `lr`
    seed: int = 0

    # These may change when a run is resumed.
    steps: int | None = None
    epochs: float | None = None  # until `in_steps`
    minutes: float | None = None
    micro_batch: int | None = None
    save_every: int | None = None
    log_every: int = 10
    eval_every: int | None = None
    n_evaluations: int = 10  # spread over the run, unless `eval_every` is given
    recompute: bool = False
    compile: bool = False
    tensorboard: bool = False
    shard: bool = False
    shard_size: int | None = None

    @classmethod
    def of(cls, options: TrainingOptions, defaults: dict[str, Any]) -> Self:
        given = options.given()
        if any(name in given for name in DURATIONS):
            defaults = {name: value for name, value in defaults.items() if name not in DURATIONS}
        values = defaults | given
        return cls(**{field.name: values[field.name] for field in fields(cls) if field.name in values})

    def in_steps(self, steps_per_epoch: float) -> Self:
        return replace(self, epochs=None, steps=math.ceil(self.epochs * steps_per_epoch)) if self.epochs else self

    def n_shards(self, n_processes: int) -> int:
        """How many processes hold one copy of the weights between them."""
        count = self.shard_size or (n_processes if self.shard else 1)
        SettingsError.require(
            n_processes % count == 0, f"{arg('shard_size', count)} must divide the number of processes, {n_processes}"
        )
        return count

    def fixed(self) -> dict[str, Any]:
        """The settings that a resumed run must keep."""
        names = ("batch_size", "optimizer", "lr", "warmup", "weight_decay", "layer_decay", "seed")
        return {name: getattr(self, name) for name in names}

    def progress(self, step: float, seconds: float) -> float:
        """From 0 to 1, by whichever limit is nearer."""
        return min(1.0, max(step / (self.steps or math.inf), seconds / 60 / (self.minutes or math.inf)))

    def rate_factor(self, step: int, seconds: float) -> float:
        """The share of the peak rate for the update that follows `step` finished ones."""
        progress = self.progress(step + 0.5, seconds)
        rise = progress / self.warmup if self.warmup else 1.0
        return min(1.0, rise, (1 - progress) / min(self.cooldown, 1 - self.warmup + 1e-9))
