"""What classify, multilabel, regress and choice share: texts of any length, each pooled and scored."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from permlm.engine.batching import BATCH_TOKENS
from permlm.engine.model import Model
from permlm.formats.families import FAMILIES
from permlm.messages import arg, note
from permlm.model.batch import Batch
from permlm.model.heads import SequenceHead
from permlm.settings import FinetuneOptions
from permlm.tasks.common.task import ExampleT, Item, Task
from permlm.text.tokenizer import Packed
from permlm.training.job import TrainingBatch

_MOST_TOKENS = 8 * BATCH_TOKENS  # a larger training batch is split, and recomputed in the backward pass


@dataclass(frozen=True, kw_only=True)
class SequenceItem(Item):
    sizes: list[int]  # how many of the windows belong to each of its sequences: one sequence, or one for each option
    target: float | list[float]


class SequenceTask(Task[ExampleT, SequenceItem]):
    options = ("summary", "truncate")

    def attach(self, model: Model) -> None:
        super().attach(model)
        assert isinstance(model.head, SequenceHead)
        self.head = model.head
        self._n_cut_texts = self._n_cut_tokens = self._n_tokens = 0

    @staticmethod
    def head_style(model: Model, options: FinetuneOptions) -> dict[str, Any]:
        """The fields of HeadConfig that give the head of the model's own family, so that transformers can hold it."""
        style = FAMILIES[model.network.config.family].head_style
        usual = "last" if model.tokenizer.special.layout == "xlnet" else style.get("summary", "first")
        return style | {"summary": options.summary or usual}

    @abstractmethod
    def target(self, example: ExampleT) -> float | list[float]:
        """0 for an example without a label."""

    def sequences(self, example: ExampleT) -> list[tuple[str, ...]]:
        return [example.texts]

    def encode(self, example: ExampleT) -> list[SequenceItem]:
        groups = [self._windows(*self.tokenizer.encode_batch(texts)) for texts in self.sequences(example)]
        windows = [window for group in groups for window in group]
        return [SequenceItem(windows=windows, sizes=list(map(len, groups)), target=self.target(example))]

    def _windows(self, first: list[int], second: list[int] | None = None) -> list[Packed]:
        """A long text is cut into windows. In a pair, a short text is repeated in each window of the long one."""
        room = self.seq_len - len(self.tokenizer.pack([], None if second is None else []).ids)
        second_room = min(len(second or []), max(room // 2, room - len(first)))
        first_room = room - second_room
        self._n_tokens += len(first) + len(second or [])
        if self.settings.get("truncate"):
            n_cut = max(0, len(first) - first_room) + len(second or []) - second_room
            self._n_cut_texts, self._n_cut_tokens = self._n_cut_texts + bool(n_cut), self._n_cut_tokens + n_cut
            return [self.tokenizer.pack(first[:first_room], second and second[:second_room])]
        firsts, seconds = _parts(first, first_room), [None] if second is None else _parts(second, second_room)
        count = max(len(firsts), len(seconds))
        return [self.tokenizer.pack(firsts[i % len(firsts)], seconds[i % len(seconds)]) for i in range(count)]

    def announce_cuts(self) -> None:
        if self._n_cut_texts:
            n_cut, share = self._n_cut_tokens, self._n_cut_tokens / self._n_tokens
            note(f"{arg('truncate')} cut {n_cut:,} tokens ({share:.1%} of all) from {self._n_cut_texts:,} text(s)")
        self._n_cut_texts = self._n_cut_tokens = self._n_tokens = 0

    def answers(self, items: Sequence[SequenceItem]) -> tuple[dict[str, Tensor], int]:
        sizes = torch.tensor([size for item in items for size in item.sizes])
        return {
            "sizes": sizes,
            "sequence": torch.arange(len(sizes)).repeat_interleave(sizes),
            "n_sequences": torch.tensor([len(item.sizes) for item in items]),
            "targets": torch.tensor([item.target for item in items], dtype=torch.float32),
        }, len(items)

    def scores(self, batch: TrainingBatch) -> Tensor:
        """[sequences, outputs]. A long text's vector is the mean of its windows' vectors."""
        inputs, sizes = batch.inputs, batch.answers["sizes"]
        limit = _MOST_TOKENS if torch.is_grad_enabled() else BATCH_TOKENS
        if inputs.tokens.numel() <= limit:
            pooled_WD = self._pool(inputs)
        else:  # each part runs again in the backward pass, so memory stays bounded and the gradient exact
            step = max(1, BATCH_TOKENS // inputs.tokens.shape[1])
            parts = [inputs.rows(slice(start, start + step)) for start in range(0, len(inputs.tokens), step)]
            pooled_WD = torch.cat([checkpoint(self._pool, part, use_reentrant=False) for part in parts])
        total_SD = pooled_WD.new_zeros(len(sizes), pooled_WD.shape[1]).index_add(
            0, batch.answers["sequence"], pooled_WD
        )
        return self.head.score(total_SD / sizes[:, None])

    def _pool(self, batch: Batch) -> Tensor:
        assert batch.real is not None
        return self.head.pool(self.model.network(batch).content, batch.real)


def _parts(ids: list[int], room: int) -> list[list[int]]:
    """As few parts as fit the room, of even length."""
    count = max(1, math.ceil(len(ids) / max(1, room)))
    return [ids[start:stop] for start, stop in pairwise(len(ids) * part // count for part in range(count + 1))]
