"""Questions about passages: SQuAD's and CMRC's files, and their official rules for scoring an answer."""

import re
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import zip_longest
from typing import Any

from permlm.data.cells import spelled, structured
from permlm.data.reader import Source, read_records
from permlm.data.records import ReadHints, Records, pick, pick_offset
from permlm.errors import DataError, import_extra
from permlm.messages import excerpt, report
from permlm.settings import ColumnOptions
from permlm.tasks.common.metrics import f1
from permlm.tasks.common.task import Example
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


def question_records(source: Source, options: ColumnOptions) -> Records:
    """One flat record for each question."""
    return read_records(source, ReadHints(options, "json", folders=True))


def texts_of(record: Any, place: str) -> tuple[str, str]:
    passage, question = pick(record, place, str, "context", "passage"), pick(record, place, str, "question")
    return check_text(passage, place), check_text(question, place)


def read_squad(source: Source, options: ColumnOptions) -> list[QaExample]:
    examples = []
    moved: list[str] = []
    absent: list[str] = []
    for place, record, _ in question_records(source, options):
        passage, question = texts_of(record, place)
        answers, spans = [], []
        for entry in _answers(record, place):
            typed = str(pick(entry, place, str | int | float, "text"))
            DataError.require(text := typed.strip(), f"{place}: an answer is empty")
            has_start = entry.get("answer_start") not in (None, "")
            stated = pick_offset(entry, place, "answer_start") + typed.index(text) if has_start else 0
            found = [match.start() for match in re.finditer(f"(?={re.escape(text)})", passage)]
            if not found or (has_start and stated not in found):
                (moved if found else absent).append(f"{place}, {excerpt(text)}")
            answers.append(text)
            spans += [(start, start + len(text)) for start in sorted(found, key=lambda at: abs(at - stated))[:1]]
        examples.append(
            QaExample(texts=(passage, question), answers=tuple(answers), span=next(iter(spans), None), place=place)
        )
    report("Repaired the wrong answer_start of", "answer", moved)
    report("Not in their passage, so used for scoring only:", "answer", absent)
    if are_chinese([example.texts[0] for example in examples]):
        import_extra("nltk.tokenize", "cmrc")  # so that its absence shows now, and not after some training
    return examples


def _answers(record: Any, place: str) -> list[dict[str, Any]]:
    """Each with its `text`, and its `answer_start` if the file gives one."""
    if spelled(pick(record, place, bool | int | str, "is_impossible", optional=True)).lower() in ("true", "1"):
        return []
    listed = structured(pick(record, place, list | dict | str | int | float, "answers", "answer", "answer_text"))
    if isinstance(listed, dict):  # the datasets library keeps texts and starts in two lists
        texts, starts = pick(listed, place, list | str, "text"), listed.get("answer_start")
        pairs = zip_longest(*(x if isinstance(x, list) else [x] for x in (texts, starts)))
        return [{"text": text, "answer_start": start} for text, start in pairs if text is not None]
    if isinstance(listed, list):
        return [entry if isinstance(entry, dict) else {"text": entry} for entry in listed]
    return [{"text": listed, "answer_start": record.get("answer_start")}] if spelled(listed) else []


def are_chinese(passages: Sequence[str]) -> bool:
    """Whether most of them are."""
    return 2 * sum(4 * len(re.findall(f"[{_HAN}]", text)) > len(text) for text in passages) > len(passages)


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
    """CMRC's rule: cut into Chinese characters and Treebank words, and take the longest run that both texts have."""
    treebank = import_extra("nltk.tokenize", "cmrc").NLTKWordTokenizer()
    guess, answer = (text.lower().strip().translate(_CMRC_PUNCTUATION) for text in (guess, answer))
    ours, theirs = (
        [word for part in re.split(f"([{_HAN}])", text) if part for word in treebank.tokenize(part)]
        for text in (guess, answer)
    )
    shared = SequenceMatcher(None, ours, theirs, autojunk=False).find_longest_match().size
    return float(guess == answer), f1(shared, len(ours), len(theirs)) if answer else float(not guess)
