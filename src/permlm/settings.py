"""Every option of the commands, once: flags, keyword arguments and TOML keys all come from these classes.

None means "not given". The recipe, the task or the model then decides.
"""

import difflib
import math
import numbers
import os
import types
import typing
from dataclasses import dataclass, fields
from typing import Any, Literal, Self

from permlm.errors import SettingsError
from permlm.messages import arg

MAX_SEQ_LEN = 8192
MAX_BATCH_SIZE = 2**16
MAX_RANK = 1024

Size = Literal["tiny", "small", "base", "large"]
TaskName = Literal["choice", "classify", "multilabel", "qa", "regress", "tag"]
LayoutName = Literal["conll", "fasta", "fasttext", "json", "lines", "parquet", "table", "xlsx"]
DocumentLayout = Literal["text", "lines", "markdown", "latex", "html", "subtitles"]

# The lowest and highest value of each number.
_RANGES: dict[str, tuple[float, float]] = {
    "steps": (1, 10**12),
    "epochs": (1e-9, 10**9),
    "minutes": (1e-9, 10**9),
    "batch_size": (1, MAX_BATCH_SIZE),
    "micro_batch": (1, MAX_BATCH_SIZE),
    "shard_size": (1, MAX_BATCH_SIZE),
    "seq_len": (4, MAX_SEQ_LEN),
    "mem_len": (0, MAX_SEQ_LEN),
    "reuse_len": (0, MAX_SEQ_LEN),
    "lora": (1, MAX_RANK),
    "layers": (1, 1000),
    "width": (8, 2**14),
    "heads": (1, 2**10),
    "ff_width": (1, 2**16),
    "dropout": (0, 0.99),
    "lr": (1e-30, 1e30),
    "warmup": (0, 1),
    "weight_decay": (0, 10),
    "layer_decay": (0.01, 1),
    "seed": (0, 2**63 - 1),
    "save_every": (1, 10**12),
    "log_every": (1, 10**12),
    "eval_every": (1, 10**12),
    "vocab_size": (16, 10**6),
    "predict_fraction": (1e-3, 1),
    "teacher_share": (0, 1),
    "gap_share": (0, 1),
    "token_clip": (1, 10**6),
    "max_examples": (2, 10**12),
    "seeds": (1, 100),
    "other_fraction": (1e-3, 1),
    "task_epochs": (1e-9, 10**9),
}


def suggest(word: str, known: typing.Iterable[str]) -> str:
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def require_known(names: typing.Iterable[str], known: list[str]) -> None:
    for name in names:
        if name not in known:
            raise SettingsError(f"unknown setting '{name}'{suggest(name, known)}")


def check_number(name: str, value: Any, lowest: float, highest: float = math.inf, *, whole: bool = True) -> None:
    kind, noun = (numbers.Integral, "a whole number") if whole else (numbers.Real, "a number")
    SettingsError.require(
        isinstance(value, kind) and not isinstance(value, bool), f"{arg(name)} must be {noun}, not {value!r}"
    )
    bounds = f"at least {lowest:,}" if highest == math.inf else f"from {lowest:,} to {highest:,}"
    SettingsError.require(
        lowest <= value <= highest and abs(value) != math.inf, f"{arg(name)} must be {bounds}, not {value}"
    )


def check_choice(name: str, value: Any, choices: Any) -> None:
    """`choices` is a Literal type."""
    options = typing.get_args(choices)
    SettingsError.require(value in options, f"{arg(name)} must be one of {', '.join(options)}, not {value!r}")


