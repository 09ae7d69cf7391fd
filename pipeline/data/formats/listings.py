"""List files (`path [label]` on each line) and manifests (a table with a column of paths)."""

import re
from itertools import islice
from pathlib import Path, PurePosixPath

from pipeline.data.catalog import Catalog
from pipeline.data.formats.encoded import ImageFiles, find_file
from pipeline.data.labels import LABEL_HEADINGS, labels_from_texts
from pipeline.data.limits import MAX_SAMPLES
from pipeline.data.options import Options
from pipeline.data.source_types import IMAGE_SUFFIXES, NotFoundError
from pipeline.data.tables.delimited import Table, heading, read_table
from pipeline.data.tables.text import read_lines, unquoted
from store.errors import UserError, listed, unknown

_PATH_HEADINGS = (
    *("path", "filepath", "image_path", "img_path", "relative_path", "file", "filename"),
    *("image_file", "image_name", "image", "img", "source"),
)
_SUFFIX = rf"\.(?:{'|'.join(sorted(suffix[1:] for suffix in IMAGE_SUFFIXES))})"
# Paths and class names both hold spaces, so the image's suffix is what ends the path.
_ENTRY = re.compile(rf'(.+{_SUFFIX}(?:\s*")?)(?:[\s,;]+(.*))?', re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)(?:[\s,;]+(-?[0-9]+))?")
_SEVERAL = re.compile(r"[\t;,]|^-?[0-9.]+\s+[-#0-9]")
_MAX_LINE = 8192


def open_listing(path: Path, options: Options) -> Catalog:
    """The images that a list file or a manifest names, in its order."""
    root = options.root or path.parent
    if options.column or options.label_column or options.split or _has_header(path):
        paths, labels = _read_manifest(path, options)
    else:
        paths, labels = _read_list(path, root, options)
    paths = [re.sub(r"^(\./)+", "", each.replace("\\", "/")) for each in paths]
    if not any(find_file(root, each) for each in paths):
        raise NotFoundError(
            root / paths[0],
            f"None of the files in {path} exists; the first would be {root / paths[0]}. "
            "Add ::root=FOLDER with the folder in which its paths start.",
        )
    catalog = ImageFiles(root, paths, path, options.range)
    if options.labels is None:
        catalog.labels, catalog.classes = labels_from_texts(labels, str(path))
    return catalog


def _has_header(path: Path) -> bool:
    """Whether a row above the first image names a column of paths, whatever the file's suffix."""
    known = set(map(heading, _PATH_HEADINGS))
    for _, line in islice(read_lines(path), 50):
        cells = re.split(r"[\t;,|]", line[:_MAX_LINE])
        if any(map(_is_image, cells)) or _ENTRY.fullmatch(line[:_MAX_LINE]):
            break
        if known.intersection(map(heading, cells)):
            # `path` alone above `a.jpg 3` is a list's heading, which is skipped as a title.
            return len(cells) > 1
    return False


def _is_image(text: str) -> bool:
    return PurePosixPath(text.strip(' "')).suffix.lower() in IMAGE_SUFFIXES


def _read_list(path: Path, root: Path, options: Options) -> tuple[list[str], list[str]]:
    paths: list[str] = []
    labels: list[str] = []
    for number, line in read_lines(path):
        if len(line) > _MAX_LINE or number > MAX_SAMPLES:
            raise UserError(
                f"{path} is past the limit of {MAX_SAMPLES:,} lines of {_MAX_LINE} characters. "
                "Check that it is a list of images."
            )
        if line.count('"') == 2:
            line = unquoted(line)  # a spreadsheet quoted the whole line
        image = _ENTRY.fullmatch(line)
        entry = image or _NUMBERED.fullmatch(line)
        name, label = (unquoted(entry[1]), entry[2] or "") if entry else ("", "")
        could_be_title = not paths and not image and not re.search(r"\.[a-zA-Z]{2,4}$", name)
        if (could_be_title or line.startswith("#")) and not find_file(root, name):
            continue
        if not name:
            continue
        if options.labels is None and _SEVERAL.search(re.sub(r'^"[^"]*"$', "", label)):
            raise UserError(
                f"{path}, line {number}, has more than a path and a label: {line!r}. Put the "
                "headings path and label above those columns, name yours with ::column= and "
                "::label-column=, or add ::labels=none."
            )
        paths.append(name)
        labels.append(unquoted(label))
    if not paths:
        raise UserError(f"{path} names no image. Put a path on each line, then an optional label.")
    return paths, labels


def _read_manifest(path: Path, options: Options) -> tuple[list[str], list[str]]:
    named = [name for name in (options.column, options.label_column) if name]
    table = read_table(path, [*named, *_PATH_HEADINGS, *LABEL_HEADINGS])
    paths = table.texts(options.column or _path_column(table))
    if "" in paths:
        line = table.lines[paths.index("")]
        raise UserError(f"{path}, line {line}, has no path. Fill it in, or remove the row.")
    column = None if options.labels is not None else options.label_column or _label_column(table)
    labels = table.texts(column) if column else [""] * len(table)
    rows = _rows_of_split(table, options.split)
    return [paths[row] for row in rows], [labels[row] for row in rows]


def _path_column(table: Table) -> str:
    named = table.find(*_PATH_HEADINGS)
    with_images = [
        name
        for name, cells in zip(table.header, table.columns, strict=True)
        if any(map(_is_image, cells[:100]))
    ]
    found = [name for name in named if name in with_images] or with_images or named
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
