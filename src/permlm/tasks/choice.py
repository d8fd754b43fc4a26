"""choice: the right option for a question, often about a passage. RACE's folders, and JSON Lines."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.console import excerpt
from permlm.data.decoding import TextFile, field_named
from permlm.data.tables import read_records
from permlm.errors import DataError
from permlm.model.heads import BLOCKED, HeadConfig
from permlm.runtime.model import Model
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common.sequence import SequenceItem, SequenceTask
from permlm.tasks.common.task import Example, Prediction, pick
from permlm.text.checks import check_text
from permlm.training.job import TrainingBatch

_PASSAGE = ("article", "passage", "context", "text")
_OPTIONS = ("options", "choices", "endings")


@dataclass(frozen=True, kw_only=True)
class ChoiceExample(Example):
    """`texts` is the passage (or the question, where there is no passage), the question, and then the options."""

    answer: int | None = None

    @property
    def options(self) -> tuple[str, ...]:
        return self.texts[2:]

    @property
    def summary(self) -> str:
        return self.texts[1] or self.texts[0]


class Choice(SequenceTask[ChoiceExample]):
    metric = "accuracy"
    defaults: ClassVar = {"batch_size": 8, "epochs": 3, "seq_len": 512}
    shares_passages = True

    @classmethod
    def read(cls, file: TextFile, options: DataOptions, head: HeadConfig | None) -> list[ChoiceExample]:
        return [_example(record, place, labelled=True) for place, record in _questions(file)]

    @classmethod
    def new_head(cls, examples: Sequence[ChoiceExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        return HeadConfig("choice", "choice", **cls.head_style(model, options))

    def inputs(self, file: TextFile, options: DataOptions) -> Iterator[ChoiceExample]:
        return (_example(record, place) for place, record in _questions(file))

    def example(self, value: Any) -> ChoiceExample:
        return _example(value, "an input")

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

    def metrics(self, examples: Sequence[ChoiceExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        right = sum(example.answer == guess["index"] for example, guess in zip(examples, predictions, strict=True))
        return {"accuracy": right / len(examples)}


def _questions(source: TextFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """One record for each question. A RACE file holds a passage with several."""
    files = [source]
    if source.path.is_dir():
        paths = sorted(
            path for path in source.path.rglob("[!.]*") if path.suffix.lower() in (".txt", ".json", ".jsonl")
        )
        files = [TextFile(path, source.encoding) for path in paths]
    for file in files:
        for number, record in read_records(file, whole=file.suffix == ".txt"):
            if field_named(record, "questions") is None:
                yield file.at(number), record
                continue
            questions, options = (pick(record, str(file), list, name) for name in ("questions", "options"))
            answers = pick(record, str(file), list, "answers", optional=True) or [None] * len(questions)
            DataError.require(
                len(questions) == len(options) == len(answers),
                f"{file} has unequal numbers of questions, options and answers",
            )
            passage = pick(record, str(file), str, *_PASSAGE)
            for index, entries in enumerate(zip(questions, options, answers, strict=True), 1):
                yield (
                    f"{file}, question {index}",
                    {"article": passage} | dict(zip(("question", "options", "answer"), entries, strict=True)),
                )


def _example(record: Any, place: str, labelled: bool = False) -> ChoiceExample:
    options = [str(option) for option in pick(record, place, list | tuple, *_OPTIONS)]
    DataError.require(len(options) >= 2, f"{place}: a question needs at least two options")
    passage = pick(record, place, str, *_PASSAGE, optional=True)
    question = pick(record, place, str, "question", optional=passage is not None) or ""
    texts = (passage, question) if passage else (question, "")
    answer = _answer(pick(record, place, str | int | float, "answer", "label"), options, place) if labelled else None
    checked = tuple(check_text(text, place) for text in (*texts, *options))
    return ChoiceExample(texts=checked, answer=answer, place=place, fields=dict(record))


def _answer(answer: str | float, options: list[str], place: str) -> int:
    """A letter, an index from 0, or the option's own text."""
    spelled = str(answer).strip()
    letters, indices = list(string.ascii_uppercase[: len(options)]), [str(index) for index in range(len(options))]
    for names, name in [(letters, spelled), (options * isinstance(answer, str), spelled), (letters, spelled.upper())]:
        if name in names:
            return names.index(name)
    if (index := spelled.removesuffix(".0")) in indices:
        return int(index)
    raise DataError(f"{place}: the answer {excerpt(answer)} is no option's letter, index (from 0) or text")
