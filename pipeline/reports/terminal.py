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


def blocks(grid: Grid, width: int | None) -> list[Grid]:
    """A table in parts of at most `width` characters, each of which repeats its leading names."""
    return [
        Grid("", [grid.header[i] for i in own], [[row[i] for i in own] for row in grid.rows])
        for own in _places(grid, _columns(grid), width)
    ]


def _columns(grid: Grid) -> list[list[str]]:
    return [_column(name, [row[i] for row in grid.rows]) for i, name in enumerate(grid.header)]


def _places(grid: Grid, columns: list[list[str]], width: int | None) -> list[list[int]]:
    names = list(range(min(2, [*grid.name_columns, False].index(False))))
    found = [list(names)]
    for place in range(len(names), len(columns)):
        needed = sum(len(columns[each][1]) + len(_GAP) for each in [*found[-1], place]) - len(_GAP)
        if width and needed > width and len(found[-1]) > len(names):
            found.append(list(names))
        found[-1].append(place)
    return found


def grid_lines(grid: Grid, width: int | None = None) -> Iterator[str]:
    """A table's lines. Past `width` it goes on in blocks."""
    columns = _columns(grid)
    for index, places in enumerate(_places(grid, columns, width)):
        if index:
            yield ""
        lines = zip(*(columns[place] for place in places), strict=True)
        yield from (_GAP.join(line).rstrip() for line in lines)


def render(sections: Sequence[Section], width: int | None = None) -> str:
    """Sections as plain text, with tables of at most `width` where their columns allow."""
    lines = []
    for section in sections:
        title = visible(section.title)
        lines += [title, "═" * cell_len(title), *map(visible, section.verdict), ""]
        for grid in section.grids:
            lines += [visible(text) for text in (grid.title, grid.caption) if text]
            lines += [*grid_lines(grid, width), ""]
        entries = [cell for grid in section.grids for row in grid.rows for cell in row]
        if any(isinstance(cell, Number) and cell.best for cell in entries):
            lines.append("* The best.")
        lines += [*map(visible, section.notes), ""]
    return "\n".join(lines).rstrip() + "\n"
