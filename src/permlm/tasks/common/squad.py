"""Questions about passages: SQuAD's and CMRC's files, and their official rules for scoring an answer."""

import re
import string
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from permlm.console import excerpt, report
from permlm.data.corpus import JSON_SUFFIXES
from permlm.data.decoding import TextFile, field_named
from permlm.data.tables import TABLE_SUFFIXES, read_records, read_table
from permlm.errors import DataError
from permlm.tasks.common.metrics import f1
from permlm.tasks.common.task import Example, pick, pick_offset
from permlm.text.checks import check_text
from permlm.text.normalise import Span

_HAN = "\u4e00-\u9fa5"
# What CMRC's script takes for punctuation. It lists "……" too, but compares single characters, so that never matches.
_CMRC_PUNCTUATION = dict.fromkeys(map(ord, "-:_*^/\\~`+=，。：？！“”；’《》·、「」（）－～『』"))
_ASCII_PUNCTUATION = dict.fromkeys(map(ord, string.punctuation))


@dataclass(frozen=True, kw_only=True)
class QaExample(Example):
    """`texts` is the passage and the question."""

    answers: tuple[str, ...] = ()  # none if the passage does not answer it
    span: Span | None = None  # of the first answer that the passage contains

    @property
    def summary(self) -> str:
        return self.texts[1]


def question_records(file: TextFile) -> Iterator[tuple[str, dict[str, Any]]]:
    """One flat record for each question: from SQuAD's nested JSON, or the rows of JSON Lines or of a table."""
    if file.suffix in TABLE_SUFFIXES - JSON_SUFFIXES:
        table = read_table(file, ["question", "context"])
        yield from ((table.at(row), dict(zip(table.columns, row.cells, strict=True))) for row in table.rows)
        return
    for number, record in read_records(file):
        if field_named(record, "data") is None:
            yield file.at(number), record
            continue
        for a, article in enumerate(pick(record, str(file), list, "data"), 1):
            for p, paragraph in enumerate(pick(article, f"{file}, article {a}", list, "paragraphs"), 1):
                place = f"{file}, article {a}, paragraph {p}"
                context = pick(paragraph, place, str, "context")
                for q, question in enumerate(pick(paragraph, place, list, "qas"), 1):
                    DataError.require(isinstance(question, dict), f"{place}, question {q}: expected an object")
                    yield f"{place}, question {q}", question | {"context": context}


def texts_of(record: Any, place: str) -> tuple[str, str]:
    passage, question = pick(record, place, str, "context", "passage"), pick(record, place, str, "question")
    return check_text(passage, place), check_text(question, place)


def read_squad(file: TextFile) -> list[QaExample]:
    examples = []
    moved: list[str] = []
    absent: list[str] = []
    for place, record in question_records(file):
        passage, question = texts_of(record, place)
        impossible = pick(record, place, bool | int, "is_impossible", optional=True)
        listed = [] if impossible else pick(record, place, list | dict, "answers")
        if isinstance(listed, dict):  # the datasets library keeps texts and starts in two lists
            pairs = zip(pick(listed, place, list, "text"), pick(listed, place, list, "answer_start"), strict=False)
            listed = [{"text": text, "answer_start": start} for text, start in pairs]
        answers, spans = [], []
        for entry in listed:
            typed = str(pick(entry, place, str | int | float, "text"))
            DataError.require(text := typed.strip(), f"{place}: an answer is empty")
            stated = pick_offset({"answer_start": 0} | entry, place, "answer_start") + typed.index(text)
            found = [match.start() for match in re.finditer(f"(?={re.escape(text)})", passage)]
            if stated not in found:
                (moved if found else absent).append(f"{place}, {excerpt(text)}")
            answers.append(text)
            spans += [(start, start + len(text)) for start in sorted(found, key=lambda at: abs(at - stated))[:1]]
        examples.append(
            QaExample(texts=(passage, question), answers=tuple(answers), span=next(iter(spans), None), place=place)
        )
    report("Repaired the wrong answer_start of", "answer", moved)
    report("Not in their passage, so used for scoring only:", "answer", absent)
    return examples


def is_chinese(passage: str) -> bool:
    return 4 * len(re.findall(f"[{_HAN}]", passage)) > len(passage)


def score_answer(guess: str, answers: Sequence[str], chinese: bool) -> tuple[float, float]:
    """Exact match and F1 against the best-fitting answer. With no answers, only an empty guess is right."""
    compare = _compare_chinese if chinese else _compare_english
    answers = [answer for answer in answers if chinese or _english_words(answer)] or [""]
    scores = [compare(guess, answer) for answer in answers]
    return max(exact for exact, _ in scores), max(overlap for _, overlap in scores)


def _english_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_ASCII_PUNCTUATION)).split()


def _compare_english(guess: str, answer: str) -> tuple[float, float]:
    ours, theirs = _english_words(guess), _english_words(answer)
    shared = (Counter(ours) & Counter(theirs)).total()
    return float(ours == theirs), f1(shared, len(ours), len(theirs)) if ours and theirs else float(ours == theirs)


def _compare_chinese(guess: str, answer: str) -> tuple[float, float]:
    """Characters, and Treebank words between them; the overlap is the longest run that both have."""
    from nltk.tokenize import NLTKWordTokenizer

    guess, answer = (text.lower().strip().translate(_CMRC_PUNCTUATION) for text in (guess, answer))
    ours, theirs = (
        [word for part in re.split(f"([{_HAN}])", text) if part for word in NLTKWordTokenizer().tokenize(part)]
        for text in (guess, answer)
    )
    shared = SequenceMatcher(None, ours, theirs, autojunk=False).find_longest_match().size
    return float(guess == answer), f1(shared, len(ours), len(theirs)) if answer else float(not guess)