def _checked(name: str, value: Any, annotation: Any) -> Any:
    if typing.get_origin(annotation) in (types.UnionType, typing.Union):
        annotation = typing.get_args(annotation)[0]
    if typing.get_origin(annotation) is Literal:
        check_choice(name, value, annotation)
    elif typing.get_origin(annotation) is list:
        items = value if isinstance(value, list | tuple) else [value]
        return [_checked(name, item, typing.get_args(annotation)[0]) for item in items]
    elif annotation in (int, float):
        check_number(name, value, *_RANGES[name], whole=annotation is int)
        return annotation(value)
    elif annotation is bool:
        SettingsError.require(isinstance(value, bool), f"{arg(name)} must be true or false, not {value!r}")
    else:
        # A path, a torch.device and a column's number all stand for their spelling.
        value = (
            str(value) if isinstance(value, os.PathLike) or name in ("device", "text", "label", "unlabelled") else value
        )
        SettingsError.require(isinstance(value, str), f"{arg(name)} must be a string, not {value!r}")
    return value


@dataclass(frozen=True, kw_only=True)
class Options:
    def __post_init__(self) -> None:
        for field in fields(self):
            if (value := getattr(self, field.name)) is not None:
                object.__setattr__(self, field.name, _checked(field.name, value, field.type))

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        require_known(values, [field.name for field in fields(cls)])
        return cls(**values)

    def given(self) -> dict[str, Any]:
        return {field.name: value for field in fields(self) if (value := getattr(self, field.name)) is not None}


@dataclass(frozen=True, kw_only=True)
class LoadOptions(Options):
    device: str | None = None
    """cpu, cuda, cuda:N or mps. The default, auto, takes the best there is."""
    precision: Literal["fp32", "bf16", "fp16", "int8"] | None = None
    """int8 is the smallest, and the fastest on a CPU. Trained weights stay float32, so it trains only with --lora.

    Default: fp32; for a new run on a GPU that has it, bf16.
    """
    revision: str | None = None
    """Branch, tag or commit of a Hugging Face model."""
    compile: bool | None = None
    """On CUDA, use Triton attention and CUDA graphs. In training, also run the layers through torch.compile."""


@dataclass(frozen=True, kw_only=True)
class ReadOptions(Options):
    encoding: str | None = None
    """Of the input files. Default: UTF-8, or the best guess."""
    layout: LayoutName | None = None
    """Of the input files. lines is one text a line. Default: by each file's name, or else by its content."""
    header: bool | None = None
    """Whether a table's first row names its columns. Default: by its content."""
    quotes: bool | None = None
    """Whether double quotes in a CSV or TSV enclose cells, or are part of the text. Default: by its content."""


@dataclass(frozen=True, kw_only=True)
class DocumentOptions(ReadOptions):
    layout: Literal[DocumentLayout, LayoutName] | None = None  # type: ignore[assignment]
    """Of the input files. text joins wrapped lines; lines does not. Default: by name, or else by content."""


@dataclass(frozen=True, kw_only=True)
class CorpusOptions(ReadOptions):
    documents: Literal["auto", "blank", "line", "file"] | None = None
    """What ends a document in plain text. auto: an empty line, or every line in a file with no empty one."""
    text_field: str | None = None
    """The column that holds the text, in JSON Lines or a table. Default: text, or the likeliest."""


