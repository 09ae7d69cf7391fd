"""Files that list images: manifests (CSV, TSV, JSON Lines) and lists (`path [label]` lines).

Label Studio's exports are manifests too, with server paths and several rows for one image.
"""

import json
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from pipeline.data.formats import Format
from pipeline.data.formats.images import ImageFiles
from pipeline.data.formats.parquet import read_records
from pipeline.data.labels import (
    LABEL_HEADINGS,
    LabelTexts,
    group_column,
    group_keys,
    labels_of_columns,
)
from pipeline.data.options import NotFoundError, Options
from pipeline.data.source import Source
from pipeline.data.tables import CsvFile, Table, cell_text, heading
from pipeline.data.text_files import read_lines, unquoted
from pipeline.runtime.decoding import IMAGE_SUFFIXES, suffix_of
from pipeline.runtime.files import find_file, walk
from pipeline.runtime.limits import MAX_CELLS, MAX_SAMPLES
from store.errors import UserError, comma_list, plural, unknown
from store.records import Metadata

_PATH_HEADINGS = (
    *("path", "filepath", "image_path", "img_path", "relative_path", "file", "filename"),
    *("image_file", "image_name", "image", "img", "source"),
)
_ID_HEADINGS = ("image_id", "img_id", "file_id", "id_code", "isic_id", "id", "name")
"""Names of columns whose file names often lack an extension."""
_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
# Paths and class names both hold spaces, so the image's suffix is what ends the path.
_ENTRY = re.compile(rf'(.+{_SUFFIX}(?:\s*")?)(?:[\s,;]+(.*))?', re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)(?:[\s,;]+(-?[0-9]+))?")
_ID_AND_NAME = re.compile(r"([^\s,;]+)[\s,;]+(.*)")
_SEVERAL_CELLS = re.compile(r"[\t;,]|^-?[0-9.]+\s+[-#0-9]")
_MAX_LINE = 8192
_ANNOTATION_HEADINGS = ("annotation_id", "annotator", "xmin", "bbox", "bbox_x")
"""Columns that show a table to have one row for each annotation or box, and not each image."""
_LABEL_STUDIO_COLUMNS = (
    *("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"),
)
_SERVER_PATH = re.compile(
    r"(?:https?://[^/]+)?/data/(?:upload/(?P<upload>.+)|local-files/?\?d=(?P<local>.+))|"
    r"(?:s3|gs|azure-blob|https?)://[^/]+/(?P<remote>[^?]+).*"
)


@dataclass(frozen=True)
class Listing:
    """The image paths in a list or manifest, with their labels, groups and metadata."""

    paths: list[str]
    labels: LabelTexts = field(default_factory=LabelTexts)
    group_column: str | None = None
    groups: list[str | None] | None = None
    metadata: Metadata = field(default_factory=dict)
    """The columns that hold neither the paths nor the labels."""
    notes: tuple[str, ...] = ()


def read_listing(path: Path, root: Path, options: Options, every_split: bool = False) -> Listing:
    """Read a list or a manifest, and resolve its names to the files under `root`."""
    files = _FileFinder(root)
    table = _read_table(path, options)
    if table is None:
        listing = _read_list(path, files, options)
    else:
        listing = _read_manifest(
            table, root, replace(options, split="all") if every_split else options
        )
    return replace(listing, paths=[files.path_of(name) for name in listing.paths])


def _open_listing(path: Path, options: Options) -> Source:
    """The images that a list file or a manifest names, in its order."""
    root = options.root or path.parent
    listing = read_listing(path, root, options)
    first = listing.paths[0]
    if not any(find_file(root, each) for each in listing.paths):
        tried = "" if _is_image_name(first) else ", with any image's extension"
        raise NotFoundError(
            root / first,
            f"None of the files in {path} exists; the first would be {root / first}{tried}. "
            "Add ::root=FOLDER with the folder in which its paths start.",
        )
    source = ImageFiles(root, listing.paths, path, options.range)
    source.labels, source.classes = listing.labels.labelling(path)
    source.label_notes, source.label_error = listing.labels.notes, listing.labels.error
    source.notes = listing.notes
    source.group_column, source.group_keys = listing.group_column, listing.groups
    source.metadata = listing.metadata
    return source


def _is_image_name(text: str) -> bool:
    """Whether a cell ends in an image's extension."""
    return suffix_of(text.strip(' "')) in IMAGE_SUFFIXES


