"""Tables for a terminal. Nothing is cut off: a wide table goes on below."""

import shutil
import sys
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from pipeline.reports.grid import Grid, Number, Section
from store.errors import visible

_GAP = "  "


def _text(cell: str | Number | None) -> str:
    if not isinstance(cell, Number):
        return "–" if cell is None else visible(cell)
    spread = "" if cell.spread is None else f" ±{cell.spread}"
    return cell.value + spread + "*" * cell.best


def _column(name: str, cells: list[str | Number | None]) -> list[str]:
    """A column's lines, all of one width; numbers line up at their decimal points."""
    if all(isinstance(cell, str) for cell in cells):
        lines = [visible(name), *(_text(cell) for cell in cells)]
        width = max(map(cell_len, lines))
        lines = [line + " " * (width - cell_len(line)) for line in lines]
    else:
        heads = [cell.value if isinstance(cell, Number) else _text(cell) for cell in cells]
        tails = [_text(cell)[len(head) :] for cell, head in zip(cells, heads, strict=True)]
        longest = max(map(len, tails))
        lines = [visible(name), *(h + t.ljust(longest) for h, t in zip(heads, tails, strict=True))]
        width = max(map(cell_len, lines))
        lines = [" " * (width - cell_len(line)) + line for line in lines]
    return [lines[0], "─" * width, *lines[1:]]


def grid_lines(grid: Grid, width: int | None = None) -> Iterator[str]:
    """A table's lines. Past `width` it goes on in blocks, which repeat its leading names."""
    cells = [[row[index] for row in grid.rows] for index in range(len(grid.header))]
    columns = [_column(name, own) for name, own in zip(grid.header, cells, strict=True)]
    is_name = [all(isinstance(cell, str) for cell in own) for own in cells]
    names = min(2, [*is_name, False].index(False))
    blocks = [columns[:names]]
    for column in columns[names:]:
        needed = sum(len(each[1]) + len(_GAP) for each in [*blocks[-1], column]) - len(_GAP)
        if width and needed > width and len(blocks[-1]) > names:
            blocks.append(columns[:names])
        blocks[-1].append(column)
    for index, block in enumerate(blocks):
        if index:
            yield ""
        yield from (_GAP.join(line).rstrip() for line in zip(*block, strict=True))


def terminal_width() -> int | None:
    """The width of stdout, unless it goes to a file or a pipe."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def render(sections: Sequence[Section]) -> str:
    """Sections as plain text."""
    lines = []
    for section in sections:
        title = visible(section.title)
        lines += [title, "═" * cell_len(title), ""]
        for grid in section.grids:
            lines += [visible(text) for text in (grid.title, grid.caption) if text]
            lines += [*grid_lines(grid, terminal_width()), ""]
        entries = [cell for grid in section.grids for row in grid.rows for cell in row]
        marked = any(isinstance(cell, Number) and cell.best for cell in entries)
        lines += [*["* The best."] * marked, *map(visible, section.notes), ""]
    return "\n".join(lines).rstrip() + "\n"
