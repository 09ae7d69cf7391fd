"""Writing rows as CSV or JSON, at full precision."""

import csv
import json
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from decimal import Decimal
from typing import Any, TextIO


def write_csv(
    file: TextIO,
    header: Sequence[str],
    rows: Iterable[Sequence[Any]],
    escape: Callable[[str], str] = str,
) -> None:
    """Write rows as CSV at full precision. `escape` is applied to each cell of text."""
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(_csv_value(name, escape) for name in header)
    writer.writerows([_csv_value(value, escape) for value in row] for row in rows)


def write_json(file: TextIO, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write rows as a JSON list with one object per line, at full precision."""
    names, opening = _unique_names(header), "["
    for row in rows:
        file.write(f"{opening}\n{json.dumps(_json_value(dict(zip(names, row, strict=True))))}")
        opening = ","
    file.write("[]\n" if opening == "[" else "\n]\n")


@contextmanager
def ignoring_closed_pipe(stream: TextIO | None = None) -> Iterator[None]:
    """Leave the block quietly if the reader of a stream (default: stdout) exits, as `head` does.

    It is for commands whose exit status is their result.
    """
    stream = stream or sys.stdout
    try:
        yield
        stream.flush()
    except BrokenPipeError:
        # Python flushes once more as it exits, and would then fail with a status of its own.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        os.close(nowhere)


def _csv_value(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, bool | list | dict | tuple):
        return json.dumps(_json_value(value), ensure_ascii=False)
    return escape(value) if isinstance(value, str) else value


def _json_value(value: Any) -> Any:
    """Convert a value for strict JSON: NaN and dates, for example, become text."""
    if isinstance(value, dict):
        return {str(name): _json_value(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return [_json_value(each) for each in value]
    if isinstance(value, float | Decimal):
        return float(value) if math.isfinite(value) else str(value)
    return value if value is None or isinstance(value, str | int) else str(value)


def _unique_names(header: Sequence[str]) -> list[str]:
    """Add suffixes to repeated column names, so that they can be the keys of an object."""
    names: list[str] = []
    for name in header:
        forms = (f"{name}_{count}" if count else name for count in range(len(header)))
        names.append(next(form for form in forms if form not in names))
    return names
