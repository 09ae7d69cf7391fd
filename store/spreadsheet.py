"""CSV output that is safe from formula injection when a spreadsheet opens it."""

import csv
import io
from collections.abc import Iterable, Sequence

_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def safe_text(text: str) -> str:
    """Prefix `'` to text that a spreadsheet would evaluate as a formula.

    For text only: a negative number must be written as it is.
    """
    is_formula = text.startswith(("\t", "\r", "\n")) or text.lstrip().startswith(_FORMULA_STARTS)
    return f"'{text}" if is_formula else text


def to_csv(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format rows as CSV, with numbers at full precision, None as empty, and text made safe."""
    file = io.StringIO()
    writer = csv.writer(file)
    writer.writerow(map(safe_text, header))
    writer.writerows(
        [safe_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows
    )
    return file.getvalue()
