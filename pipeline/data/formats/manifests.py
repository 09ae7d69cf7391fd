"""Manifests: tables in CSV, TSV, JSON Lines or Parquet with a row for each image file."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any

from pipeline.data.formats.columns import LabelTexts, group_column, labels_of_columns
from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.limits import MAX_CELLS
from pipeline.data.options import Options
from pipeline.data.source_types import IMAGE_SUFFIXES
from pipeline.data.tables.delimited import NoHeaderError, Table, heading, read_table
from pipeline.data.tables.text import read_lines
from store.errors import UserError, listed, unknown
from store.records import Metadata

PATH_HEADINGS = (
    *("path", "filepath", "image_path", "img_path", "relative_path", "file", "filename"),
    *("image_file", "image_name", "image", "img", "source"),
)
ID_HEADINGS = ("image_id", "img_id", "file_id", "id_code", "isic_id", "id", "name")
"""Headings of file names that tend to lack their extension."""


@dataclass(frozen=True)
class Listing:
    """The files that a list or a manifest names, and what it says of each."""

    paths: list[str]
    labels: LabelTexts = field(default_factory=LabelTexts)
    group_column: str | None = None
    groups: list[str | None] | None = None
    metadata: Metadata = field(default_factory=dict)
    """The columns that hold neither the paths nor the labels."""


def is_image_name(text: str) -> bool:
    """Whether a cell ends in an image's extension."""
    return PurePosixPath(text.strip(' "')).suffix.lower() in IMAGE_SUFFIXES


def read_manifest(path: Path, options: Options) -> Listing:
    """The rows of the chosen split."""
    table = _table(path, options)
    column = options.column or _path_column(table)
    paths = table.texts(column)
    if "" in paths:
        line = table.lines[paths.index("")]
        raise UserError(f"{path}, line {line}, has no path. Fill it in, or remove the row.")
    rows = _rows_of_split(table, options.split)

    def chosen(cells: Sequence[str]) -> list[str]:
        return [cells[row] for row in rows]

    columns = zip(table.header, table.columns, strict=True)
    others = {name: chosen(cells) for name, cells in columns if cells is not paths}
    labels, of_labels = LabelTexts(), []
    if options.labels is None:
        asked = options.label_column or _label_column(table)
        if asked and (table.find(asked) or "," not in asked):
            labels, of_labels = LabelTexts(chosen(table.texts(asked))), table.find(asked)
        else:
            labels = labels_of_columns(others, asked, path)
            of_labels = list(labels.classes or ())
    metadata = {name: cells for name, cells in others.items() if name and name not in of_labels}
    listing = Listing(chosen(paths), labels, metadata=metadata)
    grouping = group_column(table.header, options.together, path)
    if grouping and table.header.count(grouping) == 1:
        keys = [key or None for key in chosen(table.texts(grouping))]
        return replace(listing, group_column=grouping, groups=keys)
    return listing


def _table(path: Path, options: Options) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".jsonl":
        return _of_records(path, {n: _json_record(path, n, line) for n, line in read_lines(path)})
    if suffix == ".parquet":
        from pipeline.data.formats.shards import read_records  # only this pays for the import

        return _of_records(path, dict(enumerate(read_records(path), 1)))
    named = [name for name in (options.column, options.label_column) if name]
    try:
        return read_table(path, [*named, *PATH_HEADINGS, *LABEL_HEADINGS], class_columns=named)
    except NoHeaderError:  # ids come second, since a title row may well say "name"
        return read_table(path, [*named, *PATH_HEADINGS, *ID_HEADINGS], class_columns=named)


def _json_record(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {number}, is not valid JSON. Mend that line.") from error
    if not isinstance(record, dict):
        raise UserError(f"{path}, line {number}, is not a JSON object. Put one on each line.")
    return record


def _of_records(path: Path, records: dict[int, dict[str, Any]]) -> Table:
    """A table of the records on each line."""
    header = tuple(dict.fromkeys(key for record in records.values() for key in record))
    if not 0 < len(header) * len(records) <= MAX_CELLS:
        raise UserError(f"{path} is empty, or past the limit of {MAX_CELLS:,} cells.")
    columns = tuple(_texts([record.get(key) for record in records.values()]) for key in header)
    return Table(path, ",", header, columns, list(records))


def _texts(values: list[Any]) -> list[str]:
    """A column as text. Lists that all hold one label, or all are one-hot, become that label."""
    if all(isinstance(each, list) and len(each) == len(values[0]) for each in values):
        if len(values[0]) == 1:
            values = [each[0] for each in values]
        elif all(each.count(1) == 1 == len(each) - each.count(0) for each in values):
            values = [each.index(1) for each in values]
    return list(map(cell_text, values))


def cell_text(value: Any) -> str:
    """A typed value as a text table would hold it."""
    if isinstance(value, bool):
        value = int(value)
    return "" if value is None else str(value).strip()


def _path_column(table: Table) -> str:
    named = table.find(*PATH_HEADINGS)
    with_images = [
        name
        for name, cells in zip(table.header, table.columns, strict=True)
        if any(map(is_image_name, cells[:100]))
    ]
    found = [name for name in named if name in with_images] or with_images or named
    found = found or table.find(*ID_HEADINGS)[:1]
    if len(found) == 1 or (found and heading(found[0]) == "path"):
        return found[0]
    raise UserError(
        f"Cannot tell which column of {table.path} holds the paths: "
        f"{listed(found or table.header, 20)}. Choose one with ::column=NAME."
    )


def _label_column(table: Table) -> str | None:
    found = table.find(*LABEL_HEADINGS)
    if len(found) > 1 and heading(found[0]) != "label":
        raise UserError(
            f"Several columns of {table.path} could hold the labels: {listed(found)}. "
            "Choose one with ::label-column=NAME, or add ::labels=none."
        )
    return next(iter(found), None)


def _rows_of_split(table: Table, split: str | None) -> list[int]:
    if split == "all" or (split is None and not table.find("split")):
        return list(range(len(table)))
    cells = [cell.lower() for cell in table.texts("split")]
    splits = sorted(set(cells))
    if split is None and len(splits) > 1:
        raise UserError(
            f"{table.path} mixes the splits {listed(splits)}. "
            "Choose one with ::split=NAME, or add ::split=all."
        )
    if split is not None and split.lower() not in splits:
        raise unknown(f"split of {table.path}:", split, splits)
    return [row for row, cell in enumerate(cells) if split is None or cell == split.lower()]
