"""Printing: results go to stdout, and progress, notes and warnings to stderr."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from pipeline.api.progress import Terminal
from pipeline.api.reports import Document, Format
from pipeline.reports.tables import (
    RowFormat,
    Section,
    as_table,
    table_lines,
    terminal_text,
)
from pipeline.runtime.rows import write_csv, write_json
from store.errors import ResultWarning
from store.spreadsheet import safe_text


class Console(Terminal):
    """Terminal progress that prints warnings as plain lines."""

    def warn(self, text: str, category: type[ResultWarning]) -> None:
        self.note(f"Warning: {text}")


def write_document(document: Document, form: str = Format.table) -> None:
    """Print a report or a comparison."""
    if form == Format.table:
        write_sections(document._sections())
    else:
        sys.stdout.write(document.render(form))


def write_sections(sections: Sequence[Section]) -> None:
    """Print titled tables with their notes."""
    sys.stdout.write(terminal_text(sections, _width()))


def write_rows(
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    form: RowFormat,
    spreadsheet: bool = False,
) -> None:
    """Print rows. CSV and JSON keep full precision, and `spreadsheet` escapes formulas in CSV."""
    if form is RowFormat.table:
        lines = table_lines(as_table(header, rows), _width())
        sys.stdout.writelines(line + "\n" for line in lines)
    elif form is RowFormat.csv:
        write_csv(sys.stdout, header, rows, safe_text if spreadsheet else str)
    else:
        write_json(sys.stdout, header, rows)


def _width() -> int | None:
    """The terminal's width, or None if stdout is a file or a pipe."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None
