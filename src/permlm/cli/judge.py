"""The commands that judge texts: score them, and compare them in pairs."""

from collections.abc import Callable, Iterator
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import permlm
from permlm.cli.common import (
    Flags,
    Input,
    Json,
    Model,
    Switch,
    TextColumn,
    beside,
    given,
    one_line,
    open_model,
    print_columns,
    print_json,
)
from permlm.cli.paint import has_colour, shaded
from permlm.errors import SettingsError
from permlm.messages import say
from permlm.settings import LoadOptions, ReadOptions

Method = Literal["forward", "backward", "random", "pseudo"]
End = Annotated[
    bool | None,
    Parameter(help="Also score that the text ends, if the model has learned that. Default: not after a context."),
]
ContextColumn = Annotated[str | None, Parameter(help='The column of each row\'s context, or none. Default: "context".')]


def score(
    model: Model,
    input: Input,
    /,
    *,
    method: Method = "forward",
    context: str = "",
    context_column: ContextColumn = None,
    join_by: list[str] | None = None,
    end: End = None,
    orders: int = 4,
    seed: int = 0,
    per_token: Switch = False,
    top: int = 0,
    per_word: Switch = False,
    word_boundaries: Switch = False,
    out: Path | None = None,
    per_text: Switch = False,
    text: TextColumn = None,
    json: Json = False,
    reading: Flags[ReadOptions] = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Give the log-likelihood of each line or row. Plain output is: log-probability, perplexity, text.

    Example: permlm score run sentences.txt --method backward --json

    Args:
        method: The order of the exact likelihood; or pseudo, for each token given all the others.
        context: Text that precedes each line and is not scored.
        join_by: A column that identifies a text whose parts are rows; or all, or none. Default: the item, trial or
            sentence of words and regions, and their condition.
        orders: How many random orders to average over.
        seed: Of the random orders.
        per_token: Also give each token's log-probability and characters; in JSON, its entropy and rank too.
        top: With --per-token, also give this many of the likeliest tokens in each token's place.
        per_word: Also give each word's log-probability, characters, surprisal and entropy in bits, and rank.
        word_boundaries: As --per-word, but the probability that a word has ended counts for it, not for the next.
            A text's own score then includes that its last word is whole.
        out: A new CSV file with one row for each word, beside the input's columns. Joined rows stay as they are.
        per_text: Give that file one row for each text instead.
    """
    SettingsError.require(out or not per_text, "--per-text needs --out")
    SettingsError.require(not (out and (json or per_token)), "--out takes neither --json nor --per-token")
    is_shaded = has_colour() and not json
    how: dict[str, Any] = {"orders": orders, "seed": seed, "context": context, "per_token": per_token, "end": end}
    how |= {"context_column": context_column, "join_by": join_by or (), "top": top}
    how |= {"per_word": per_word or is_shaded or bool(out), "word_boundaries": word_boundaries} | given(reading)
    rows = open_model(model, options).score_file(input, method, text=text, **how)
    if out:
        _write_scores(rows, out, per_word, per_text)
        return
    for row in rows:
        result = row.result
        if json:
            print_json(beside(row, {k: v for k, v in asdict(result).items() if v is not None or k == "perplexity"}))
            continue
        perplexity = "-" if result.perplexity is None else f"{result.perplexity:.2f}"
        shown = shaded(row.text, result.words or []) if is_shaded else one_line(row.text)
        print(f"{result.log_prob:.3f}", perplexity, shown, sep="\t")
        for token in result.tokens or []:
            best = (f"{guess.text!r} {guess.log_prob:.3f}" for guess in getattr(token, "best", []))
            print_columns("", f"{token.log_prob:.3f}", f"{token.start}-{token.end}", token.token, *best)
        for word in (result.words or []) if per_word or word_boundaries else []:
            print_columns(
                "", f"{word.log_prob:.3f}", f"{word.start}-{word.end}", word.word, f"{word.surprisal:.2f} bits"
            )


def _write_scores(rows: Iterator["permlm.Row[Any]"], out: Path, per_word: bool, per_text: bool) -> None:
    first = list(islice(rows, 1))
    are_parts = any(hasattr(row.result, "part_number") for row in first)
    keeps_rows = per_text or (are_parts and not per_word)
    write, unit = (permlm.write_scores, "row") if keeps_rows else (permlm.write_word_scores, "word")
    say(f"Wrote {write(chain(first, rows), out):,} {unit}(s) to {out}")


def pairs(
    model: Model,
    table: Annotated[list[str], Parameter(help="Tables or folders with a pair in each row, such as BLiMP's files.")],
    /,
    *,
    text: list[str] | None = None,
    group: str | None = None,
    out: Path | None = None,
    method: Method = "forward",
    context_column: ContextColumn = None,
    end: End = None,
    orders: int = 4,
    seed: int = 0,
    json: Json = False,
    reading: Flags[ReadOptions] = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Measure how often the better text of a minimal pair scores higher, with a 95% confidence interval.

    Example: permlm pairs english pairs.csv --text good --text bad

    Args:
        text: Give it twice: the column of the better text, and then that of the worse. BLiMP needs none.
        group: The column that names each pair's group. The last row is the total.
        out: A new CSV file with each pair's columns and scores.
        method: As for score.
        orders: How many random orders to average over.
        seed: Of the random orders.
    """
    how: dict[str, Any] = {"out": out, "context_column": context_column, "end": end, "orders": orders, "seed": seed}
    for row in open_model(model, options).pairs(table, text or (), group, method, **how, **given(reading)):
        if json:
            print_json(asdict(row))
        else:
            print_columns(f"{row.accuracy:.1%}", f"{row.low:.1%}-{row.high:.1%}", row.n_pairs, row.group or "all")


COMMANDS: list[Callable[..., None]] = [score, pairs]
