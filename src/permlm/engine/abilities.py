"""What a model can do, and what it expects around a text. It is worked out here, once, and jobs only read it."""

from dataclasses import dataclass
from typing import Self

from permlm.engine.model import Model
from permlm.settings import MAX_SEQ_LEN

_SHORTEST_WINDOW = 128


@dataclass(frozen=True)
class Abilities:
    objective: str  # its name, for messages
    vocab_size: int  # of its predictions, which may have more entries than the tokenizer has tokens
    width: int

    fills_gaps: bool  # it can predict a token from the text on its right too, and so in any order
    scores_in_one_pass: bool  # however many targets there are. A masked model takes a pass for each
    is_causal: bool  # the state of a token depends only on the tokens up to it
    has_memory: bool  # a window can see the states of the windows before it
    predicts_with_memory: bool

    window: int  # the most tokens that it reads well at once
    longest_pass: int  # the most that it can read at once
    memory_length: int

    opening: list[int]  # what stands before a text: a start token, the last text's end, or nothing
    window_opening: list[int]  # what starts a window even in the middle of a text, such as [CLS]
    closing: list[int]  # the [SEP] that the BERT family has always seen after a text
    gap_closing: list[int]  # what ends a window with a gap in it
    open_closing: list[int]  # what ends a window that is read from left to right
    text_end: int | None  # the end token, if it has learned to predict one

    @classmethod
    def of(cls, model: Model) -> Self:
        config, objective, pretraining = model.network.config, model.objective, model.pretraining
        is_masked, text_end = not objective.autoregressive, pretraining.text_end
        window_opening = [model.tokenizer.special.cls] if model.framed else []
        closing = model.tokenizer.frame[1] if model.framed else []
        longest_pass = min(config.position_limit or MAX_SEQ_LEN, MAX_SEQ_LEN)
        window = max(pretraining.longest_seq_len, _SHORTEST_WINDOW)
        if config.position_limit is not None:
            # A masked model learns open-ended text in its conversion alone, and gets worse far beyond those lengths.
            window = min(window, longest_pass) if config.placeholders else longest_pass
        return cls(
            objective=objective.name,
            vocab_size=config.vocab_size,
            width=config.width,
            fills_gaps=objective.sees_right,
            scores_in_one_pass=not is_masked,
            is_causal=config.causal,
            has_memory=config.supports_memory,
            predicts_with_memory=config.supports_memory and not is_masked,
            window=window,
            longest_pass=longest_pass,
            memory_length=pretraining.mem_len or pretraining.longest_seq_len,
            opening=window_opening or ([] if text_end is None else [text_end]),
            window_opening=window_opening,
            closing=closing,
            gap_closing=closing if objective.sees_right else [],
            open_closing=closing if is_masked else [],
            text_end=text_end,
        )
