"""The table model (`Section`, `ReportTable`, `Number`) and its renderers.

Sections render as terminal text, Markdown and LaTeX here, and as HTML in `pipeline.reports.html`.
Plain rows stream as CSV or JSON. The terminal renderer is our own: Rich's `Table` would fold or
crop a wide table's cells, and takes seconds for 10,000 rows.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from typing import Any

from rich.cells import cell_len

from store.errors import plural, visible
from store.wording import option

_GAP = "  "


_LATEX_ESCAPES = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    # Braces stop LaTeX from reading these as arguments of a preceding line break.
    **{sign: "{" + sign + "}" for sign in "[]*"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


BRIEF_ROWS = 15


@dataclass(frozen=True)
class Number:
    """A formatted number, with an optional ± spread and a mark for the best value."""

    value: str
    spread: str | None = None
    best: bool = False


Cells = list[str | Number | None]
"""One row of a table. None is a missing value."""


@dataclass(frozen=True)
class ReportTable:
    """A table. Cells are plain text, a `Number`, or None for a missing value."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str | Number | None]]
    caption: str = ""

    @property
    def name_columns(self) -> list[bool]:
        """For each column, whether it holds only text, and so is aligned left."""
        return [all(isinstance(row[i], str) for row in self.rows) for i in range(len(self.header))]


@dataclass(frozen=True)
class Section:
    """A titled group of tables, with notes below them."""

    title: str
    tables: Sequence[ReportTable]
    notes: Sequence[str] = field(default_factory=list)
    verdict: Sequence[str] = ()
    """A few sentences of conclusion, shown before the tables."""


def percent(value: float, spread: float | None = None, best: bool = False) -> Number:
    """Format a fraction as a percentage."""
    return Number(f"{100 * value:.2f}", None if spread is None else f"{100 * spread:.2f}", best)


def plain(value: float, spread: float | None = None) -> Number:
    """Format a number to three decimals."""
    return Number(f"{value:.3f}", None if spread is None else f"{spread:.3f}")


def with_interval(value: float, low: float | None, high: float | None) -> Number:
    """Format a fraction as a percentage, with its interval if it has one."""
    ends = "" if low is None or high is None else f" [{100 * low:.2f}, {100 * high:.2f}]"
    return Number(f"{100 * value:.2f}{ends}")


def p_value(value: float) -> Number:
    """Format a p-value to three decimals."""
    return Number("<0.001" if value < 0.001 else f"{value:.3f}")


def split_to_width(table: ReportTable, width: int | None) -> list[ReportTable]:
    """Split a table into blocks of at most `width` characters, repeating its name columns."""
    return [
        ReportTable(
            "", [table.header[i] for i in own], [[row[i] for i in own] for row in table.rows]
        )
        for own in _column_blocks(table, _columns(table), width)
    ]


def table_lines(table: ReportTable, width: int | None = None) -> Iterator[str]:
    """Yield a table's lines. Columns that exceed `width` continue in a block below."""
    columns = _columns(table)
    for index, places in enumerate(_column_blocks(table, columns, width)):
        if index:
            yield ""
        lines = zip(*(columns[place] for place in places), strict=True)
        yield from (_GAP.join(line).rstrip() for line in lines)


def terminal_text(sections: Sequence[Section], width: int | None = None) -> str:
    """Render sections as plain text. Wide tables wrap at `width`, and nothing is cut off."""
    lines = []
    for section in sections:
        title = visible(section.title)
        lines += [title, "═" * cell_len(title), *map(visible, section.verdict), ""]
        for table in section.tables:
            lines += [visible(text) for text in (table.title, table.caption) if text]
            lines += [*table_lines(table, width), ""]
        entries = [cell for table in section.tables for row in table.rows for cell in row]
        if any(isinstance(cell, Number) and cell.best for cell in entries):
            lines.append("* The best.")
        lines += [*map(visible, section.notes), ""]
    return "\n".join(lines).rstrip() + "\n"