class _FileFinder:
    """Resolves names, which may lack their extension, to the image files under a folder."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_stem: dict[str, dict[str, list[str]]] = {}

    def exists(self, name: str) -> bool:
        return find_file(self._root, self.path_of(name)) is not None

    def path_of(self, typed: str) -> str:
        name = re.sub(r"^(\./)+", "", typed.replace("\\", "/"))
        if _is_image_name(name) or find_file(self._root, name):
            return name
        folder, slash, stem = name.rpartition("/")
        found = self._images_in(folder + slash).get(unicodedata.normalize("NFC", stem), [stem])
        if len(found) > 1:
            raise UserError(
                f"The name {typed!r} has no extension, and fits {comma_list(sorted(found))} in "
                f"{self._root / folder}. Add the extensions, or move the other files away."
            )
        return folder + slash + found[0]

    def _images_in(self, folder: str) -> dict[str, list[str]]:
        if folder not in self._by_stem:
            try:
                names = os.listdir(self._root / folder)  # noqa: PTH208 (only names are needed)
            except (OSError, ValueError):
                names = []
            self._by_stem[folder] = {}
            for name in filter(_is_image_name, names):
                stem = unicodedata.normalize("NFC", name.rpartition(".")[0])
                self._by_stem[folder].setdefault(stem, []).append(name)
        return self._by_stem[folder]


def _read_list(path: Path, files: _FileFinder, options: Options) -> Listing:
    paths: list[str] = []
    labels: list[str] = []
    for number, line in read_lines(path):
        if len(line) > _MAX_LINE or number > MAX_SAMPLES:
            raise UserError(
                f"{path} is past the limit of {MAX_SAMPLES:,} lines of {_MAX_LINE} characters. "
                "Check that it is a list of images."
            )
        image = _ENTRY.fullmatch(line)
        entry = image or _NUMBERED.fullmatch(line)
        name, label = (unquoted(entry[1]), entry[2] or "") if entry else ("", "")
        cells = None if image or files.exists(name) else _ID_AND_NAME.fullmatch(line)
        if cells and files.exists(unquoted(cells[1])):
            name, label = unquoted(cells[1]), cells[2]
        could_be_title = not paths and not image and not re.search(r"\.[a-zA-Z]{2,4}$", name)
        if (could_be_title or line.startswith("#")) and not files.exists(name):
            continue
        if not name:
            continue
        if options.labels is None and _SEVERAL_CELLS.search(re.sub(r'^"[^"]*"$', "", label)):
            raise UserError(
                f"{path}, line {number}, has more than a path and a label: {line!r}. Choose the "
                "labels' column by its number, as in ::label-column=2, add a header with path and "
                "label, or add ::labels=none."
            )
        paths.append(name)
        labels.append(unquoted(label))
    if not paths:
        raise UserError(f"{path} names no image. Put a path on each line, then an optional label.")
    return Listing(paths, LabelTexts(labels if options.labels is None else None))


# Manifests


def _read_table(path: Path, options: Options) -> Table | None:
    """Read a manifest. None if the file is a list, whatever its suffix."""
    if path.suffix.lower() == ".jsonl":
        records = {n: _json_record(path, n, line) for n, line in read_lines(path)}
        return _table_from_records(path, records)
    if path.suffix.lower() == ".parquet":
        return _table_from_records(path, dict(enumerate(read_records(path), 1)))
    file = CsvFile(path)
    named = [name for name in (options.column, options.label_column) if name]
    words = [name for name in named if not name.isdecimal()]
    # ID headings come last, since a title row may contain "name".
    header = file.find_header([*words, *_PATH_HEADINGS, *LABEL_HEADINGS], _is_entry)
    header = header or file.find_header(_ID_HEADINGS, _is_entry)
    # `path` alone above `a.jpg 3` is only the title of a list.
    table = file.read(header, named) if header and (words or len(header.names) > 1) else None
    if table and (words or options.split or not _is_titled_list(table)):
        return table
    if named and not words:
        return file.read(file.numbered_header(_is_image_name))
    if named or options.split:
        raise UserError(
            f"{path} has no header row with one of: {comma_list([*words, *_PATH_HEADINGS], 8)}. "
            "Add a row that names the columns."
        )
    return None


def _is_titled_list(table: Table) -> bool:
    """Whether a table is a list under a title, as `a.jpg,3` is under `id,diagnosis`."""
    if len(table.header) > 2 or table.find(*_PATH_HEADINGS):
        return False
    return _is_image_name(table.texts(0)[0]) or not table.find(*_ID_HEADINGS)


def _is_entry(cell: str) -> bool:
    return _ENTRY.fullmatch(cell[:_MAX_LINE]) is not None


def _read_manifest(table: Table, root: Path, options: Options) -> Listing:
    """Read the rows of the chosen split. Several annotations of one image become one row."""
    path = table.where
    of_paths = table.position(options.column or _path_column(table))
    if "" in (names := table.texts(of_paths)):
        line = table.line(names.index(""))
        raise UserError(f"{path}, {line}, has no path. Fill it in, or remove the row.")
    rows = _rows_of_split(table, options.split)
    paths = _local_paths([names[row] for row in rows], root)
    columns = ((name, table.texts(at)) for at, name in enumerate(table.header) if at != of_paths)
    others = {name: [cells[row] for row in rows] for name, cells in columns}
    labels, of_labels, notes = LabelTexts(), [], []
    if options.labels is None:
        asked = options.label_column or _label_column(table, others)
        if asked and (table.find(asked) or "," not in asked):
            cells, of_labels = table.texts(asked), table.find(asked)
            labels = replace(_parse_label_cells([cells[row] for row in rows], path), column=asked)
        else:
            labels = labels_of_columns(others, asked, options.together, path)
            of_labels = list(labels.classes or ())
        if asked and not table.has_header:
            notes.append(
                f"{path} has no header. The labels are its column {asked}, counting from 1."
            )
    if paths != [names[row] for row in rows]:
        notes.append(f"The server paths in {path} are matched by name to the files in {root}.")
    kept: Sequence[int] = range(len(rows))
    if table.find(*_ANNOTATION_HEADINGS) and len(set(paths)) < len(paths):
        kept, labels = _merge_annotations(paths, labels, path)
        notes.append(f"The {len(rows):,} rows of {path} are of {plural(len(kept), 'image')}.")
    others = {name: [cells[row] for row in kept] for name, cells in others.items()}
    metadata = {name: cells for name, cells in others.items() if name and name not in of_labels}
    listing = Listing([paths[row] for row in kept], labels, metadata=metadata, notes=tuple(notes))
    if grouping := group_column(table.header, options.together, path):
        cells = table.texts(grouping)
        keys = group_keys([cells[rows[row]] for row in kept])
        return replace(listing, group_column=grouping, groups=keys)
    return listing


def _json_record(path: Path, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path}, line {number}, is not valid JSON. Correct that line.") from error
    if not isinstance(record, dict):
        raise UserError(f"{path}, line {number}, is not a JSON object. Put one on each line.")
    return record


def _table_from_records(path: Path, records: dict[int, dict[str, Any]]) -> Table:
    """Build a table from dicts, which are keyed by line number."""
    header = tuple(dict.fromkeys(key for record in records.values() for key in record))
    if not 0 < len(header) * len(records) <= MAX_CELLS:
        raise UserError(f"{path} is empty, or past the limit of {MAX_CELLS:,} cells.")
    columns = {key: _column_texts([each.get(key) for each in records.values()]) for key in header}
    return Table(str(path), pa.table(columns), lines=list(records))


def _column_texts(values: list[Any]) -> list[str]:
    """Convert a column to text. One-element lists and one-hot lists become plain labels."""
    if all(isinstance(each, list) and len(each) == len(values[0]) for each in values):
        if len(values[0]) == 1:
            values = [each[0] for each in values]
        elif all(each.count(1) == 1 == len(each) - each.count(0) for each in values):
            values = [each.index(1) for each in values]
    return list(map(cell_text, values))


def _path_column(table: Table) -> str:
    named = table.find(*_PATH_HEADINGS)
    with_images = [
        name
        for name, cells in zip(table.header, table.data.columns, strict=True)
        if any(map(_is_image_name, cells[:100].to_pylist()))
    ]
    found = [name for name in named if name in with_images] or with_images or named
    found = found or table.find(*_ID_HEADINGS, "1")[:1]
    if len(found) == 1 or (found and heading(found[0]) == "path"):
        return found[0]
    raise UserError(
        f"Cannot tell which column of {table.where} holds the paths: "
        f"{comma_list(found or table.header, 20)}. Choose one with ::column=NAME."
    )


def _label_column(table: Table, others: Collection[str]) -> str | None:
    found = table.find(*LABEL_HEADINGS) or table.find("choice", "choices")
    if not found and table.find("annotation_id") and table.find("annotator"):
        # Label Studio names the column after the project's control tag, which may be anything.
        tags = set(others) - set(table.find(*_LABEL_STUDIO_COLUMNS))
        return tags.pop() if len(tags) == 1 else None
    if len(found) > 1 and heading(found[0]) != "label":
        raise UserError(
            f"Several columns of {table.where} could hold the labels: {comma_list(found)}. "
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
            f"{table.where} mixes the splits {comma_list(splits)}. "
            "Choose one with ::split=NAME, or add ::split=all."
        )
    if split is not None and split.lower() not in splits:
        raise unknown(f"split of {table.where}:", split, splits)
    return [row for row, cell in enumerate(cells) if split is None or cell == split.lower()]


# Exports of annotation tools


def _local_paths(names: Sequence[str], root: Path) -> list[str]:
    """Replace Label Studio's server paths and storage URLs by the matching files under `root`."""
    matches = filter(None, map(_SERVER_PATH.fullmatch, names))
    on_server = {match[0]: match for match in matches if not find_file(root, match[0])}
    if not on_server:
        return list(names)
    files = defaultdict(list)
    for path in walk(root):
        files[_as_uploaded(path)].append(path)
    local: dict[str, str] = {}
    owners: dict[str, str] = {}
    for name, match in on_server.items():
        stated = unquote(match[match.lastgroup or 0])
        base = _as_uploaded(stated)
        if match["upload"]:  # an upload loses its folder, and gains a random prefix
            found = files[base] or files[re.sub("^[0-9a-f]{8}-", "", base)]
        else:
            found = [each for each in files[base] if _is_path_suffix(each, stated)]
        if len(found) > 1:
            raise UserError(
                f"{name} fits {comma_list(sorted(found))} in {root}. Add ::root=FOLDER with a "
                "folder that holds only one of them."
            )
        if found and owners.setdefault(found[0], name) != name:
            raise UserError(
                f"Both {owners[found[0]]} and {name} fit {root / found[0]}. Add ::root=FOLDER with "
                "the images as the labelling tool stores them."
            )
        local[name] = found[0] if found else name
    return [local.get(name, name) for name in names]


