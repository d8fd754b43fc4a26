"""Results as HTML, for Jupyter. Users' text is always escaped."""

from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import fields, is_dataclass
from html import escape
from typing import Any

from permlm.merging import input_columns, with_parts
from permlm.messages import printable

_MOST_ROWS = 100
_REDDEST = 20  # bits of surprisal
# Too long, or part of the marked text.
_NOT_SHOWN = ("ids", "targets", "order", "steps", "tokens", "words", "edits", "corrected")


class Shown:
    """A result that shows as a table of one row."""

    def _repr_html_(self) -> str:
        return results_html([self])


def text_html(text: object) -> str:
    return escape(printable(str(text)))


def block_html(inside: str) -> str:
    """The classes keep Jupyter from setting text between dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{inside}</div>'


def table_html(names: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    """The cells are HTML already."""
    head = "".join(f"<th>{text_html(name)}</th>" for name in names)
    cells = ("".join(f'<td style="text-align:left;white-space:pre-wrap">{cell}</td>' for cell in row) for row in rows)
    return f"<table><tr>{head}</tr>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def columns_of(result: Any, without: Container[str] = ()) -> dict[str, Any]:
    """A result's fields but those `without`. A file's row has all of its own columns before them."""
    if not is_dataclass(result):
        own = dict(result) if isinstance(result, Mapping) else {"text": result}
    else:
        own = {field.name: getattr(result, field.name) for field in fields(result)}
        if "result" in own:
            inner = columns_of(own["result"], without)
            return input_columns(own["fields"], inner, own["column"]) | inner
    return {name: value for name, value in own.items() if name not in without}


def results_html(results: Sequence[Any]) -> str:
    rows = [_cells(result) for result in results[:_MOST_ROWS]]
    names = list(dict.fromkeys(name for row in rows for name in row))
    more = f"<p>and {len(results) - _MOST_ROWS:,} more</p>" if len(results) > _MOST_ROWS else ""
    return block_html(table_html(names, ([row.get(name, "") for name in names] for row in rows)) + more)


def _cells(result: Any) -> dict[str, str]:
    columns = columns_of(result, _NOT_SHOWN)
    cells = {
        name: f"{value:.3f}" if isinstance(value, float) else text_html(value)
        for name, value in columns.items()
        if value is not None
    }
    own = getattr(result, "result", result)
    if marks := getattr(own, "words", None) or getattr(own, "edits", None):
        cells["text"] = with_parts(columns["text"], map(_marked, marks), text_html)
    if hasattr(own, "suggestions"):
        cells["edits"], cells["suggestions"] = _findings_html(own.edits), _findings_html(own.suggestions)
    return cells


def _findings_html(findings: Iterable[Any]) -> str:
    def described(edit: Any) -> str:
        wordings = " or ".join(f"“{new}”" for new in (edit.new, *edit.alternatives) if new != edit.old)
        return text_html(f"{edit.kind}: “{edit.old}”" + f" → {wordings}" * bool(wordings))

    return "<br>".join(map(described, findings))


def _marked(part: Any) -> tuple[int, int, str]:
    if hasattr(part, "gain"):
        old, new = text_html(part.old), text_html(part.new)
        shown = f'<del style="color:#c33">{old}</del><ins style="color:#292" title="{part.gain:.1f} nats">{new}</ins>'
    else:
        shade = f"background:rgba(255,60,60,{0.7 * min(1, max(0, part.surprisal / _REDDEST)):.2f})"
        shown = f'<span style="{shade}" title="{part.surprisal:.1f} bits">{text_html(part.word)}</span>'
    return part.start, part.end, shown
