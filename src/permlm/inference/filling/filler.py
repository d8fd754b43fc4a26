"""Filling gaps together: choose their lengths, propose fillings of each, score what the ranking needs, and select.

A text gives the engine its work in rounds. All the texts of a call share each round, so the engine can batch them.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, compress, zip_longest

from permlm.data.texts import InputText
from permlm.engine.batching import in_blocks
from permlm.errors import DataError, PermlmError
from permlm.inference.filling.options import FillOptions
from permlm.inference.filling.problems import Best, Candidates, Problem, Samples
from permlm.inference.filling.ranking import Filling, Work, do
from permlm.inference.filling.template import has_gap
from permlm.messages import Tally, arg
from permlm.progress import Meter

TEXTS_AT_ONCE = 256


def fill_texts(options: FillOptions, texts: Iterable[InputText]) -> Iterator[list[Filling]]:
    kind: type[Problem] = Candidates if options.candidates else Samples if options.samples else Best
    meter, n_done = Meter("Filling"), 0
    for block in in_blocks(texts, TEXTS_AT_ONCE):
        problems = []
        for row in block:
            with _at(row.place):
                problems.append(kind(options, row.text))
        n_rounds = max(problem.n_rounds for problem in problems)
        with meter:  # the bar is gone while the caller prints
            for number, work in enumerate(zip_longest(*map(_work, problems, block), fillvalue=[])):
                done = number / n_rounds
                meter.show(f"{done:.0%} of text(s) {n_done + 1:,} to {n_done + len(block):,}", done)
                do(options.engine, list(chain(*work)))
        yield from (problem.fillings() for problem in problems)
        n_done += len(block)


def fill_rows(options: FillOptions, rows: Iterable[InputText]) -> Iterator[tuple[InputText, list[Filling]]]:
    """A row with no gap is its own filling."""
    whole, n_filled = Tally("With no gap, kept", "text"), 0
    for block in in_blocks(rows, TEXTS_AT_ONCE):
        has_gaps = [has_gap(row.text, options.gap_mark) for row in block]
        found = list(fill_texts(options, compress(block, has_gaps)))
        n_filled += len(found)
        for row, own in zip(block, has_gaps, strict=True):
            if not own:
                whole.add(row.place)
            yield row, found.pop(0) if own else [Filling(row.text, [], 0.0, [], [], 1.0, [], [])]
    DataError.require(
        n_filled or not whole.count,
        f"{whole.example} has no gap, nor has any other row; write <mask>, or name a column with {arg('text')}",
    )
    whole.report()


def _work(problem: Problem, row: InputText) -> Iterator[Work]:
    with _at(row.place):
        yield from problem.work()


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except PermlmError as error:
        if place:
            raise error.at(place) from error
        raise