@dataclass(frozen=True, kw_only=True)
class VocabularyOptions(Options):
    tokenizer: str | None = None
    """A spiece.model, a tokenizer.json or a MODEL. Default: train one."""
    vocab_size: int | None = None
    """The most pieces that a new tokenizer may have. Default: 8,000, or 32,000 for base and large."""
    characters: bool | None = None
    """Make a vocabulary with exactly one token for each character."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("vocab_size", "characters"):
            SettingsError.require(
                not (self.tokenizer and getattr(self, name)), f"give {arg('tokenizer')} or {arg(name)}, not both"
            )


@dataclass(frozen=True, kw_only=True)
class PrepareOptions(VocabularyOptions, CorpusOptions):
    pass


@dataclass(frozen=True, kw_only=True)
class TrainingOptions(LoadOptions):
    steps: int | None = None
    """Train for this many updates."""
    epochs: float | None = None
    """Train for this many passes over the data."""
    minutes: float | None = None
    """Train for this long."""
    batch_size: int | None = None
    """Rows in an update, over all processes."""
    micro_batch: int | None = None
    """Rows that a process runs at once. Fewer need less memory and give the same update."""
    seq_len: int | None = None
    """Tokens in a window."""
    dropout: float | None = None
    """Share of activations and attention weights that are dropped."""
    optimizer: Literal["adamw", "muon"] | None = None
    """muon serves the layers' matrices, and leaves the rest to AdamW at 0.3 of its rate."""
    lr: float | None = None
    """The peak learning rate."""
    warmup: float | None = None
    """Share of the run over which the rate rises."""
    weight_decay: float | None = None
    """Decoupled weight decay of the matrices."""
    seed: int | None = None
    """Governs weights, data order, targets and dropout. Default: 0."""
    save_every: int | None = None
    """Steps between checkpoints. Default: about a minute's worth."""
    log_every: int | None = None
    """Steps between rows of metrics.jsonl. Default: 10."""
    eval_every: int | None = None
    """Steps between held-out evaluations."""
    recompute: bool | None = None
    """Activation checkpointing: run each layer again in the backward pass, to save memory."""
    shard: bool | None = None
    """Under torchrun, split the weights, gradients and optimiser state among the processes (FSDP2)."""
    shard_size: int | None = None
    """With --shard: how many processes hold one copy between them, such as those of one machine. Default: all."""
    tensorboard: bool | None = None
    """Also log to DIR/tensorboard."""
    config: str | None = None
    """A TOML file of these settings. Flags override it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        lengths = [arg(name) for name in DURATIONS if getattr(self, name) is not None]
        SettingsError.require(len(lengths) <= 1, f"give only one of {' and '.join(lengths)}")


DURATIONS = ("steps", "epochs", "minutes")


@dataclass(frozen=True, kw_only=True)
class AdapterOptions(Options):
    lora: int | None = None
    """Freeze the weights, and train and store low-rank adapters of this rank. 16 is usual."""


@dataclass(frozen=True, kw_only=True)
class RecipeOptions(TrainingOptions, PrepareOptions, AdapterOptions):
    valid: list[str] | None = None
    """Held-out text. Default: hold out some documents of the corpus."""
    init: str | None = None
    """Continue this MODEL, with its architecture and tokenizer."""
    size: Size | None = None
    """Of a new network. Default: tiny."""
    layers: int | None = None
    """In a new network. Default: as in the smallest --size that is as wide."""
    width: int | None = None
    """Of a new network's states. The rest of its shape, and the default rates, follow it."""
    heads: int | None = None
    """In each attention. Default: one for every 64 of the width, or for every 32 below a width of 256."""
    ff_width: int | None = None
    """Inside each feed-forward block. Default: four times the width."""
    recipe: Literal["fast", "paper"] | None = None
    """fast, the default, learns soonest; paper is the authors' way."""
    positions: Literal["relative", "absolute"] | None = None
    """XLNet's scheme (the default) or BERT's."""
    mem_len: int | None = None
    """Tokens of memory; 0 for none."""
    reuse_len: int | None = None
    """The first part of a window, which sees nothing of the rest and becomes memory; 0 for the whole window."""
    predict_fraction: float | None = None
    """Share of the tokens that are targets."""
    spans: bool | None = None
    """Choose targets in spans of one to five words, not token by token."""
    two_segments: bool | None = None
    """End each window with two segments, the second from elsewhere half of the time."""
    reversed_rows: bool | None = None
    """Read half of the rows backwards."""
    teacher: str | None = None
    """In a conversion: a decoder whose predictions teach open-ended text. It may have another tokenizer."""
    teacher_share: float | None = None
    """In a conversion: the share of a label that a teacher gives. The true token is the rest. Default: 0.7."""
    gap_share: float | None = None
    """In a conversion: the share of the rows that have gaps. The others are open-ended. Default: 0.4."""
    token_clip: float | None = None
    """In a conversion: bound each token's gradient, in each layer, to this many times its text's median."""


