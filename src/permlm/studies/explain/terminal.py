"""A page as plain text. Cells are ASCII, because terminals disagree on the width of most symbols."""

from collections.abc import Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len

from permlm.studies.explain.page import Grid, Section

_GAP = 4


def draw_text(page: Sequence[Section], width: int) -> Iterator[str]:
    for section in page:
        yield from [section.title, "=" * min(width, cell_len(section.title)), *section.lines, ""]
        shelf: list[list[str]] = []
        for block in (_block(grid, width) for grid in section.grids):
            if shelf and sum(_width(x) + _GAP for x in shelf) + _width(block) > width:
                yield from _beside(shelf)
                shelf = []
            shelf.append(block)
        yield from _beside(shelf) if shelf else ()


def _cell(grid: Grid, row: int, column: int) -> str:
    if not grid.visible[row, column]:
        return "."
    return "#" if grid.values is None else f"{grid.values[row, column]:z.2f}"


def _block(grid: Grid, room: int) -> list[str]:
    """Columns go by number where their names would not fit."""
    cells = [[_cell(grid, row, column) for column in range(len(grid.columns))] for row in range(len(grid.rows))]
    names = [f"> {name}" if row == grid.marked_row else name for row, name in enumerate(grid.rows)]
    table = _table(["", *names], [grid.columns, *cells])
    if _width(table) <= room:
        return [grid.title, *table]
    numbers, legend = [str(number) for number in range(1, len(grid.columns) + 1)], [""]
    for entry in (f"{number} {name}  " for number, name in zip(numbers, grid.columns, strict=True)):
        legend += [entry] if cell_len(legend[-1] + entry) > room else [legend.pop() + entry]
    return [grid.title, *_table(["", *names], [numbers, *cells]), *legend]


def _table(names: list[str], rows: list[list[str]]) -> list[str]:
    rows = [[name, *row] for name, row in zip(names, rows, strict=True)]
    widths = [_width(column) for column in zip(*rows, strict=True)]
    return [" ".join(" " * (n - cell_len(x)) + x for x, n in zip(row, widths, strict=True)) for row in rows]


def _width(lines: Sequence[str]) -> int:
    return max(map(cell_len, lines))


def _beside(blocks: list[list[str]]) -> Iterator[str]:
    widths = [_width(block) + _GAP for block in blocks]
    for parts in zip_longest(*blocks, fillvalue=""):
        yield "".join(part + " " * (n - cell_len(part)) for part, n in zip(parts, widths, strict=True)).rstrip()
    yield ""