def markdown_text(text: str) -> str:
    """Escape the characters that could start Markdown markup."""
    return re.sub(r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", visible(text))


def to_markdown(sections: Sequence[Section]) -> str:
    """Render sections as GitHub-flavoured Markdown, with the best values in bold."""
    blocks = []
    for section in sections:
        blocks.append(f"## {markdown_text(section.title)}")
        for table in section.tables:
            header, *rows = _markup_rows(table, markdown_text, "**%s**", " ± %s")
            rule = ["---" if name else "--:" for name in table.name_columns]
            blocks += [f"### {markdown_text(table.title)}", markdown_text(table.caption)]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]))
        blocks += map(markdown_text, section.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def to_latex(sections: Sequence[Section]) -> str:
    """Render sections as booktabs tables, with the best values in bold."""
    lines = [r"% Needs \usepackage{booktabs}"]
    for section in sections:
        lines += [f"% {_latex_text(note)}" for note in section.notes]
        for table in section.tables:
            rows = _markup_rows(table, _latex_text, r"\textbf{%s}", r" {\scriptsize$\pm$%s}")
            header, *body = (" & ".join(row) + r" \\" for row in rows)
            columns = "".join("l" if name else "r" for name in table.name_columns)
            caption = _latex_text(f"{section.title}. {table.title}. {table.caption}".strip())
            lines += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
            lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body]
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines) + "\n"


class RowFormat(StrEnum):
    """How to print rows."""

    table = "table"
    csv = "csv"
    json = "json"


def as_table(header: Sequence[str], rows: Iterable[Sequence[Any]], title: str = "") -> ReportTable:
    """Build a table from plain rows. Floats get six digits, but thresholds keep all of theirs."""
    forms = ["{}" if name == "threshold" else "{:.6g}" for name in header]
    return ReportTable(title, header, [list(map(_table_cell, row, forms)) for row in rows])


def more_rows_note(shown: int, total: int, noun: str) -> str:
    """Return the note under a brief table that says how to get the full tables."""
    cut = f"The first {shown} of {plural(total, noun)}. " if shown < total else ""
    return f"{cut}{option('all', True)} gives every table."


def _cell_text(cell: str | Number | None) -> str:
    if not isinstance(cell, Number):
        return "–" if cell is None else visible(cell)
    spread = "" if cell.spread is None else f" ±{cell.spread}"
    return cell.value + spread + ("*" if cell.best else "")


def _column_lines(name: str, cells: list[str | Number | None]) -> list[str]:
    """A column's lines, all of one width; numbers line up at their decimal points."""
    if all(isinstance(cell, str) for cell in cells):
        lines = [visible(name), *(_cell_text(cell) for cell in cells)]
        width = max(map(cell_len, lines))
        lines = [line + " " * (width - cell_len(line)) for line in lines]
    else:
        heads = [cell.value if isinstance(cell, Number) else _cell_text(cell) for cell in cells]
        tails = [_cell_text(cell)[len(head) :] for cell, head in zip(cells, heads, strict=True)]
        longest = max(map(len, tails))
        lines = [visible(name), *(h + t.ljust(longest) for h, t in zip(heads, tails, strict=True))]
        width = max(map(cell_len, lines))
        lines = [" " * (width - cell_len(line)) + line for line in lines]
    return [lines[0], "─" * width, *lines[1:]]


def _columns(table: ReportTable) -> list[list[str]]:
    return [
        _column_lines(name, [row[i] for row in table.rows]) for i, name in enumerate(table.header)
    ]


def _column_blocks(
    table: ReportTable, columns: list[list[str]], width: int | None
) -> list[list[int]]:
    names = list(range(min(2, [*table.name_columns, False].index(False))))
    found = [list(names)]
    for place in range(len(names), len(columns)):
        needed = sum(len(columns[each][1]) + len(_GAP) for each in [*found[-1], place]) - len(_GAP)
        if width and needed > width and len(found[-1]) > len(names):
            found.append(list(names))
        found[-1].append(place)
    return found


def _latex_text(text: str) -> str:
    """Escape LaTeX's special characters."""
    return "".join(_LATEX_ESCAPES.get(character, character) for character in visible(text))


def _markup_rows(
    table: ReportTable, text: Callable[[str], str], bold: str, spread: str
) -> list[list[str]]:
    def shown(cell: str | Number | None) -> str:
        if not isinstance(cell, Number):
            return "-" if cell is None else text(cell)
        value = bold % cell.value if cell.best else cell.value
        return value if cell.spread is None else value + spread % cell.spread

    return [[shown(cell) for cell in row] for row in [table.header, *table.rows]]


def _table_cell(value: Any, form: str) -> str | Number | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return Number(form.format(value) if isinstance(value, float) else str(value))
    return None if value is None else str(value)