def _as_uploaded(path: str) -> str:
    """A file's name after Label Studio's upload form has sanitised it."""
    name = unicodedata.normalize("NFC", path.rpartition("/")[2])
    return re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _is_path_suffix(one: str, other: str) -> bool:
    one, other = (unicodedata.normalize("NFC", f"/{each}") for each in (one, other))
    return one.endswith(other) or other.endswith(one)


def _parse_label_cells(cells: Sequence[str], where: str) -> LabelTexts:
    """Read a column of labels, whose cells may be JSON such as `{"choices": ["cat"]}`."""
    chosen: dict[str, str] = {}
    for cell in dict.fromkeys(cells):
        if not cell.startswith(("{", "[")):
            continue
        try:
            classes = sorted(set(_classes_in(json.loads(cell))))
        except (ValueError, RecursionError):
            continue  # a name in brackets
        if len(classes) > 1:
            return _several_labels_error(where, "one image", classes)
        chosen[cell] = "".join(classes)
    return LabelTexts([chosen.get(cell, cell) for cell in cells])


def _several_labels_error(where: str, image: str, labels: Iterable[str]) -> LabelTexts:
    return LabelTexts(
        error=f"{where} gives {image} several labels: {comma_list(sorted(labels))}. Keep one for "
        "each image, or add ::labels=none."
    )


