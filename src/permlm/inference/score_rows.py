"""Scoring the rows of a file: each alone, after its context, or as one part of a text."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, groupby, tee

from permlm.data.parts import Part
from permlm.data.texts import InputText
from permlm.inference.score import Method, Score, Scorer, TextInParts, perplexity_of
from permlm.inference.words import bits


@dataclass(frozen=True, kw_only=True)
class PartScore(Score):
    """The score of a word or a region, after the earlier ones of its text."""

    text_number: int  # from 1
    part_number: int
    surprisal: float  # in bits
    entropy: float | None  # in bits, of the prediction of its first token
    rank: int | None  # of its first token in that prediction, from 1


def score_rows(scorer: Scorer, rows: Iterable[InputText]) -> Iterator[tuple[InputText, Score]]:
    """Each row with its score, in the rows' order."""
    rows = iter(rows)
    if (first := next(rows, None)) is None:
        return
    rows = chain([first], rows)
    if first.part:
        yield from _scored_parts(scorer, list(rows))
    else:
        rows, again = tee(rows)
        yield from zip(again, scorer(TextInParts([row.text], row.context) for row in rows), strict=True)


def _scored_parts(scorer: Scorer, rows: list[InputText]) -> Iterator[tuple[InputText, Score]]:
    """Several rows may hold the same part, one for each reader. It is scored once."""
    distinct: dict[Part, InputText] = dict(sorted({row.part: row for row in rows if row.part}.items()))
    texts = []
    for _, parts in groupby(distinct, key=lambda part: part.text):
        own = [distinct[part] for part in parts]
        # Even an empty context leaves the end token out, so the last part is scored as the others are.
        texts.append(TextInParts([row.text for row in own], own[0].context or ""))
    scores = {}
    for part, score in zip(distinct, replace(scorer, per_token=True)(texts), strict=True):
        entropy, rank = (score.tokens[0].entropy, score.tokens[0].rank) if score.tokens else (None, None)
        scores[part] = PartScore(
            **vars(score if scorer.per_token else replace(score, tokens=None)),
            text_number=part.text,
            part_number=part.number,
            surprisal=bits(score.log_prob),
            entropy=entropy,
            rank=rank,
        )
    return ((row, scores[row.part]) for row in rows if row.part)


@dataclass
class Totals:
    log_prob: float = 0.0
    n_tokens: int = 0
    n_texts: int = 0

    def add(self, score: Score) -> None:
        self.log_prob += score.log_prob
        self.n_tokens += score.n_tokens
        self.n_texts = max(self.n_texts, score.text_number) if isinstance(score, PartScore) else self.n_texts + 1

    def describe(self, method: Method) -> str:
        kind, perplexity = "pseudo-" * (method == "pseudo"), perplexity_of(self.log_prob, self.n_tokens)
        totals = (
            f"{self.n_texts:,} text(s), {self.n_tokens:,} tokens: {kind}log-likelihood {self.log_prob:.3f} ({method})"
        )
        return totals if perplexity is None else f"{totals}, {kind}perplexity {perplexity:.2f}"
