"""How a model reads a text: what stands around it, and how much of it fits in one window."""

from collections.abc import Iterator
from typing import NamedTuple

from permlm.engine.model import Model
from permlm.model.memory import Memory
from permlm.settings import MAX_SEQ_LEN

_SHORTEST_WINDOW = 128


def window_of(model: Model) -> int:
    trained, config = max(model.pretraining.longest_seq_len, _SHORTEST_WINDOW), model.network.config
    if config.position_limit is None:
        return trained
    # A masked model learns open-ended text in its conversion alone, and gets worse far beyond the lengths seen there.
    return min(trained, longest_pass(model)) if config.placeholders else longest_pass(model)


def longest_pass(model: Model) -> int:
    """The most tokens that go through the network at once."""
    return min(model.network.config.position_limit or MAX_SEQ_LEN, MAX_SEQ_LEN)


def reads_through_memory(model: Model) -> bool:
    """Whether it can predict beyond one window with all that came before still in sight."""
    return model.network.config.supports_memory and model.objective.autoregressive


def empty_memory(model: Model) -> Memory:
    length = model.pretraining.mem_len or model.pretraining.longest_seq_len
    return Memory.empty(model.network.config, 1, length, model.network.device)


def opening(model: Model) -> list[int]:
    """What the model has learned to find before a text: a start token, the last text's end, or nothing."""
    if model.framed:
        return [model.tokenizer.special.cls]
    return [] if model.pretraining.text_end is None else [model.pretraining.text_end]


def closing(model: Model) -> list[int]:
    """The [SEP] that the BERT family has always seen after a text."""
    return model.tokenizer.frame[1] if model.framed else []


class Overlap(NamedTuple):
    seen: range
    kept: range  # the part that this window answers for


def overlapping(length: int, size: int) -> Iterator[Overlap]:
    """Windows in which every token is kept once, with context on both sides of it where the text has any."""
    margin, kept = size // 4, 0
    while True:
        start = max(0, min(kept - margin, length - size))
        stop = min(length, start + size)
        yield Overlap(range(start, stop), range(kept, kept := length if stop == length else stop - margin))
        if kept == length:
            return