def _classes_in(value: Any) -> list[str]:
    if isinstance(value, list) and len(value) > 1 and all(each in (0, 1) for each in value):
        return [str(index) for index, flag in enumerate(value) if flag]
    if isinstance(value, list):
        return [name for each in value for name in _classes_in(each)]
    if not isinstance(value, dict):
        return [] if value is None else [str(value)]
    if "taxonomy" in value:
        return [str(path[-1]) for path in value["taxonomy"] if isinstance(path, list) and path]
    # Regions have their classes under `rectanglelabels`, `polygonlabels` and so on.
    return _classes_in([value[key] for key in value if key.endswith(("choices", "labels"))])


def _merge_annotations(
    paths: Sequence[str], labels: LabelTexts, where: str
) -> tuple[list[int], LabelTexts]:
    """Return the first row of each image, and its label. All its rows must agree on the label."""
    rows = defaultdict(list)
    for row, path in enumerate(paths):
        rows[path].append(row)
    firsts = [own[0] for own in rows.values()]
    if labels.texts is None:
        return firsts, labels
    given = {path: {labels.texts[row] for row in own} - {""} for path, own in rows.items()}
    for path, texts in given.items():
        if len(texts) > 1:
            return firsts, _several_labels_error(where, path, texts)
    return firsts, replace(labels, texts=["".join(each) for each in given.values()])


MANIFEST = Format(
    "a manifest",
    _open_listing,
    (".csv", ".tsv", ".jsonl"),
    options=("root", "split", "column", "label-column"),
    # OpenOOD's lists all come in one archive, so a list does not prove that its images exist.
    check_files=_open_listing,
)


LIST_FILE = replace(MANIFEST, description="a list file", suffixes=(".txt", ".lst", ".list"))
