"""Tables for a terminal. Nothing is cut off: a wide table goes on below.

Rich's `Table` would fold or crop a wide table's cells, and takes seconds for 10,000 rows.
"""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from pipeline.reports.grid import Grid, Number, Section
from store.errors import visible

_GAP = "  "


def _text(cell: str | Number | None) -> str:
    if not isinstance(cell, Number):
        return "–" if cell is None else visible(cell)
    spread = "" if cell.spread is None else f" ±{cell.spread}"
    return cell.value + spread + ("*" if cell.best else "")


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
    names = min(2, [*grid.name_columns, False].index(False))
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


def render(sections: Sequence[Section], width: int | None = None) -> str:
    """Sections as plain text, with tables of at most `width` where their columns allow."""
    lines = []
    for section in sections:
        title = visible(section.title)
        lines += [title, "═" * cell_len(title), ""]
        for grid in section.grids:
            lines += [visible(text) for text in (grid.title, grid.caption) if text]
            lines += [*grid_lines(grid, width), ""]
        entries = [cell for grid in section.grids for row in grid.rows for cell in row]
        if any(isinstance(cell, Number) and cell.best for cell in entries):
            lines.append("* The best.")
        lines += [*map(visible, section.notes), ""]
    return "\n".join(lines).rstrip() + "\n"
