"""Tables as Markdown and LaTeX, in which users' names stay text."""

import re
from collections.abc import Callable, Sequence

from pipeline.reports.grid import Grid, Number, Section
from store.errors import visible

_LATEX = {
    **{sign: "\\" + sign for sign in "&%$#_{}"},
    **{sign: "{" + sign + "}" for sign in "[]*"},  # after \\ they would be its options
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def markdown_text(text: str) -> str:
    """Text with every sign escaped that could start markup. One within a word cannot."""
    return re.sub(r"[\\`*\[\]<>|$~&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", visible(text))


def latex_text(text: str) -> str:
    """Text with LaTeX's special characters spelled out."""
    return "".join(_LATEX.get(character, character) for character in visible(text))


def _rows(grid: Grid, text: Callable[[str], str], bold: str, spread: str) -> list[list[str]]:
    def shown(cell: str | Number | None) -> str:
        if not isinstance(cell, Number):
            return "-" if cell is None else text(cell)
        value = bold % cell.value if cell.best else cell.value
        return value if cell.spread is None else value + spread % cell.spread

    return [[shown(cell) for cell in row] for row in [grid.header, *grid.rows]]


def markdown(sections: Sequence[Section]) -> str:
    """Sections as GitHub-flavoured Markdown, with the best values in bold."""
    blocks = []
    for section in sections:
        blocks.append(f"## {markdown_text(section.title)}")
        for grid in section.grids:
            header, *rows = _rows(grid, markdown_text, "**%s**", " ± %s")
            rule = ["---" if name else "--:" for name in grid.name_columns]
            blocks += [f"### {markdown_text(grid.title)}", markdown_text(grid.caption)]
            blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]))
        blocks += map(markdown_text, section.notes)
    return "\n\n".join(filter(None, blocks)) + "\n"


def latex(sections: Sequence[Section]) -> str:
    """Sections as booktabs tables, with the best values in bold."""
    lines = [r"% Needs \usepackage{booktabs}"]
    for section in sections:
        lines += [f"% {latex_text(note)}" for note in section.notes]
        for grid in section.grids:
            rows = _rows(grid, latex_text, r"\textbf{%s}", r" {\scriptsize$\pm$%s}")
            header, *body = (" & ".join(row) + r" \\" for row in rows)
            columns = "".join("l" if name else "r" for name in grid.name_columns)
            caption = latex_text(f"{section.title}. {grid.title}. {grid.caption}".strip())
            lines += [r"\begin{table}", r"\centering", rf"\caption{{{caption}}}"]
            lines += [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *body]
            lines += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(lines) + "\n"