@dataclass(frozen=True, kw_only=True)
class PretrainOptions(RecipeOptions):
    add_tokens: list[str] | None = None
    """With --init: a term to add to the vocabulary, or a file with one term a line."""
    objective: Literal["plm", "clm", "mlm"] | None = None
    """plm is permutation modelling (the default), clm left-to-right and mlm masked modelling."""
    order: str | None = None
    """Of prediction, in every row: random, left-to-right, right-to-left, outside-in, or your own MODULE:FUNCTION."""


@dataclass(frozen=True, kw_only=True)
class ColumnOptions(ReadOptions):
    text: list[str] | None = None
    """A column of text, by name or by number from 1. Give it twice for a pair."""
    label: str | None = None
    """The column of labels, by name or by number from 1."""


@dataclass(frozen=True, kw_only=True)
class DataOptions(ColumnOptions):
    label_names: list[str] | None = None
    """The names of the labels 0, 1, 2 and so on. Default: those that a Parquet file stores."""
    label_separator: str | None = None
    """What stands between several labels in one cell; none, if a cell is one label. Default: by the content."""
    unlabelled: str | None = None
    """For classify: what marks a row with no label: a label, "" or none. Default: -1, unless it looks like a class."""
    answers: Literal["letter", "text", "from-0", "from-1"] | None = None
    """For choice: how an answer names its option. Default: by the content."""


@dataclass(frozen=True, kw_only=True)
class EvaluateOptions(DataOptions, CorpusOptions):
    seq_len: int | None = None
    """Tokens in a window of text. Default: as in the model's pretraining."""
    by_class: bool | None = None
    """For a fine-tuned model: also give each class's precision and recall, and a confusion table."""
    errors: str | None = None
    """For a fine-tuned model: a new CSV file with one row for each mistake, the most confident first."""


@dataclass(frozen=True, kw_only=True)
class FinetuneOptions(TrainingOptions, AdapterOptions, DataOptions, VocabularyOptions):
    valid: str | None = None
    """Held-out data, which picks the best checkpoint. Default: a shuffled tenth of DATA."""
    size: Size | None = None
    """Train a new network of this size, in place of a MODEL."""
    summary: Literal["last", "first", "mean", "attention"] | None = None
    """How a text's states become one vector. Default: the state of its <cls> token."""
    span_head: Literal["xlnet", "bert"] | None = None
    """For qa: XLNet's head (the default), or BERT's, whose end ignores the start."""
    truncate: bool | None = None
    """Cut texts to one window, and report how much was cut. Default: read them whole."""
    layer_decay: float | None = None
    """Each layer learns at this share of the rate of the layer above it. Default: 1."""
    max_examples: int | None = None
    """Use only a seeded sample of this many examples of DATA."""


@dataclass(frozen=True, kw_only=True)
class CompareOptions(ColumnOptions, RecipeOptions):
    seeds: int | None = None
    """How many seeds to run, counting up from --seed. Default: 1."""
    order: list[str] | None = None
    """Run plm with each of these orders, in place of clm and mlm. They are named as for pretrain."""
    ablate: list[Literal["positions", "memory", "spans", "reversed-rows", "fraction"]] | None = None
    """Also run plm with this part changed: taken away if the recipe has it, and else added."""
    other_fraction: float | None = None
    """The share of targets for --ablate fraction. Default: 1/6, or 1/7 if that is the recipe's own."""
    task: TaskName | None = None
    """Also fine-tune each model on --task-data, and score it on --task-test."""
    task_data: str | None = None
    """Labelled data to fine-tune on."""
    task_test: str | None = None
    """Other labelled data, for the reported score."""
    task_epochs: float | None = None
    """Passes over --task-data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        together = [self.task, self.task_data, self.task_test]
        wants_task = any([*together, self.task_epochs, self.text, self.label])
        if wants_task and not all(together):
            raise SettingsError(f"to fine-tune, give all of {arg('task')}, {arg('task_data')} and {arg('task_test')}")
        if self.other_fraction and "fraction" not in (self.ablate or []):
            raise SettingsError(f"{arg('other_fraction')} needs {arg('ablate', 'fraction')}")
