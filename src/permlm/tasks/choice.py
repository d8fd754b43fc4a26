"""choice: the right option for a question, often about a passage.

It reads the layouts of RACE, SWAG, HellaSwag, ARC, MMLU, PIQA, COPA and their like.
"""

import re
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.data.cells import plain_name, spelled
from permlm.data.labels import whole
from permlm.data.reader import Source, read_records
from permlm.data.records import ReadHints, Record, Records, pick
from permlm.engine.model import Model
from permlm.errors import DataError
from permlm.messages import arg, excerpt, note
from permlm.model.heads import BLOCKED, HeadConfig
from permlm.settings import ColumnOptions, DataOptions, FinetuneOptions
from permlm.tasks.common.sequence import SequenceItem, SequenceTask
from permlm.tasks.common.task import Example, Mistake, Prediction
from permlm.text.checks import check_text
from permlm.training.job import TrainingBatch

_PASSAGE = ("article", "passage", "context", "text", "ctx", "premise", "sent1")
_QUESTION = ("question", "question_stem", "goal", "sentence", "sent2")
_OPTIONS = ("options", "choices", "endings")
_OPTION_COLUMN = re.compile(r"(ending|option|choice|sol|answer)(\d|[a-h])|[a-h]")
# The ways in which a file may name the right option. Each gives the names of all options.
_WAYS: dict[str, Callable[[list[str], Sequence[str]], list[str]]] = {
    "letter": lambda options, letters: list(letters[: len(options)]),
    "text": lambda options, letters: [option.strip() for option in options],
    "from-0": lambda options, letters: [str(index) for index in range(len(options))],
    "from-1": lambda options, letters: [str(index + 1) for index in range(len(options))],
}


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
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[ChoiceExample]:
        """One way of naming the answers has to fit the whole file, since "2" can be an index or an option's text."""
        records = _records(source, options).whole().sample
        examples = [_example(record.fields, record.place) for record in records]
        names = [options.label] if options.label else ["answer", "label", "answerKey"]
        answers = [pick(record.fields, record.place, str | int | float, *names) for record in records]
        ways = (
            list(_WAYS)
            if all(isinstance(answer, str) for answer in answers)
            else ["letter", "from-0", "text", "from-1"]
        )
        readings = {
            way: [_index(way, answer, record) for answer, record in zip(answers, records, strict=True)]
            for way in ([options.answers] if options.answers else ways)
        }
        fitting = [way for way, indices in readings.items() if None not in indices]
        place = f"{records[0].place} and on" if records else ""
        if fitting and (others := [way for way in fitting if readings[way] != readings[fitting[0]]]):
            note(f"{place}: answers are read as with {arg('answers', fitting[0])}; {others[0]} would fit too")
        elif fitting == ["from-1"] and not options.answers:
            note(f"{place}: the answers count the options from 1 ({arg('answers')} names another way)")
        usable = fitting[:1] or [way for way in readings if way != "from-1" or options.answers]
        for number, (example, answer) in enumerate(zip(examples, answers, strict=True)):
            index = next((index for way in usable if (index := readings[way][number]) is not None), None)
            DataError.require(
                index is not None,
                f"{example.place}: the answer {excerpt(answer)} is no option's letter, index (from 0) or text; "
                f"{arg('answers')} says how to read them",
            )
            examples[number] = replace(example, answer=index)
        return examples

    @classmethod
    def new_head(cls, examples: Sequence[ChoiceExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        return HeadConfig("choice", "choice", **cls.head_style(model, options))

    def inputs(self, source: Source, options: ColumnOptions) -> Iterator[ChoiceExample]:
        return (_example(record.fields, record.place) for record in _records(source, options))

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

    def outcomes(self, example: ChoiceExample, prediction: Prediction) -> list[tuple[str, str]]:
        return [(f"option {(example.answer or 0) + 1}", f"option {prediction['index'] + 1}")]

    def mistakes(self, example: ChoiceExample, prediction: Prediction) -> list[Mistake]:
        mistake = Mistake(example.options[example.answer or 0], prediction["option"], max(prediction["probabilities"]))
        return [] if prediction["index"] == example.answer else [mistake]

    def metrics(self, examples: Sequence[ChoiceExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        right = sum(example.answer == guess["index"] for example, guess in zip(examples, predictions, strict=True))
        return {"accuracy": right / len(examples)}


def _records(source: Source, options: ColumnOptions) -> Records:
    return read_records(source, ReadHints(options, "json", folders=True))


def _example(fields: Any, place: str) -> ChoiceExample:
    options = _options(fields, place)[0]
    DataError.require(len(options) >= 2, f"{place}: a question needs at least two options")
    passage = pick(fields, place, str, *_PASSAGE, optional=True)
    question = pick(fields, place, str, *_QUESTION, optional=passage is not None) or ""
    texts = (passage, question) if passage else (question, "")
    checked = tuple(check_text(text, place) for text in (*texts, *options))
    return ChoiceExample(texts=checked, place=place, fields=dict(fields))


def _options(fields: Any, place: str) -> tuple[list[str], Sequence[str]]:
    """The options, from a list or from a column each; and the letters that name them."""
    listed = pick(fields, place, list | tuple | dict, *_OPTIONS, optional=True)
    if listed is None:
        columns = sorted((name for name in fields if _OPTION_COLUMN.fullmatch(plain_name(name))), key=plain_name)
        DataError.require(columns, f"{place}: the field 'options' is missing")
        cells = [spelled(fields[name]) for name in columns]
        return cells[: max((n for n, cell in enumerate(cells, 1) if cell), default=0)], string.ascii_uppercase
    if isinstance(listed, Mapping):
        texts, letters = (listed["text"], listed.get("label")) if "text" in listed else (listed.values(), listed)
        return list(map(str, texts)), list(map(str, letters or string.ascii_uppercase))
    return [str(option) for option in listed], string.ascii_uppercase


def _index(way: str, answer: str | float, record: Record) -> int | None:
    options, letters = _options(record.fields, record.place)
    names, typed = _WAYS[way](options, letters), spelled(answer)
    name = typed.upper() if way == "letter" and typed not in (*names, *options) else typed
    return next((names.index(spelling) for spelling in (name, whole(name)) if spelling in names), None)
