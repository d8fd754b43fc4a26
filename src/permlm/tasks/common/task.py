"""What a fine-tuning task has to say: how to read examples, encode them, score them and decode them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

from torch import Tensor

from permlm.data.reader import Source
from permlm.engine.batching import packed_batch
from permlm.engine.engine import Engine
from permlm.engine.model import Model
from permlm.errors import UnsupportedError
from permlm.formats.families import FAMILIES
from permlm.messages import arg
from permlm.model.heads import HeadConfig
from permlm.settings import ColumnOptions, DataOptions, FinetuneOptions
from permlm.text.tokenizer import Packed
from permlm.training.job import TrainingBatch

Prediction = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Example:
    texts: tuple[str, ...]
    place: str = field(default="an input", repr=False)  # file and line, for messages
    fields: dict[str, Any] = field(default_factory=dict, repr=False)  # the input's own columns

    @property
    def summary(self) -> str:
        """What identifies it in a line of output."""
        return " | ".join(self.texts)


@dataclass(frozen=True, kw_only=True)
class Item:
    """One row of a training batch: the windows that are read for it, and whatever the task needs to remember."""

    windows: list[Packed]

    @property
    def n_tokens(self) -> int:
        return sum(len(window.ids) for window in self.windows)


class Mistake(NamedTuple):
    true: Any
    predicted: Any
    confidence: float  # the probability of what was predicted; for a number, how far off it is


NO_LABEL = "(none)"
ExampleT = TypeVar("ExampleT", bound=Example)
ItemT = TypeVar("ItemT", bound=Item)


class Task(ABC, Generic[ExampleT, ItemT]):
    metric: ClassVar[str]  # which picks the best checkpoint
    defaults: ClassVar[dict[str, Any]] = {"batch_size": 32, "epochs": 3, "seq_len": 512}
    options: ClassVar[tuple[str, ...]] = ()  # the fields of FinetuneOptions that not every task takes, and it does
    shares_passages: ClassVar[bool] = False  # then examples with the same first text are held out together

    def on(self, model: Model) -> Self:
        """A copy that works with this model. Only `read` and `new_head` can be called without one."""
        task = copy.copy(self)
        task.attach(model)
        return task

    def attach(self, model: Model) -> None:
        assert model.head is not None
        self.model, self.tokenizer, self.engine = model, model.tokenizer, Engine(model)
        self.labels, self.settings = model.head.config.labels, model.head.config.settings
        self.seq_len: int = self.settings.get("seq_len", min(self.engine.abilities.window, self.defaults["seq_len"]))

    @staticmethod
    def family_style(model: Model) -> dict[str, Any]:
        """The fields of HeadConfig that every head of the model's family has."""
        return {"transform": FAMILIES[model.network.config.family].head_style.get("transform", False)}

    @classmethod
    @abstractmethod
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[ExampleT]:
        """Labelled examples. With the `head` of a model, their labels must be ones that it knows."""

    @classmethod
    @abstractmethod
    def new_head(cls, examples: Sequence[ExampleT], model: Model, options: FinetuneOptions) -> HeadConfig: ...

    @abstractmethod
    def inputs(self, source: Source, options: ColumnOptions) -> Iterator[ExampleT]:
        """Examples to predict, which need no labels."""

    @abstractmethod
    def example(self, value: Any) -> ExampleT:
        """An example to predict, from a Python value."""

    @abstractmethod
    def encode(self, example: ExampleT) -> list[ItemT]: ...

    @abstractmethod
    def answers(self, items: Sequence[ItemT]) -> tuple[dict[str, Tensor], int]:
        """The tensors that `loss` and `outputs` need, and the number of terms in the loss."""

    @abstractmethod
    def loss(self, batch: TrainingBatch) -> Tensor:
        """Summed over the batch."""

    @abstractmethod
    def outputs(self, batch: TrainingBatch) -> Sequence[Any]:
        """What `decode` needs, for each item."""

    @abstractmethod
    def decode(self, example: ExampleT, items: Sequence[ItemT], outputs: Sequence[Any]) -> Prediction: ...

    @abstractmethod
    def metrics(self, examples: Sequence[ExampleT], predictions: Sequence[Prediction]) -> dict[str, float]: ...

    def mistakes(self, example: ExampleT, prediction: Prediction) -> list[Mistake]:
        raise UnsupportedError(f"this task cannot list its mistakes; leave out {arg('errors')}")

    def outcomes(self, example: ExampleT, prediction: Prediction) -> list[tuple[str, str]]:
        """The true and the predicted class of each decision. Either may be `NO_LABEL`."""
        raise UnsupportedError(f"this task has no classes; leave out {arg('by_class')}")

    def tune(self, examples: Sequence[ExampleT], predictions: list[Prediction]) -> dict[str, float]:
        """Settings chosen on held-out data. It may revise the predictions to match."""
        return {}

    def training_items(self, examples: Sequence[ExampleT]) -> list[ItemT]:
        return [item for example in examples for item in self.encode(example)]

    def announce_cuts(self) -> None:
        """Say how much text `encode` has left out since the last call."""

    def make_batch(self, items: Sequence[ItemT]) -> TrainingBatch:
        batch = packed_batch([window for item in items for window in item.windows])
        return TrainingBatch(batch, *self.answers(items), n_tokens=sum(item.n_tokens for item in items))

    def run(self, items: Sequence[ItemT]) -> list[Any]:
        """`outputs` for any number of items."""
        lengths = [item.n_tokens for item in items]
        return self.engine.head_outputs(lengths, lambda own: self.make_batch([items[n] for n in own]), self.outputs)

    def predict(self, examples: Sequence[ExampleT]) -> list[Prediction]:
        encoded = [self.encode(example) for example in examples]
        remaining = iter(self.run([item for group in encoded for item in group]))
        return [
            self.decode(example, group, [next(remaining) for _ in group])
            for example, group in zip(examples, encoded, strict=True)
        ]
