"""tag: a label for each word, or labelled spans.

Text is cut into units: words and punctuation marks, or characters in Chinese. Each unit is tokenised on its own, so no
piece crosses a label's border, and its first piece carries its tag. A model stores its units as a regular expression.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import regex
import torch.nn.functional as F
from torch import Tensor

from permlm.data.reader import Source
from permlm.engine.batching import overlapping
from permlm.engine.model import Model
from permlm.errors import DataError
from permlm.messages import excerpt, report
from permlm.model.batch import pad, padding_mask
from permlm.model.heads import HeadConfig, TokenHead
from permlm.settings import ColumnOptions, DataOptions, FinetuneOptions
from permlm.tasks.common.chunks import Chunk, chunks_of, scheme_of, standard_tags, tags_of
from permlm.tasks.common.metrics import f1
from permlm.tasks.common.tagged import TagExample, read_tagged, untagged
from permlm.tasks.common.task import NO_LABEL, Item, Mistake, Prediction, Task
from permlm.text.checks import check_text
from permlm.text.normalise import Span
from permlm.text.scripts import WORD_CHARACTER, WORD_PATTERN, is_word_character, split_words
from permlm.training.job import TrainingBatch

_UNSPOKEN = dict.fromkeys(
    map(ord, "\xad\u200e\u200f\u2060\ufeff")
)  # invisible characters, which the tokenizer is not given
# An invisible character is no unit. Inside a word it is part of the word, unless it is a zero-width space.
_CHARACTER_UNITS = r"[^\s\p{Cf}]"
_INVISIBLE = r"(?:(?!\u200b)\p{Cf})+"
_INNER_MARK = regex.compile(rf"(?<={WORD_CHARACTER})\p{{P}}(?={WORD_CHARACTER})")


@dataclass(frozen=True, kw_only=True)
class TagItem(Item):
    firsts: list[int]  # the index in the window of each unit's first piece
    units: list[Span]
    tags: list[int]


class Tag(Task[TagExample, TagItem]):
    metric = "f1"
    defaults: ClassVar = {"batch_size": 16, "epochs": 5, "seq_len": 512, "fast_head": True}

    def attach(self, model: Model) -> None:
        super().attach(model)
        assert isinstance(model.head, TokenHead)
        self.labels = list(map(standard_tags(self.labels).__getitem__, self.labels))
        self.head, self.scheme = model.head, scheme_of(self.labels)
        self.pattern = _stored_units(self.settings.get("unit_pattern"))
        self._pieces = lru_cache(2**16)(self._tokenise)

    @classmethod
    def read(cls, source: Source, options: DataOptions, head: HeadConfig | None) -> list[TagExample]:
        return read_tagged(source, options, head)

    @classmethod
    def new_head(cls, examples: Sequence[TagExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        kinds, scheme = sorted({span.label for example in examples for span in example.spans or []}), examples[0].scheme
        tags = dict.fromkeys(tag for kind in kinds for n in (1, 3) for tag in tags_of([Chunk(0, n, kind)], n, scheme))
        labels = ["O"] * (scheme != "plain") + list(tags)
        DataError.require(
            len(labels) > 1, f"{examples[0].place} and on: every token has the tag {labels[0]!r}, a single class"
        )
        settings = {"unit_pattern": _choose_units(examples)}
        return HeadConfig("tag", "token", labels, **cls.family_style(model), settings=settings)

    def inputs(self, source: Source, options: ColumnOptions) -> Iterator[TagExample]:
        return untagged(source, options)

    def example(self, value: Any) -> TagExample:
        return TagExample(texts=(check_text(value, "a text"),))

    def _tokenise(self, unit: str) -> list[int]:
        tokenizer, unit = self.tokenizer, unit.translate(_UNSPOKEN) or unit
        if tokenizer.spaces == "pieces":
            ids = tokenizer.tokenize(" " * is_word_character(unit[0]) + unit, continues=True).ids
        else:
            ids = tokenizer.encode(unit)
        return ids or [tokenizer.special.pad if tokenizer.special.unknown is None else tokenizer.special.unknown]

    def _units(self, example: TagExample) -> list[Span]:
        text = example.texts[0]
        words = example.words or [(0, len(text))]
        cut = ([(a + start, b + start) for a, b in split_words(text[start:end], self.pattern)] for start, end in words)
        return [unit for word, units in zip(words, cut, strict=True) for unit in units or [word] * bool(example.words)]

    def training_items(self, examples: Sequence[TagExample]) -> list[TagItem]:
        inside = []
        for example in examples:
            borders = {border for unit in self._units(example) for border in unit}
            crossing = [span for span in example.spans or [] if not {span.start, span.end} <= borders]
            inside += [f"{example.place}, {excerpt(example.texts[0][start:end])}" for start, end, _ in crossing]
        report("Widened to whole words", "span", inside)
        return super().training_items(examples)

    def encode(self, example: TagExample) -> list[TagItem]:
        units = self._units(example)
        starts, ends = [start for start, _ in units], [end for _, end in units]
        chunks = [
            Chunk(bisect_left(ends, x.start + 1), bisect_left(starts, x.end), x.label) for x in example.spans or []
        ]
        tags = tags_of([chunk for chunk in chunks if chunk.end > chunk.start], len(units), self.scheme)
        numbers = [self.labels.index(tag) if tag in self.labels else 0 for tag in tags]
        ids: list[int] = []
        firsts = []
        for start, end in units:
            firsts.append(len(ids))
            ids += self._pieces(example.texts[0][start:end])
        items = []
        for seen, kept in overlapping(len(ids), self.seq_len - len(self.tokenizer.pack([]).ids)):
            window = self.tokenizer.pack(ids[seen.start : seen.stop])
            own = slice(bisect_left(firsts, kept.start), bisect_left(firsts, kept.stop))
            shifted = [first - seen.start + window.starts[0] for first in firsts[own]]
            items += [TagItem(windows=[window], firsts=shifted, units=units[own], tags=numbers[own])] * bool(shifted)
        return items

    def answers(self, items: Sequence[TagItem]) -> tuple[dict[str, Tensor], int]:
        tags = [item.tags for item in items]
        return {"firsts": pad([x.firsts for x in items]), "tags": pad(tags), "counted": padding_mask(tags)}, sum(
            map(len, tags)
        )

    def _logits(self, batch: TrainingBatch) -> Tensor:
        return self.head(self.model.network(batch.inputs).content).take_along_dim(batch.answers["firsts"][..., None], 1)

    def loss(self, batch: TrainingBatch) -> Tensor:
        losses = F.cross_entropy(self._logits(batch).transpose(1, 2), batch.answers["tags"], reduction="none")
        return (losses * batch.answers["counted"]).sum()

    def outputs(self, batch: TrainingBatch) -> Sequence[Any]:
        """Each unit's likeliest tag, with its probability."""
        best_BU, tags_BU = self._logits(batch).softmax(-1).max(-1)
        return [list(zip(*row, strict=True)) for row in zip(tags_BU.tolist(), best_BU.tolist(), strict=True)]

    def decode(self, example: TagExample, items: Sequence[TagItem], outputs: Sequence[Any]) -> Prediction:
        tag_at = {
            unit: tag
            for item, row in zip(items, outputs, strict=True)
            for unit, (tag, _) in zip(item.units, row, strict=False)
        }
        units, first_tags = list(tag_at), list(tag_at.values())
        if example.words is not None:  # a word has the tag of its first unit
            first_tags = [first_tags[bisect_left(units, (start, start))] for start, _ in example.words]
            units = example.words
        chunks = chunks_of([self.labels[tag] for tag in first_tags], self.scheme)
        found = [(units[first][0], units[last - 1][1], label) for first, last, label in chunks]
        return {
            "spans": [{"start": a, "end": b, "label": label, "text": example.texts[0][a:b]} for a, b, label in found]
        }

    def _spans(self, example: TagExample, prediction: Prediction) -> dict[Span, tuple[str, str]]:
        """The true and the predicted label of every span that has either."""
        true = {(start, end): label for start, end, label in example.spans or []}
        found = {(span["start"], span["end"]): span["label"] for span in prediction["spans"]}
        return {span: (true.get(span, NO_LABEL), found.get(span, NO_LABEL)) for span in sorted(true | found)}

    def outcomes(self, example: TagExample, prediction: Prediction) -> list[tuple[str, str]]:
        return list(self._spans(example, prediction).values())

    def mistakes(self, example: TagExample, prediction: Prediction) -> list[Mistake]:
        """The confidence is that of the span's least sure tag."""
        wrong = {span: labels for span, labels in self._spans(example, prediction).items() if labels[0] != labels[1]}
        items = self.encode(example) if wrong else []
        rows = zip(items, self.run(items), strict=True)
        sure = {unit: chance for item, row in rows for unit, (_, chance) in zip(item.units, row, strict=False)}
        return [
            Mistake(
                f"{true}: {example.texts[0][start:end]}",
                f"{predicted}: {example.texts[0][start:end]}",
                min((chance for unit, chance in sure.items() if unit[0] < end and start < unit[1]), default=0),
            )
            for (start, end), (true, predicted) in wrong.items()
        ]

    def metrics(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        true = {(index, *span) for index, example in enumerate(examples) for span in example.spans or []}
        found = {(i, x["start"], x["end"], x["label"]) for i, guess in enumerate(predictions) for x in guess["spans"]}
        right = len(true & found)
        results = {"f1": f1(right, len(found), len(true)), "precision": right / max(1, len(found))}
        return results | {"accuracy" if self.scheme == "plain" else "recall": right / max(1, len(true))}


def _word_units(joiners: Sequence[str] = ()) -> str:
    joint = "|".join([_INVISIBLE, *map(regex.escape, joiners)])
    return rf"{WORD_CHARACTER}+(?:(?:{joint}){WORD_CHARACTER}+)*|{_CHARACTER_UNITS}"


def _choose_units(examples: Sequence[TagExample]) -> str:
    """A pattern that cuts raw text as the examples are cut: "Anglo-American" stays whole if such words do there."""
    if all(x.words and all(end - start == 1 for start, end in x.words) for x in examples):
        return _CHARACTER_UNITS
    sentences = [[x.texts[0][start:end] for start, end in x.words or []] for x in examples]
    inside = Counter(mark for words in sentences for word in words for mark in _INNER_MARK.findall(word))
    apart = Counter(word[:1] for words in sentences for word in words[1:-1])
    return _word_units(sorted(mark for mark, count in inside.items() if count > apart[mark]))


def _stored_units(pattern: str | None) -> str:
    """A model's pattern. Foreign taggers have none, and version 1's is replaced: it made invisible characters units."""
    if pattern is None or pattern == WORD_PATTERN:
        return _word_units()
    return _CHARACTER_UNITS if pattern == r"\S" else pattern
