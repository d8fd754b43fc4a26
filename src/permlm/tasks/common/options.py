"""Multiple-choice questions, in the layouts of RACE, SWAG, HellaSwag, ARC, MMLU, PIQA, COPA and their like."""

import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from permlm.data.cells import plain_name, spelled
from permlm.data.labels import whole
from permlm.data.reader import Source, read_records
from permlm.data.records import ReadHints, Record, Records, pick
from permlm.errors import DataError
from permlm.messages import arg, excerpt, note
from permlm.settings import ColumnOptions, DataOptions
from permlm.tasks.common.task import Example
from permlm.text.checks import check_text

_PASSAGE = ("article", "passage", "context", "text", "ctx", "premise", "sent1")
_QUESTION = ("question", "question_stem", "goal", "sentence", "sent2")
_OPTIONS = ("options", "choices", "endings")
_OPTION_COLUMN = re.compile(r"(ending|option|choice|sol|answer)(\d|[a-h])|[a-h]")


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


def choice_records(source: Source, options: ColumnOptions) -> Records:
    return read_records(source, ReadHints(options, "json", folders=True))


def choice_example(fields: Any, place: str) -> ChoiceExample:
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


def read_choices(source: Source, options: DataOptions) -> list[ChoiceExample]:
    """One way of naming the answers has to fit the whole file, since "2" can be an index or an option's text."""
    records = choice_records(source, options).whole().sample
    examples = [choice_example(record.fields, record.place) for record in records]
    names = [options.label] if options.label else ["answer", "label", "answerKey"]
    answers = [pick(record.fields, record.place, str | int | float, *names) for record in records]
    ways = list(_WAYS) if all(isinstance(answer, str) for answer in answers) else ["letter", "from-0", "text", "from-1"]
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


_WAYS: dict[str, Callable[[list[str], Sequence[str]], list[str]]] = {
    "letter": lambda options, letters: list(letters[: len(options)]),
    "text": lambda options, letters: [option.strip() for option in options],
    "from-0": lambda options, letters: [str(index) for index in range(len(options))],
    "from-1": lambda options, letters: [str(index + 1) for index in range(len(options))],
}


def _index(way: str, answer: str | float, record: Record) -> int | None:
    options, letters = _options(record.fields, record.place)
    names, typed = _WAYS[way](options, letters), spelled(answer)
    name = typed.upper() if way == "letter" and typed not in (*names, *options) else typed
    return next((names.index(spelling) for spelling in (name, whole(name)) if spelling in names), None)
