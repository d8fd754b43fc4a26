"""Which special tokens go around one text or two."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers

FIRST, SECOND = -1, -2  # in place of a token, they stand for the texts
Template = list[tuple[int, int]]  # each token or text, with its segment


class Templates(NamedTuple):
    single: Template
    pair: Template

    @property
    def before(self) -> list[int]:
        """The tokens before a single text."""
        tokens = self.tokens()[0]
        return tokens[: tokens.index(FIRST)]

    @property
    def after(self) -> list[int]:
        return self.tokens()[0][len(self.before) + 1 :]

    def tokens(self) -> list[list[int]]:
        """Both templates without their segments."""
        return [[token for token, _ in template] for template in self]

    def in_one_segment(self) -> "Templates":
        return Templates(*([(token, 0) for token in tokens] for tokens in self.tokens()))


def usual_templates(layout: str, cls: int, sep: int) -> Templates:
    first, second = [(FIRST, 0), (sep, 0)], [(SECOND, 1), (sep, 1)]
    if layout == "xlnet":
        return Templates([*first, (cls, 2)], [*first, *second, (cls, 2)])
    if layout == "bert":
        return Templates([(cls, 0), *first], [(cls, 0), *first, *second])
    return Templates([(cls, 0), *first], [(cls, 0), *first, (sep, 0), *second]).in_one_segment()


def decoder_templates(before: Sequence[int], after: Sequence[int] = ()) -> Templates:
    """A pair is two single texts, as in transformers, so that fine-tuned checkpoints carry over."""
    first, second = ([(token, 0) for token in (*before, text, *after)] for text in (FIRST, SECOND))
    return Templates(first, first + second)


def stored_templates(stored: Any, vocab_size: int) -> Templates:
    """Templates from their form in JSON, checked."""
    templates = Templates(*([(int(token), int(segment)) for token, segment in template] for template in stored))
    texts = [[token for token in tokens if not 0 <= token < vocab_size] for tokens in templates.tokens()]
    if texts != [[FIRST], [FIRST, SECOND]]:
        raise ValueError("a template must hold each text once, in order, and otherwise tokens of the vocabulary")
    return templates


def applied_by(backend: tokenizers.Tokenizer) -> Templates:
    """The templates of any post-processor of the tokenizers library, found by giving it two texts of one token."""
    texts = {2**31 - 1: FIRST, 2**31 - 2: SECOND}
    probe = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip("AB", texts, strict=True))))
    if backend.post_processor is not None:
        probe.post_processor = backend.post_processor
    rows = probe.encode("A"), probe.encode("A", "B")
    return Templates(
        *([(texts.get(token, token), n) for token, n in zip(row.ids, row.type_ids, strict=True)] for row in rows)
    )
