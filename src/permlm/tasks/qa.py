"""qa: the span of a passage that answers a question, or no answer."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from permlm.data.reader import Source
from permlm.engine.model import Model
from permlm.messages import report
from permlm.model.heads import BLOCKED, HeadConfig, SpanHead
from permlm.settings import ColumnOptions, DataOptions, FinetuneOptions
from permlm.tasks.common.squad import QaExample, are_chinese, question_records, read_squad, score_answer, texts_of
from permlm.tasks.common.task import Item, Mistake, Prediction, Task
from permlm.text.normalise import Span
from permlm.text.scripts import UNSPACED_CHARACTER, split_words
from permlm.text.spiece import SentencePieceTokenizer
from permlm.text.tokenizer import Tokens
from permlm.training.job import TrainingBatch

_N_STARTS = 5
_OVERLAP = 128  # tokens that two windows of a passage share, at most
_MAX_ANSWER = 64  # tokens, unless training had longer answers
_APART = rf"\s*(?:{UNSPACED_CHARACTER}|(?:(?!\s*{UNSPACED_CHARACTER})[\s\S])+)"


@dataclass(frozen=True, kw_only=True)
class QaItem(Item):
    first: int  # the index in the window at which its part of the passage starts
    offsets: list[Span]  # of that part's tokens
    answer: tuple[int, int] | None  # the indices of its first and last token, if this window has all of it


class _Best(NamedTuple):
    start: int
    end: int
    log_prob: float
    no_answer: float


class Qa(Task[QaExample, QaItem]):
    metric = "f1"
    defaults: ClassVar = {"batch_size": 16, "epochs": 2, "seq_len": 384}
    options = ("span_head",)
    shares_passages = True

    def attach(self, model: Model) -> None:
        super().attach(model)
        assert isinstance(model.head, SpanHead)
        self.head = model.head
        self._tokens = lru_cache(16)(self._tokenise)  # questions about one passage come together
        self._cut_questions: list[str] = []

    @classmethod
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[QaExample]:
        return read_squad(source, options)

    @classmethod
    def new_head(cls, examples: Sequence[QaExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        settings: dict[str, Any] = {"characters_apart": isinstance(model.tokenizer, SentencePieceTokenizer)}
        settings["no_answer_threshold"] = None if all(example.answers for example in examples) else 0.0
        return HeadConfig(
            "qa", "span", **cls.family_style(model), end_given_start=options.span_head != "bert", settings=settings
        )

    def inputs(self, source: Source, options: ColumnOptions) -> Iterator[QaExample]:
        for place, record, _ in question_records(source, options):
            yield QaExample(texts=texts_of(record, place), place=place, fields=record)

    def example(self, value: Any) -> QaExample:
        if isinstance(value, list | tuple) and len(value) == 2:
            value = {"question": value[0], "context": value[1]}
        return QaExample(texts=texts_of(value, "an input"))

    def _tokenise(self, text: str) -> Tokens:
        """A Chinese answer can end inside a piece of several characters, so those are kept apart."""
        tokens = Tokens([], [])
        for start, end in split_words(text, _APART) if self.settings.get("characters_apart") else [(0, len(text))]:
            ids, offsets = self.tokenizer.tokenize(text[start:end], continues=start > 0)
            tokens.ids.extend(ids)
            tokens.offsets.extend((start + a, start + b) for a, b in offsets)
        return tokens

    def training_items(self, examples: Sequence[QaExample]) -> list[QaItem]:
        usable = [example for example in examples if example.span or not example.answers]
        report(
            "Left out of training, with no answer in the passage:",
            "question",
            [x.place for x in examples if x.answers and not x.span],
        )
        items = super().training_items(usable)
        self.settings["max_answer_tokens"] = max(
            [_MAX_ANSWER, *(x.answer[1] - x.answer[0] + 1 for x in items if x.answer)]
        )
        return items

    def encode(self, example: QaExample) -> list[QaItem]:
        (ids, offsets), question = self._tokens(example.texts[0]), self._tokenise(example.texts[1]).ids
        room = self.seq_len - len(self.tokenizer.pack([], []).ids)
        if len(question) > (longest := max(room // 2, room - len(ids))):
            self._cut_questions.append(example.place)
            question = question[:longest]
        room = max(1, room - len(question))
        start = end = -1
        if example.span:
            start = bisect_left([b for _, b in offsets], example.span[0] + 1)
            end = bisect_left([a for a, _ in offsets], example.span[1]) - 1
        passage_first = self.tokenizer.special.layout == "xlnet"  # as each family was first fine-tuned
        items, overlap = [], min(_OVERLAP, room // 2)
        for left in range(0, max(1, len(ids) - overlap), room - overlap):
            part = ids[left : left + room]
            window = self.tokenizer.pack(*(part, question) if passage_first else (question, part))
            first = window.starts[0 if passage_first else 1]
            answer = (first + start - left, first + end - left) if left <= start <= end < left + room else None
            items.append(QaItem(windows=[window], first=first, offsets=offsets[left : left + room], answer=answer))
        return items

    def announce_cuts(self) -> None:
        report("Cut to half of the window:", "question", self._cut_questions)
        self._cut_questions = []

    def answers(self, items: Sequence[QaItem]) -> tuple[dict[str, Tensor], int]:
        """A window without the answer points at <cls>."""
        rows = [
            (x.first, x.first + len(x.offsets), x.windows[0].cls, *(x.answer or [x.windows[0].cls] * 2)) for x in items
        ]
        return dict(zip(("first", "stop", "cls", "start", "end"), torch.tensor(rows).T, strict=True)), len(items)

    def _start(self, batch: TrainingBatch) -> tuple[Tensor, Tensor, Tensor]:
        states_BTD, answers = self.model.network(batch.inputs).content, batch.answers
        index_T = torch.arange(states_BTD.shape[1], device=states_BTD.device)
        allowed_BT = (index_T >= answers["first"][:, None]) & (index_T < answers["stop"][:, None])
        allowed_BT |= index_T == answers["cls"][:, None]
        return states_BTD, allowed_BT, self.head.start_log_probs(states_BTD, allowed_BT)

    def loss(self, batch: TrainingBatch) -> Tensor:
        (states_BTD, allowed_BT, start_BT), answers = self._start(batch), batch.answers
        return span_loss(self.head, states_BTD, allowed_BT, start_BT, answers["start"], answers["end"], answers["cls"])

    def outputs(self, batch: TrainingBatch) -> Sequence[Any]:
        (states_BTD, allowed_BT, start_BT), cls_B1 = self._start(batch), batch.answers["cls"][:, None]
        best_BS, starts_BS = start_BT.scatter(1, cls_B1, BLOCKED).topk(min(_N_STARTS, start_BT.shape[1]))
        end_BST = self.head.end_log_probs(states_BTD, allowed_BT, starts_BS)
        index_T = torch.arange(start_BT.shape[1], device=start_BT.device)
        length_BST = index_T - starts_BS[..., None]
        valid_BST = (length_BST >= 0) & (length_BST < self.settings.get("max_answer_tokens", _MAX_ANSWER))
        total_BST = (best_BS[..., None] + end_BST).masked_fill(~valid_BST | (index_T == cls_B1)[:, None], 3 * BLOCKED)
        log_prob_B, flat_B1 = total_BST.flatten(1).max(1, keepdim=True)
        if self.head.config.end_given_start:
            no_answer_B = self.head.no_answer_logit(states_BTD, start_BT, cls_B1[:, 0])
        else:
            no_answer_B = (start_BT + end_BST[:, 0]).gather(1, cls_B1) - log_prob_B
        columns = (starts_BS.gather(1, flat_B1 // len(index_T)), flat_B1 % len(index_T), log_prob_B, no_answer_B)
        return [_Best(*row) for row in zip(*(column.flatten().tolist() for column in columns), strict=True)]

    def decode(self, example: QaExample, items: Sequence[QaItem], outputs: Sequence[Any]) -> Prediction:
        item, best = max(zip(items, outputs, strict=True), key=lambda pair: pair[1].log_prob)
        start, end = (
            (item.offsets[best.start - item.first][0], item.offsets[best.end - item.first][1])
            if item.offsets
            else (0, 0)
        )
        span = {"text": example.texts[0][start:end], "start": start, "end": end, "log_prob": best.log_prob}
        # One window that has the answer is enough.
        prediction = {"no_answer_score": min(output.no_answer for output in outputs), "best_span": span}
        return _decided(prediction, self.settings.get("no_answer_threshold"))

    def _scores(self, examples: Sequence[QaExample], guesses: Sequence[str]) -> np.ndarray:
        """Exact match and F1 of each guess, under the rules of the language of most passages."""
        chinese = are_chinese([example.texts[0] for example in examples])
        return np.array([score_answer(guess, x.answers, chinese) for x, guess in zip(examples, guesses, strict=True)])

    def tune(self, examples: Sequence[QaExample], predictions: list[Prediction]) -> dict[str, float]:
        if self.settings.get("no_answer_threshold") is None:
            return {}
        answering = self._scores(examples, [prediction["best_span"]["text"] for prediction in predictions])[:, 1]
        gains = answering - self._scores(examples, [""] * len(examples))[:, 1]
        doubts, group = np.unique([prediction["no_answer_score"] for prediction in predictions], return_inverse=True)
        # Answering the k least doubtful questions gains the first k gains; the threshold lies midway after them.
        best = int(np.argmax([0, *np.bincount(group, gains).cumsum()]))
        edges = [doubts[0] - 1, *doubts, doubts[-1] + 1]
        threshold = float(edges[best] + edges[best + 1]) / 2
        predictions[:] = [_decided(prediction, threshold) for prediction in predictions]
        return {"no_answer_threshold": threshold}

    def mistakes(self, example: QaExample, prediction: Prediction) -> list[Mistake]:
        is_exact, _ = self._scores([example], [prediction["answer"]])[0]
        doubt = torch.tensor(prediction["no_answer_score"]).sigmoid().item()
        confidence = math.exp(prediction["best_span"]["log_prob"]) if prediction["answer"] else doubt
        return (
            [] if is_exact else [Mistake(" | ".join(dict.fromkeys(example.answers)), prediction["answer"], confidence)]
        )

    def metrics(self, examples: Sequence[QaExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        exact, overlap = self._scores(examples, [prediction["answer"] for prediction in predictions]).mean(0).tolist()
        return {"exact_match": exact, "f1": overlap}


def span_loss(
    head: SpanHead,
    states_BTD: Tensor,
    allowed_BT: Tensor,
    start_BT: Tensor,
    start_B: Tensor,
    end_B: Tensor,
    cls_B: Tensor,
) -> Tensor:
    """Half the sum of the losses of the start, of the end given the true start, and of answerability."""
    end_BT = head.end_log_probs(states_BTD, allowed_BT, start_B[:, None])[:, 0]
    loss = F.nll_loss(start_BT, start_B, reduction="sum") + F.nll_loss(end_BT, end_B, reduction="sum")
    if head.config.end_given_start:
        logit_B = head.no_answer_logit(states_BTD, start_BT, cls_B)
        loss = loss + F.binary_cross_entropy_with_logits(logit_B, (start_B == cls_B).float(), reduction="sum")
    return loss / 2


def _decided(prediction: Prediction, threshold: float | None) -> Prediction:
    span, doubt = prediction["best_span"], prediction["no_answer_score"]
    answers = span["text"] and doubt <= (math.inf if threshold is None else threshold)
    decision = (
        {"answer": span["text"], "start": span["start"], "end": span["end"]}
        if answers
        else {"answer": "", "start": None, "end": None}
    )
    return decision | {"no_answer_score": doubt, "best_span": span}
