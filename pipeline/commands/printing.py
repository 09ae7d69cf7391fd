"""Printing results on stdout: as tables that fit the terminal, or streamed as CSV or JSON."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pipeline.reports.tables import (
    RowFormat,
    Section,
    as_grid,
    grid_lines,
    terminal_text,
    write_csv,
    write_json,
)

__all__ = ["RowFormat", "write_rows", "write_sections"]


def _width() -> int | None:
    """The width of stdout, unless it goes to a file or a pipe."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def write_sections(sections: Sequence[Section]) -> None:
    """Print titled tables with their notes."""
    sys.stdout.write(terminal_text(sections, _width()))


def write_rows(
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    form: RowFormat,
    spreadsheet: bool = False,
) -> None:
    """CSV and JSON keep full precision. With `spreadsheet`, no CSV text reads as a formula."""
    if form is RowFormat.table:
        lines = grid_lines(as_grid(header, rows), _width())
        sys.stdout.writelines(line + "\n" for line in lines)
    elif form is RowFormat.csv:
        write_csv(sys.stdout, header, rows, spreadsheet)
    else:
        write_json(sys.stdout, header, rows)
