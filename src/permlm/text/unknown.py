"""The tokens that a tokenizer does not know. Different texts look alike to a model wherever they have one."""

import math
import sys
from collections.abc import Iterable, Sequence

from permlm.messages import Tally, excerpt
from permlm.text.tokenizer import Tokenizer, Tokens
from permlm.text.vocabulary import cut_at_spaces

_PART_CHARS = 100_000
_CHARACTER_LOG_PROB = -math.log(sys.maxunicode + 1)  # of a blind guess among all of Unicode


def spelling_log_probs(tokenizer: Tokenizer, text: str, tokens: Tokens) -> list[float]:
    """For each token, log p(its characters | the token): 0, unless it is the unknown one.

    The model predicts only that something unknown comes. Without this charge, any junk would be as likely as that.
    """
    return [
        _CHARACTER_LOG_PROB * max(1, len(text[start:end].strip())) if token == tokenizer.special.unknown else 0.0
        for token, (start, end) in zip(*tokens, strict=True)
    ]


class UnknownTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._tally = Tally("The tokenizer cannot spell some of the text, so the model reads", "unknown token")

    def add(self, texts: Iterable[str]) -> None:
        if self._tokenizer.special.unknown is not None:
            for text in texts:
                for part in cut_at_spaces(text, _PART_CHARS):
                    self.add_encoded(part, self._tokenizer.encode(part))

    def add_encoded(self, text: str, ids: Sequence[int]) -> None:
        unknown = self._tokenizer.special.unknown
        if count := ids.count(unknown):
            example = self._tally.example
            if not example:
                tokens = zip(*self._tokenizer.tokenize(text), strict=True)
                example = excerpt(next((text[slice(*span)] for token, span in tokens if token == unknown), text))
            self._tally.add(example, count)

    def report(self) -> None:
        self._tally.report()


def report_unknown(tokenizer: Tokenizer, texts: Iterable[str]) -> None:
    unknown = UnknownTokens(tokenizer)
    unknown.add(texts)
    unknown.report()
