"""tag: a label for each word, or labelled spans. CoNLL, CoNLL-U, and JSON Lines with character spans.

Text is cut into units: words and punctuation marks, or characters in Chinese. Each unit is tokenised on its own, so no
piece crosses a label's border, and its first piece carries its tag.
"""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor

from permlm.console import excerpt, report
from permlm.data.conll import read_conll
from permlm.data.corpus import JSON_SUFFIXES
from permlm.data.decoding import TextFile
from permlm.data.tables import read_records
from permlm.errors import DataError
from permlm.model.heads import HeadConfig, TokenHead
from permlm.model.padding import pad, padding_mask
from permlm.runtime.model import Model
from permlm.runtime.windows import overlapping
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common.chunks import Chunk, Scheme, chunks_of, scheme_of, tags_of
from permlm.tasks.common.metrics import f1
from permlm.tasks.common.tabular import text_inputs
from permlm.tasks.common.task import Example, Item, Prediction, Task, pick, pick_offset
from permlm.text.checks import check_text
from permlm.text.normalise import Span
from permlm.text.scripts import WORD_PATTERN, is_unspaced, is_word_character, split_words
from permlm.training.job import TrainingBatch

_CHARACTER_PATTERN = r"\S"


@dataclass(frozen=True, kw_only=True)
class TagExample(Example):
    spans: list[Chunk] | None = None  # in characters
    words: list[Span] | None = None  # where the file has split the text itself; then it is scored word by word
    scheme: Scheme = "iob2"


@dataclass(frozen=True, kw_only=True)
class TagItem(Item):
    firsts: list[int]  # the index in the window of each unit's first piece
    units: list[Span]
    tags: list[int]


class Tag(Task[TagExample, TagItem]):
    metric = "f1"
    defaults: ClassVar = {"batch_size": 16, "epochs": 5, "seq_len": 512}

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        assert isinstance(model.head, TokenHead)
        self.head, self.scheme = model.head, scheme_of(self.labels)
        self.pattern = self.settings.get("unit_pattern", WORD_PATTERN)
        self._pieces = lru_cache(2**16)(self._tokenise)

    @classmethod
    def read(cls, file: TextFile, options: DataOptions, head: HeadConfig | None) -> list[TagExample]:
        examples = _from_json(file, options) if file.suffix in JSON_SUFFIXES else _from_conll(file, options)
        known = (
            {chunk.label for tag in head.labels for chunk in chunks_of([tag], scheme_of(head.labels))} if head else None
        )
        for example in examples:
            for span in example.spans or []:
                DataError.require(
                    known is None or span.label in known,
                    f"{example.place}: the label {span.label!r} was not seen in training",
                )
        return examples

    @classmethod
    def new_head(cls, examples: Sequence[TagExample], model: Model, options: FinetuneOptions) -> HeadConfig:
        kinds, scheme = sorted({span.label for example in examples for span in example.spans or []}), examples[0].scheme
        tags = dict.fromkeys(tag for kind in kinds for n in (1, 3) for tag in tags_of([Chunk(0, n, kind)], n, scheme))
        labels = ["O"] * (scheme != "plain") + list(tags)
        DataError.require(
            len(labels) > 1, f"{examples[0].place} and on: every token has the tag {labels[0]!r}, a single class"
        )
        by_character = all(x.words and all(end - start == 1 for start, end in x.words) for x in examples)
        return HeadConfig(
            "tag",
            "token",
            labels,
            **cls.family_style(model),
            settings={"unit_pattern": _CHARACTER_PATTERN if by_character else WORD_PATTERN},
        )

    def inputs(self, file: TextFile, options: DataOptions) -> Iterator[TagExample]:
        if file.suffix in (".conll", ".conllu"):
            return (
                TagExample(texts=x.texts, words=x.words, fields={"text": x.texts[0]})
                for x in _from_conll(file, options)
            )
        return (TagExample(texts=x.texts, fields=x.fields) for x in text_inputs(file, options, self.head.config))

    def example(self, value: Any) -> TagExample:
        return TagExample(texts=(check_text(value, "a text"),))

    def _tokenise(self, unit: str) -> list[int]:
        tokenizer = self.tokenizer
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
        return self._logits(batch).argmax(-1).tolist()

    def decode(self, example: TagExample, items: Sequence[TagItem], outputs: Sequence[Any]) -> Prediction:
        tag_at = {
            unit: tag
            for item, row in zip(items, outputs, strict=True)
            for unit, tag in zip(item.units, row, strict=False)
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

    def metrics(self, examples: Sequence[TagExample], predictions: Sequence[Prediction]) -> dict[str, float]:
        true = {(index, *span) for index, example in enumerate(examples) for span in example.spans or []}
        found = {(i, x["start"], x["end"], x["label"]) for i, guess in enumerate(predictions) for x in guess["spans"]}
        right = len(true & found)
        results = {"f1": f1(right, len(found), len(true)), "precision": right / max(1, len(found))}
        return results | {"accuracy" if self.scheme == "plain" else "recall": right / max(1, len(true))}


def _from_words(words: Sequence[str], tags: Sequence[str], scheme: Scheme, place: str) -> TagExample:
    text, places = "", []
    for word in words:
        text += " " * bool(text and not (is_unspaced(text[-1]) or is_unspaced(word[:1])))
        places.append((len(text), len(text := text + (word or " "))))
    spans = [Chunk(places[first][0], places[last - 1][1], label) for first, last, label in chunks_of(tags, scheme)]
    return TagExample(texts=(text,), spans=spans, words=places, scheme=scheme, place=place)


def _from_conll(file: TextFile, options: DataOptions) -> list[TagExample]:
    sentences = read_conll(file, options.text[0] if options.text else None, options.label)
    scheme = scheme_of({tag for sentence in sentences for tag in sentence.tags})
    return [_from_words(words, tags, scheme, file.at(line)) for line, words, tags in sentences]


def _from_json(file: TextFile, options: DataOptions) -> list[TagExample]:
    examples, trimmed = [], []
    for number, record in read_records(file):
        place, spans = file.at(number), []
        text = check_text(pick(record, place, str, *options.text or ["text"]), place)
        for entry in pick(
            record, place, list, *[options.label] if options.label else ["spans", "entities", "labels", "label"]
        ):
            named = dict(zip(("start", "end", "label"), entry, strict=False)) if isinstance(entry, list) else entry
            start, end = (
                pick_offset(named, place, "start", "start_offset"),
                pick_offset(named, place, "end", "end_offset"),
            )
            DataError.require(
                0 <= start < end <= len(text) and text[start:end].strip(),
                f"{place}: the span {start}-{end} covers no text, or leaves it",
            )
            inner = text[start:end]
            trimmed += [f"{place}, {excerpt(inner)}"] * (inner != inner.strip())
            start, end = end - len(inner.lstrip()), start + len(inner.rstrip())
            spans.append(Chunk(start, end, str(pick(named, place, str | int, "label", "type", "entity"))))
        for first, second in pairwise(spans := sorted(set(spans))):
            DataError.require(
                first.end <= second.start, f"{place}: the spans {first[:2]} and {second[:2]} overlap, and tags cannot"
            )
        examples.append(TagExample(texts=(text,), spans=spans, place=place))
    report("Trimmed the spaces of", "span", trimmed)
    return examples
