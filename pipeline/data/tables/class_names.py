"""The names of a run's classes, from a list, a file or text with commas."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path

from pipeline.data.labels import whole_number
from pipeline.data.limits import MAX_CLASS_FILE_BYTES
from pipeline.data.tables.delimited import NoHeaderError, read_table
from pipeline.data.tables.text import read_json, read_lines, unquoted
from store.errors import UserError, listed

ClassNames = str | os.PathLike[str] | Iterable[str]

_HEADINGS = ("name", "class_name", "label_name", "class", "classes", "label", "category")


def class_names_of(given: ClassNames) -> list[str]:
    """Distinct names in the outputs' order.

    A file has a name on each line, a table's column, or a JSON list. Text is a file's path, or
    names between commas.
    """
    if isinstance(given, str) and "," in given and given[0] != "@":
        is_file = os.path.isfile(os.path.expanduser(given))  # noqa: PTH111, PTH113 (any length)
        given = given if is_file else [name.strip() for name in given.split(",")]
    if isinstance(given, str | os.PathLike):
        path = Path(given.removeprefix("@") if isinstance(given, str) else given).expanduser()
        readers = {".json": _json_names, ".csv": _table_names, ".tsv": _table_names}
        given = readers.get(path.suffix.lower(), _listed_names)(path)
        if not given:
            raise UserError(f"{path} holds no class names. Write one on each line.")
    if isinstance(given, Mapping | set | frozenset) or not isinstance(given, Iterable):
        raise UserError(f"Give the class names as a list, in order, not as {type(given).__name__}.")
    names = [unicodedata.normalize("NFC", str(name)) for name in given]  # as labels are
    if repeated := [name for name, count in Counter(names).items() if count > 1 or not name]:
        raise UserError(
            f"Class names must be distinct and not empty: {listed(map(repr, repeated))}."
        )
    return names


def _listed_names(path: Path) -> list[str]:
    return [unquoted(line) for _, line in read_lines(path, MAX_CLASS_FILE_BYTES)]


def _table_names(path: Path) -> list[str]:
    """The column under a heading such as `name`. With no header, there must be only one."""
    try:
        table = read_table(path, _HEADINGS, class_columns=_HEADINGS, limit=MAX_CLASS_FILE_BYTES)
    except NoHeaderError as error:
        if any(re.search(r"[,;\t]|^sep=", re.sub('"[^"]*"', "", t)) for _, t in read_lines(path)):
            raise UserError(
                f"{path} has several columns. Put the heading `name` above the class names."
            ) from error
        return _listed_names(path)
    columns = [table.texts(name) for name in table.find(*_HEADINGS)]
    for cells in table.columns:
        numbers = [number for cell in cells if (number := whole_number(cell)) is not None]
        first = min(numbers, default=0)
        if sorted(numbers) == list(range(first, first + len(table))) != numbers:
            raise UserError(
                f"The classes in {path} are not in the order of their numbers. Sort them."
            )
    return next((cells for cells in columns if not all(map(str.isdecimal, cells))), columns[0])


def _json_names(path: Path) -> list[str]:
    names = read_json(path, MAX_CLASS_FILE_BYTES)
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise UserError(f"{path} must hold a list of class names, in order.")
    return names
