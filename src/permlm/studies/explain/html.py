"""A page as HTML, for Jupyter."""

from collections.abc import Sequence

from permlm.notebook import block_html, table_html, text_html
from permlm.studies.explain.page import Grid, Section


def draw_html(page: Sequence[Section]) -> str:
    return block_html("".join(map(_section, page)))


def _section(section: Section) -> str:
    lines, grids = text_html("\n".join(section.lines)), "".join(map(_grid, section.grids))
    return (
        f'<h4>{text_html(section.title)}</h4><p style="white-space:pre-wrap">{lines}</p>'
        f'<div style="display:flex;flex-wrap:wrap;gap:2em">{grids}</div>'
    )


def _grid(grid: Grid) -> str:
    def cell(row: int, column: int) -> str:
        if not grid.visible[row, column]:
            return "·"
        return "■" if grid.values is None else f"{grid.values[row, column]:z.2f}"

    names = [text_html(f"> {name}" if row == grid.marked_row else name) for row, name in enumerate(grid.rows)]
    rows = ([name, *(cell(row, column) for column in range(len(grid.columns)))] for row, name in enumerate(names))
    return f"<div><b>{text_html(grid.title)}</b>{table_html(['', *grid.columns], rows)}</div>"
