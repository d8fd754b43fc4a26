"""choice: the right option for a question, often about a passage."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.data.reader import Source
from permlm.engine.model import Model
from permlm.model.heads import BLOCKED, HeadConfig
from permlm.settings import ColumnOptions, DataOptions, FinetuneOptions
from permlm.tasks.common.options import ChoiceExample, choice_example, choice_records, read_choices
from permlm.tasks.common.sequence import SequenceItem, SequenceTask
from permlm.tasks.common.task import Mistake, Prediction
from permlm.training.job import TrainingBatch


class Choice(SequenceTask[ChoiceExample]):
    metric = "accuracy"
    defaults: ClassVar = {"batch_size": 8, "epochs": 3, "seq_len": 512}
    shares_passages = True

    @classmethod
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[ChoiceExample]:
        return read_choices(source, options)

    @classmethod
    def new_head(cls, examples: Sequence[ChoiceExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        return HeadConfig("choice", "choice", **cls.head_style(model, options))

    def inputs(self, source: Source, options: ColumnOptions) -> Iterator[ChoiceExample]:
        return (choice_example(record.fields, record.place) for record in choice_records(source, options))

    def example(self, value: Any) -> ChoiceExample:
        return choice_example(value, "an input")

    def sequences(self, example: ChoiceExample) -> list[tuple[str, ...]]:
        passage, question = example.texts[:2]
        # In a cloze question the option takes the place of the blank.
        asked = [question.replace("_", x) if question.count("_") == 1 else f"{question} {x}" for x in example.options]
        return [(passage, text.strip()) for text in asked]

    def target(self, example: ChoiceExample) -> float:
        return example.answer or 0

    def _logits(self, batch: TrainingBatch) -> Tensor:
        """[questions, options], where questions may have different numbers of options."""
        rows = self.scores(batch)[:, 0].split(batch.answers["n_sequences"].tolist())
        return torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=BLOCKED)

    def loss(self, batch: TrainingBatch) -> Tensor:
        return F.cross_entropy(self._logits(batch), batch.answers["targets"].long(), reduction="sum")

    def outputs(self, batch: TrainingBatch) -> Sequence[Any]:
        return self._logits(batch).softmax(-1).tolist()

    def decode(self, example: ChoiceExample, items: Sequence[SequenceItem], outputs: Sequence[Any]) -> Prediction:
        probabilities = outputs[0][: len(example.options)]
        best = probabilities.index(max(probabilities))
        return {"option": example.options[best], "index": best, "probabilities": probabilities}

    def outcomes(self, example: ChoiceExample, prediction: Prediction) -> list[tuple[str, str]]:
        return [(f"option {(example.answer or 0) + 1}", f"option {prediction['index'] + 1}")]

    def mistakes(self, example: ChoiceExample, prediction: Prediction) -> list[Mistake]:
        mistake = Mistake(example.options[example.answer or 0], prediction["option"], max(prediction["probabilities"]))
        return [] if prediction["index"] == example.answer else [mistake]

    def metrics(self, examples: Sequence[ChoiceExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        right = sum(example.answer == guess["index"] for example, guess in zip(examples, predictions, strict=True))
        return {"accuracy": right / len(examples)}
