"""Tokenising texts that continue each other: a context, and then each part of a text."""

from collections.abc import Sequence

from permlm.text.scripts import is_spaced_after
from permlm.text.tokenizer import Tokenizer, Tokens

_RECENT_CHARS = 1000  # of the text so far, which are enough to tell whether a quotation is open


def tokenize_parts(tokenizer: Tokenizer, context: str, parts: Sequence[str]) -> tuple[list[int], list[Tokens]]:
    """The ids of the context, and the tokens of each part. No token spans two parts.

    A space goes where a writer would put one, and belongs to the part after it. White space at the end of a text or a
    part is not scored: it only says that a space comes next.
    """
    before, found = context, []
    for part in parts:
        text = part.rstrip()
        continues = bool(text and before.strip()) and tokenizer.spaces != "dropped"
        space = " " * (continues and _lacks_space(tokenizer, before, text))
        ids, spans = tokenizer.tokenize(space + text, continues=continues)
        found.append(Tokens(ids, [(max(0, start - len(space)), max(0, end - len(space))) for start, end in spans]))
        before = (before + space + part)[-_RECENT_CHARS:]
    return tokenizer.encode(context.rstrip()) if context else [], found


def _lacks_space(tokenizer: Tokenizer, before: str, text: str) -> bool:
    """Whether to add a space. A vocabulary that has none, such as one for proteins, never gets one."""
    has_spaces = tokenizer.spaces == "pieces" or tokenizer.special.unknown not in tokenizer.encode(" ")
    return has_spaces and not text[0].isspace() and (before[-1].isspace() or is_spaced_after(before, text))
