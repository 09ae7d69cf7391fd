"""Manifests: tables in CSV, TSV, JSON Lines or Parquet with a row for each image file."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.data.formats.annotations import (
    LABEL_STUDIO_COLUMNS,
    PER_ANNOTATION,
    labels_of_cells,
    local_paths,
    merge_annotations,
)
from pipeline.data.formats.columns import LabelTexts, group_column, group_keys, labels_of_columns
from pipeline.data.labels import LABEL_HEADINGS
from pipeline.data.limits import MAX_CELLS
from pipeline.data.options import Options
from pipeline.data.source_types import IMAGE_SUFFIXES, suffix_of
from pipeline.data.tables.delimited import NoHeaderError, Table, heading, read_numbered, read_table
from pipeline.data.tables.text import read_lines
from store.errors import UserError, counted, listed, unknown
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
    notes: tuple[str, ...] = ()


def is_image_name(text: str) -> bool:
    """Whether a cell ends in an image's extension."""
    return suffix_of(text.strip(' "')) in IMAGE_SUFFIXES


def read_manifest(path: Path, root: Path, options: Options, has_header: bool = True) -> Listing:
    """The rows of the chosen split, one for each image where the table has one an annotation."""
    table = _table(path, options) if has_header else read_numbered(path, is_image_name)
    column = options.column or _path_column(table)
    if "" in (names := table.texts(column)):
        line = table.lines[names.index("")]
        raise UserError(f"{path}, line {line}, has no path. Fill it in, or remove the row.")
    rows = _rows_of_split(table, options.split)
    paths = local_paths([names[row] for row in rows], root)
    columns = zip(table.header, table.columns, strict=True)
    others = {name: [cells[row] for row in rows] for name, cells in columns if cells is not names}
    labels, of_labels, notes = LabelTexts(), [], []
    if options.labels is None:
        asked = options.label_column or _label_column(table, others)
        if asked and (table.find(asked) or "," not in asked):
            cells, of_labels = table.texts(asked), table.find(asked)
            labels = replace(labels_of_cells([cells[row] for row in rows], path), column=asked)
        else:
            labels = labels_of_columns(others, asked, path)
            of_labels = list(labels.classes or ())
        if asked and not has_header:
            notes.append(
                f"{path} has no header. The labels are its column {asked}, counting from 1."
            )
    if paths != [names[row] for row in rows]:
        notes.append(f"The server paths in {path} are matched by name to the files in {root}.")
    kept: Sequence[int] = range(len(rows))
    if table.find(*PER_ANNOTATION) and len(set(paths)) < len(paths):
        kept, labels = merge_annotations(paths, labels, path)
        notes.append(f"The {len(rows):,} rows of {path} are of {counted(len(kept), 'image')}.")
    others = {name: [cells[row] for row in kept] for name, cells in others.items()}
    metadata = {name: cells for name, cells in others.items() if name and name not in of_labels}
    listing = Listing([paths[row] for row in kept], labels, metadata=metadata, notes=tuple(notes))
    if grouping := group_column(table.header, options.together, path):
        cells = table.texts(grouping)
        keys = group_keys([cells[rows[row]] for row in kept])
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
    read = partial(read_table, path, class_columns=named, is_value=is_image_name)
    try:
        return read([*named, *PATH_HEADINGS, *LABEL_HEADINGS])
    except NoHeaderError:  # ids come second, since a title row may well say "name"
        return read([*named, *PATH_HEADINGS, *ID_HEADINGS])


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
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def _path_column(table: Table) -> str:
    named = table.find(*PATH_HEADINGS)
    with_images = [
        name
        for name, cells in zip(table.header, table.columns, strict=True)
        if any(map(is_image_name, cells[:100]))
    ]
    found = [name for name in named if name in with_images] or with_images or named
    found = found or table.find(*ID_HEADINGS, "1")[:1]
    if len(found) == 1 or (found and heading(found[0]) == "path"):
        return found[0]
    raise UserError(
        f"Cannot tell which column of {table.path} holds the paths: "
        f"{listed(found or table.header, 20)}. Choose one with ::column=NAME."
    )


def _label_column(table: Table, others: Collection[str]) -> str | None:
    found = table.find(*LABEL_HEADINGS) or table.find("choice", "choices")
    if not found and table.find("annotation_id") and table.find("annotator"):
        # Label Studio names the column after the project's control tag, which may be anything.
        tags = set(others) - set(table.find(*LABEL_STUDIO_COLUMNS))
        return tags.pop() if len(tags) == 1 else None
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
