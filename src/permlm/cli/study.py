"""The commands that show the method, and put it to the test."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

import permlm
from permlm.cli.common import Corpus, Flags, Json, given, open_model, print_columns, print_json
from permlm.settings import CompareOptions, LoadOptions


def compare(
    corpus: Corpus,
    /,
    *,
    out: Annotated[Path, Parameter(help="The folder for the runs and report.html. The same command resumes it.")],
    json: Json = False,
    options: Flags[CompareOptions] = None,
) -> None:
    """Pretrain plm, clm and mlm alike on your text, and score them on the same problems.

    Each run takes 500 steps by default. --epochs or --minutes hold for the first run, and the others take its steps.

    Example: permlm compare texts/ --out study --seeds 3
    """
    from permlm.studies.compare import study

    comparison = study.compare(corpus, out, given(options))
    if json:
        for trial in comparison.trials:
            print_json(trial.as_json())
        return
    print_columns("Model", *comparison.columns.values())
    for title, cells in comparison.table().items():
        print_columns(title, *(f"{cell.text} ({cell.remark})" if cell.remark else cell.text for cell in cells))


def explain(
    text: Annotated[str, Parameter(allow_leading_hyphen=True, help="A short text.")],
    /,
    *,
    order: Annotated[list[str] | None, Parameter(consume_multiple=False)] = None,
    cut: int = 0,
    seed: int = 0,
    model: str | None = None,
    layer: int | None = None,
    head: int | None = None,
    top: int | None = None,
    second_segment: int | None = None,
    out: Path | None = None,
    json: Json = False,
    options: Flags[LoadOptions] = None,
) -> None:
    """Show an order's factors and attention masks; with a model, its predictions and attention too.

    Example: permlm explain 北京欢迎你 --order 4,2,5,3,1

    Args:
        order: The positions, from 1, in the order of prediction. It may be given several times. Default: a random one.
        cut: So many tokens of the order are context, and only the rest are predicted.
        seed: Of the random order.
        model: A MODEL, whose tokens are then used. Without one, tokens are words, or characters.
        layer: Whose attention is shown, from 1. Default: the last.
        head: Whose attention is shown, from 1. Default: the first.
        top: Predictions for each target. Default: 3.
        second_segment: The position at which a second segment starts.
        out: A new .svg or .png file to draw in; or an .html file, in which the first order can be changed.
    """
    how: dict[str, Any] = {"layer": layer, "head": head, "top": top, "second_segment": second_segment}
    lm = None if model is None else open_model(model, options)
    explanation = permlm.explain(text, lm, order=order or [], cut=cut, seed=seed, out=out, **how)
    if json:
        for row in explanation.as_json():
            print_json(row)
    elif not out:
        print(explanation)


COMMANDS: list[Callable[..., None]] = [compare, explain]
