"""A page as SVG or PNG. Lengths are in points, from the top left."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from rich.cells import cell_len

from permlm.errors import UnsupportedError
from permlm.messages import warn
from permlm.storage import new_output
from permlm.studies.explain.fonts import advice, fonts_for
from permlm.studies.explain.page import Grid, Section

_FONT, _LINE, _MARGIN, _WIDTH = 10, 16, 20, 680
_CELL = {"mask": 20, "scores": 32, "weights": 32}
_MOST_NUMBERED = 16  # columns; a larger grid has colours alone
_MOST_PIXELS = 40_000_000
_INK, _SEEN, _MARKED, _UNSEEN = "#1c2430", "#2b6cb0", "#d9731a", "#eceff3"


def draw_picture(page: Sequence[Section], path: Path) -> None:
    labels = [name for section in page for grid in section.grids for name in grid.rows + grid.columns]
    families, missing = fonts_for("".join(labels + [line for section in page for line in section.lines]))
    kind = path.suffix.lower()[1:]
    UnsupportedError.require(not missing or kind == "svg", f"cannot draw {path}: {advice(missing)}, or write an .svg")
    if missing:
        warn(f"{advice(missing)}. The SVG holds text, which a viewer draws with its own fonts")
    # Users' text is never read as mathematics.
    style: Any = {"font.family": [*families, "sans-serif"], "text.parse_math": False, "text.usetex": False}
    style |= {"svg.fonttype": "none", "svg.hashsalt": "permlm"}
    with matplotlib.rc_context(style), warnings.catch_warnings(), new_output(path) as draft:
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = _Sheet().draw(page)
        dpi = min(144, (_MOST_PIXELS / figure.get_size_inches().prod()) ** 0.5, 60_000 / figure.get_figheight())
        figure.savefig(draft, format=kind, dpi=dpi, metadata={"Date": None} if kind == "svg" else None)


def _length(text: str) -> float:
    return 0.58 * _FONT * cell_len(text)


class _Sheet:
    def __init__(self) -> None:
        self.figure = Figure()
        self.axes = self.figure.add_axes((0, 0, 1, 1))
        self.axes.axis("off")

    def draw(self, page: Sequence[Section]) -> Figure:
        sizes = [_size(grid) for section in page for grid in section.grids]
        width, y = max(_WIDTH, *(size[0] for size in sizes)), float(_MARGIN)
        for section in page:
            for number, line in enumerate(x for text in [section.title, *section.lines] for x in _wrapped(text, width)):
                self._write(0, y + _LINE / 2, line, weight="normal" if number else "bold")
                y += _LINE
            x = height = 0.0
            header = max((_margins(grid)[1] for grid in section.grids), default=0)
            for grid in section.grids:
                own_width, own_height = _size(grid, header)
                if x + own_width > width:
                    x, y, height = 0, y + height, 0
                self._grid(grid, x, y + _LINE / 2, header)
                x, height = x + own_width + _MARGIN, max(height, own_height + _LINE / 2)
            y += height + _MARGIN
        self.axes.set(xlim=(-_MARGIN, width + _MARGIN), ylim=(y, 0))
        self.figure.set_size_inches((width + 2 * _MARGIN) / 72, y / 72)
        return self.figure

    def _write(self, x: float, y: float, text: str, **style: Any) -> None:
        self.axes.text(x, y, text, {"size": _FONT, "color": _INK, "va": "center"} | style)

    def _grid(self, grid: Grid, x: float, y: float, header: float) -> None:
        cell, indent = _cell(grid), _margins(grid)[0]
        left, top, colours = x + indent, y + _LINE + header, _colours(grid)
        self._write(left, y + _LINE / 2, grid.title, style="italic")
        edges = [start + cell * np.arange(n + 1) for start, n in ((left, len(grid.columns)), (top, len(grid.rows)))]
        self.axes.pcolormesh(*edges, colours, edgecolors="white", linewidth=1)
        for row, name in enumerate(grid.rows):
            colour = _MARKED if row == grid.marked_row else _INK
            self._write(left - 4, top + cell * (row + 0.5), name, ha="right", color=colour)
        for column, name in enumerate(grid.columns):
            turn = 90 * (_turns(grid) and cell_len(name) > 2)
            self._write(left + cell * (column + 0.5), top - 3, name, ha="center", va="bottom", rotation=turn)
        if grid.values is not None and len(grid.columns) <= _MOST_NUMBERED:
            for row, column in np.argwhere(grid.visible):
                colour = "white" if colours[row, column].mean() < 0.5 else _INK
                place = left + cell * (column + 0.5), top + cell * (row + 0.5)
                self._write(*place, f"{grid.values[row, column]:z.2f}", ha="center", size=8, color=colour)


def _wrapped(text: str, width: float) -> list[str]:
    lines = [""]
    for word in text.split(" "):
        lines += [f"    {word} "] if _length(lines[-1] + word) > width else [f"{lines.pop()}{word} "]
    return [line.rstrip() for line in lines]


def _cell(grid: Grid) -> float:
    return _CELL[grid.kind] if len(grid.columns) <= _MOST_NUMBERED else 14


def _turns(grid: Grid) -> bool:
    return max(map(_length, grid.columns)) > _cell(grid) - 2


def _margins(grid: Grid) -> tuple[float, float]:
    """The room for the names of the rows, and of the columns."""
    of_rows, of_columns = (1.15 * max(map(_length, names)) + 6 for names in (grid.rows, grid.columns))
    return of_rows, of_columns if _turns(grid) else _LINE


def _size(grid: Grid, header: float = 0) -> tuple[float, float]:
    indent, cell = _margins(grid)[0], _cell(grid)
    return indent + max(cell * len(grid.columns), _length(grid.title)), _LINE + header + cell * len(grid.rows)


def _colours(grid: Grid) -> np.ndarray:
    """[rows, columns, 3]. Scores are red above their row's mean and blue below it, on one scale for all terms."""
    rgb = matplotlib.colors.to_rgb
    if grid.values is None:
        colours = np.tile(rgb(_SEEN), (*grid.visible.shape, 1))
        if grid.marked_row is not None:
            colours[grid.marked_row] = rgb(_MARKED)
    elif grid.kind == "weights":
        colours = matplotlib.colormaps["Blues"](0.12 + 0.88 * grid.values)[..., :3]
    else:
        mean = (grid.values * grid.visible).sum(1, keepdims=True) / grid.visible.sum(1, keepdims=True).clip(1)
        colours = matplotlib.colormaps["RdBu_r"](0.5 + 0.5 * np.tanh((grid.values - mean) / 4))[..., :3]
    return np.where(grid.visible[..., None], colours, rgb(_UNSEEN if grid.values is None else "#c9ced6"))
