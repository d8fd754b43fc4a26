"""A comparison as one HTML file that needs nothing else: no script, no font, no request."""

import io
from html import escape
from itertools import cycle
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from permlm.storage import staged
from permlm.studies.compare.evaluation import LEFT_ONLY, TITLES, SharedEvaluation
from permlm.studies.compare.results import SPANS, TASK, Cell, Comparison, Trial

_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#7a5195", "#555555"]
_STYLE = """
body { font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: white; max-width: 62rem; margin: 2rem auto;
  padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .4rem .9rem .4rem 0; border-bottom: 1px solid #d8dde4; text-align: left; vertical-align: top }
td { white-space: nowrap } td.best { font-weight: bold }
small { display: block; white-space: normal; font-weight: normal; color: #566070 }
.wide { overflow-x: auto } .wide table { width: 100% } .settings td { white-space: normal; overflow-wrap: anywhere }
.curves { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(24rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 } figcaption, dt { font-weight: bold } svg { width: 100%; height: auto }
.legend span { white-space: nowrap; margin-right: 1rem } .legend i { display: inline-block; width: 1.4em; height: .3em;
  margin-right: .3em; vertical-align: middle }
"""


def write_report(comparison: Comparison, evaluation: SharedEvaluation, path: Path) -> None:
    groups, spans = comparison.by_variant(), {name: len(x.targets) for name, x in evaluation.problems.items()}
    n_seeds = len(comparison.trials) // len(groups)
    spread = f"the mean ± the standard deviation over {n_seeds} seeds" if n_seeds > 1 else "from one seed"
    legend = " ".join(
        f'<span><i style="background: {colour}"></i>{escape(title)}</span>'
        for title, colour in zip(groups, cycle(_COLOURS))
    )
    curves = [_figure(title, comparison, f"valid_{name}", comparison.unigram[name]) for name, title in TITLES.items()]
    curves.append(_figure("Training loss (not comparable)", comparison, "loss", None))
    counts = {name: f"{len(x.starts) * len(x.targets):,} targets" for name, x in evaluation.problems.items()}
    settings = "".join(
        f"<tr><th>{escape(name.replace('_', ' '))}</th><td>{escape(_spelled(value))}</td></tr>"
        for name, value in comparison.settings.items()
    )
    task = """<dt>Fine-tuned</dt><dd>Higher is better. Each model is fine-tuned with attention in both directions, and
scored on a test file that plays no part in training it or in picking its checkpoint.</dd>"""
    spans_entry = """<dt>Spans in random order</dt><dd>A sixth of a window's tokens, in spans of whole words,
predicted in a random order. This is the held-out loss of pretraining.</dd>"""
    compared = "Orders" if SPANS in comparison.columns else "Objectives"
    page = f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>permlm: {compared} compared</title><link rel="icon" href="data:,"><style>{_STYLE}</style></head><body>
<h1>{compared} compared</h1>
<p>plm is permutation modelling, clm left-to-right and mlm masked modelling. All runs have the same tokenizer, network
size and steps. Losses are in nats a token on held-out text, so lower is better. Figures are {spread}, and each
column's best mean is bold.</p>
<div class="wide">{_table(comparison)}</div>
<h2>During training</h2>
<p>Lines are means over the seeds, and bands their range. The curves use a sample of the table's problems. The dotted
line is the unigram loss, and a dashed one sees the left side alone.</p>
<p class="legend">{legend}</p>
<div class="curves">{"".join(curves)}</div>
<h2>The measures</h2>
<p>Every model gets the same windows of {evaluation.length} tokens, and no memory. The targets are whole words.</p>
<dl><dt>{TITLES["left_to_right"]}</dt><dd>The last {spans["left_to_right"]} tokens of a window, each given all before
it ({counts["left_to_right"]}). An mlm model was not trained for this, and has to unmask them one pass at a time.</dd>
<dt>{TITLES["one_gap"]}</dt><dd>The middle token, given both sides ({counts["one_gap"]}). A clm model cannot see the
right side.</dd>
<dt>{TITLES["joint_gap"]}</dt><dd>The middle tokens together, given both sides ({counts["joint_gap"]}). A plm model
takes one pass. In one pass an mlm model has to treat them as independent.</dd>
{spans_entry if SPANS in comparison.columns else ""}{task if comparison.task_metric else ""}</dl>
<h2>Settings</h2>
<table class="settings">{settings}</table>
</body></html>
"""
    with staged(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="backslashreplace")


def _spelled(value: Any) -> str:
    return f"{value:,}" if type(value) is int else str(value)


def _table(comparison: Comparison) -> str:
    rows = comparison.table()
    bests = [
        (max if name == TASK else min)(cell.mean for cell in column if cell.mean is not None)
        for name, column in zip(comparison.columns, zip(*rows.values(), strict=True), strict=True)
    ]

    def cell_of(cell: Cell, best: float) -> str:
        opening = '<td class="best">' if cell.mean == best else "<td>"
        return f"{opening}{escape(cell.text)}<small>{escape(cell.remark)}</small></td>"

    header = "".join(f"<th>{escape(title)}</th>" for title in ["Model", *comparison.columns.values()])
    body = (f"<tr><th>{escape(title)}</th>{''.join(map(cell_of, row, bests))}</tr>" for title, row in rows.items())
    return f"<table><thead><tr>{header}</tr></thead><tbody>{''.join(body)}</tbody></table>"


def _series(trials: list[Trial], key: str) -> tuple[np.ndarray, np.ndarray]:
    """Token counts, and each seed's values there. A run that was timed or extended has its points elsewhere."""
    points = [np.array([(row["n_tokens"], row[key]) for row in trial.log if key in row]).T for trial in trials]
    return points[-1][0], np.array([np.interp(points[-1][0], *own) for own in points])


def _figure(title: str, comparison: Comparison, key: str, unigram: float | None) -> str:
    style: Any = {"svg.fonttype": "none", "svg.hashsalt": key, "font.family": "sans-serif"}
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(5.2, 3.2), layout="constrained")
        axes = figure.add_subplot(xlabel="training tokens", ylabel="nats a token")
        for trials, colour in zip(comparison.by_variant().values(), cycle(_COLOURS)):
            cannot = key not in trials[0].log[-1]
            tokens, values = _series(trials, key + LEFT_ONLY * cannot)
            marker = "." if len(tokens) <= 20 else None
            axes.plot(tokens, values.mean(0), color=colour, marker=marker, linestyle="--" if cannot else "-")
            axes.fill_between(tokens, values.min(0), values.max(0), color=colour, alpha=0.2, linewidth=0)
        if unigram is not None:
            axes.axhline(unigram, color="grey", linestyle=":")
        # The first steps' losses can be so high that they would flatten all the rest.
        ceiling = max(trial.log[len(trial.log) // 10]["loss"] for trial in comparison.trials) + 1
        if key == "loss" and axes.dataLim.ymax > ceiling:
            axes.set_ylim(axes.dataLim.ymin - 0.1, ceiling)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        figure.savefig(
            drawn := io.StringIO(), format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"])
        )
    svg = drawn.getvalue()
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg[svg.index('<svg') :]}</figure>"
