"""Rows of plain values as a table, or streamed to a file as CSV or JSON."""

import csv
import json
import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from enum import StrEnum
from typing import Any, TextIO

from pipeline.reports.grid import Grid, Number
from store.spreadsheet import safe_text


class RowFormat(StrEnum):
    """How to print rows."""

    table = "table"
    csv = "csv"
    json = "json"


def as_grid(header: Sequence[str], rows: Iterable[Sequence[Any]], title: str = "") -> Grid:
    """A table for people, with numbers to six digits. Ties turn on all of a threshold's."""
    forms = ["{}" if name == "threshold" else "{:.6g}" for name in header]
    return Grid(title, header, [list(map(_shown, row, forms)) for row in rows])


def write_csv(
    file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]], spreadsheet: bool = False
) -> None:
    """CSV at full precision. With `spreadsheet`, no text reads as a formula."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_csv(name, spreadsheet) for name in header)
    writer.writerows([_csv(value, spreadsheet) for value in row] for row in rows)


def write_json(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A list of objects, one a line, at full precision."""
    names, opening = _distinct(header), "["
    for row in rows:
        file.write(f"{opening}\n{json.dumps(_json(dict(zip(names, row, strict=True))))}")
        opening = ","
    file.write("[]\n" if opening == "[" else "\n]\n")


def _shown(value: Any, form: str) -> str | Number | None:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return Number(form.format(value) if isinstance(value, float) else str(value))
    return None if value is None else str(value)


def _csv(value: Any, spreadsheet: bool) -> Any:
    if isinstance(value, bool | list | dict | tuple):
        return json.dumps(_json(value), ensure_ascii=False)
    return safe_text(value) if spreadsheet and isinstance(value, str) else value


def _json(value: Any) -> Any:
    """A value that strict JSON can hold: NaN and dates, for example, become text."""
    if isinstance(value, dict):
        return {str(name): _json(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json(each) for each in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else str(value)


def _distinct(header: Sequence[str]) -> list[str]:
    """Column names as an object's keys, where a repeated one would lose a value."""
    names: list[str] = []
    for name in header:
        forms = (f"{name}_{count}" if count else name for count in range(len(header)))
        names.append(next(form for form in forms if form not in names))
    return names
