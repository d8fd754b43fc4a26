"""The `fill` command, for one text, for the lines of a pipe, or for the rows of a file."""

import sys
from collections.abc import Callable, Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import permlm
from permlm.cli.common import Flags, Json, Model, given, open_model, print_columns, print_json
from permlm.errors import PermlmError, SettingsError
from permlm.merging import input_columns
from permlm.messages import say, summed_reports
from permlm.settings import LoadOptions, ReadOptions

Dashed = Annotated[str | None, Parameter(allow_leading_hyphen=True)]


@summed_reports()
def fill(
    model: Model,
    text: Annotated[Dashed, Parameter(help="The text, or - for one text a line of standard input.")] = None,
    /,
    *,
    file: Dashed = None,
    top: int = 5,
    beam: int | None = None,
    rank: Literal["total", "mean", "text", "posterior"] | None = None,
    order: Literal["left", "right", "random", "confident"] = "left",
    candidate: list[str] | None = None,
    samples: int | None = None,
    seed: int | None = None,
    temperature: float | None = None,
    require: list[str] | None = None,
    ban: list[str] | None = None,
    gap_mark: Dashed = None,
    column: Annotated[str | None, Parameter(name="--text", help="With --file: the column of text.")] = None,
    out: Path | None = None,
    json: Json = False,
    reading: Flags[ReadOptions] = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Fill gaps jointly: <mask> or [MASK] for one token, <mask:3> for three, <mask:1-4> for a range.

    <mask:?> is a few words, and <mask:sentence> a whole sentence. Letters that touch a gap belong to its word.

    Example: permlm fill run "<mask> <mask> is a city"

    Args:
        file: Fill each line or row of this file, in place of TEXT.
        top: How many fillings to show.
        beam: How many to keep while searching. Default: 16, or twice --top.
        rank: By the total log-probability, which favours short fillings; the mean for a token; the whole text; or the
            posterior, which adds how likely each length is. Default: posterior for <mask:?>, a partly readable word
            and a gap that may be empty; mean for a sentence; and else total.
        order: Decode from the left, from the right, in a random order, or the most confident token first.
        candidate: Rank this filling, where there would be a search. Repeat it; separate the fills of several gaps by |.
        samples: Draw this many fillings at random, in place of the best.
        seed: Makes --samples and --order random repeatable.
        temperature: Of --samples. Below 1 sharpens the distribution.
        require: Text that must stand in a gap. It may be given several times.
        ban: Text that must stand in none, in any letter case. It may be given several times.
        gap_mark: A character, such as □, that stands for one lost character wherever the text has it.
        out: With --file: a new CSV file, for the fillings beside the input's columns.
    """
    SettingsError.require((text is None) != (file is None), "give either a text with gaps, or --file")
    for_files = [name for name in given(reading) if name != "encoding"] + ["text"] * bool(column) + ["out"] * bool(out)
    SettingsError.require(file or not for_files, f"--{next(iter(for_files), '')} needs --file")
    lm, how = open_model(model, options), dict[str, Any](beam=beam, rank=rank, order=order, samples=samples, seed=seed)
    how |= {"temperature": temperature, "gap_mark": gap_mark, "require": require or (), "ban": ban or ()}
    how["candidates"] = [entry.split("|") for entry in candidate] if candidate else None
    if file is not None:
        rows = lm.fill_file(file, top, text=column, **how, **given(reading))
        if out:
            say(f"Wrote {permlm.write_fillings(rows, out):,} filling(s) to {out}")
            return
        for number, row in enumerate(rows, 1):
            _print(row.result, json, {"row": number}, row)
    elif text == "-":
        for number, line in enumerate(permlm.read_lines("-", given(reading).get("encoding")), 1):
            try:
                _print(lm.fill(line, top, **how) if line.strip() else [], json, {"line": number})
            except PermlmError as error:
                raise error.at(f"standard input, line {number}") from error
            sys.stdout.flush()
    else:
        _print(lm.fill(text or "", top, **how), json, {})


def _print(fillings: Iterable[Any], json: bool, place: dict[str, int], row: "permlm.Row[Any] | None" = None) -> None:
    fields = row.fields if row else {}
    for filling in fillings:
        if json:
            own = asdict(filling) | place
            print_json(input_columns(fields, own) | own)
        else:
            share = [f"{filling.share:.0%}".rjust(4)] * sys.stdout.isatty()
            others = (value for name, value in fields.items() if row and name != row.column)
            print_columns(*place.values(), *share, f"{filling.log_prob:.3f}", filling.text, *others)


COMMANDS: list[Callable[..., None]] = [fill]
