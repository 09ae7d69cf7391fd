"""List files (`path [label]` on each line) and manifests, matched to the files that they name."""

import os
import re
import unicodedata
from dataclasses import replace
from itertools import islice
from pathlib import Path

from pipeline.data.catalog import Catalog
from pipeline.data.formats.columns import LabelTexts
from pipeline.data.formats.encoded import ImageFiles, find_file
from pipeline.data.formats.manifests import (
    ID_HEADINGS,
    PATH_HEADINGS,
    Listing,
    is_image_name,
    read_manifest,
)
from pipeline.data.limits import MAX_SAMPLES
from pipeline.data.options import Options
from pipeline.data.source_types import IMAGE_SUFFIXES, NotFoundError
from pipeline.data.tables.delimited import heading
from pipeline.data.tables.text import read_lines, unquoted
from store.errors import UserError, listed

_SUFFIX = f"(?:{'|'.join(map(re.escape, sorted(IMAGE_SUFFIXES)))})"
# Paths and class names both hold spaces, so the image's suffix is what ends the path.
_ENTRY = re.compile(rf'(.+{_SUFFIX}(?:\s*")?)(?:[\s,;]+(.*))?', re.IGNORECASE)
_NUMBERED = re.compile(r"(.+?)(?:[\s,;]+(-?[0-9]+))?")
_ID_AND_NAME = re.compile(r"([^\s,;]+)[\s,;]+(.*)")
_SEVERAL = re.compile(r"[\t;,]|^-?[0-9.]+\s+[-#0-9]")
_MAX_LINE = 8192


def open_listing(path: Path, options: Options) -> Catalog:
    """The images that a list file or a manifest names, in its order."""
    root = options.root or path.parent
    listing = read_listing(path, root, options)
    first = listing.paths[0]
    if not any(find_file(root, each) for each in listing.paths):
        tried = "" if is_image_name(first) else ", with any image's extension"
        raise NotFoundError(
            root / first,
            f"None of the files in {path} exists; the first would be {root / first}{tried}. "
            "Add ::root=FOLDER with the folder in which its paths start.",
        )
    catalog = ImageFiles(root, listing.paths, path, options.range)
    catalog.labels, catalog.classes = listing.labels.labelling(path)
    catalog.label_notes, catalog.label_error = listing.labels.notes, listing.labels.error
    catalog.notes = listing.notes
    catalog.group_column, catalog.group_keys = listing.group_column, listing.groups
    catalog.metadata = listing.metadata
    return catalog


def read_listing(path: Path, root: Path, options: Options, every_split: bool = False) -> Listing:
    """A list's or a manifest's entries, with paths as the files under `root` have them."""
    files = _Files(root)
    named = [name for name in (options.column, options.label_column) if name]
    has_header = path.suffix.lower() in (".jsonl", ".parquet") or _has_header(path)
    if named and not has_header and all(map(str.isdecimal, named)):
        listing = read_manifest(path, root, options, has_header=False)
    elif has_header or named or options.split:
        options = replace(options, split="all") if every_split else options
        listing = read_manifest(path, root, options)
    else:
        listing = _read_list(path, files, options)
    return replace(listing, paths=[files.path_of(name) for name in listing.paths])


class _Files:
    """Finds the image under a folder that a name without an extension stands for."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._by_stem: dict[str, dict[str, list[str]]] = {}

    def exists(self, name: str) -> bool:
        return find_file(self._root, self.path_of(name)) is not None

    def path_of(self, typed: str) -> str:
        name = re.sub(r"^(\./)+", "", typed.replace("\\", "/"))
        if is_image_name(name) or find_file(self._root, name):
            return name
        folder, slash, stem = name.rpartition("/")
        found = self._images_in(folder + slash).get(unicodedata.normalize("NFC", stem), [stem])
        if len(found) > 1:
            raise UserError(
                f"The name {typed!r} has no extension, and fits {listed(sorted(found))} in "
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
            for name in filter(is_image_name, names):
                stem = unicodedata.normalize("NFC", name.rpartition(".")[0])
                self._by_stem[folder].setdefault(stem, []).append(name)
        return self._by_stem[folder]


def _has_header(path: Path) -> bool:
    """Whether a row above the first image names a column of paths, whatever the file's suffix."""
    of_paths, of_ids = (set(map(heading, each)) for each in (PATH_HEADINGS, ID_HEADINGS))
    names_ids = False
    for _, line in islice(read_lines(path), 50):
        cells = re.split(r"[\t;,|]", line[:_MAX_LINE])
        if any(map(is_image_name, cells)) or _ENTRY.fullmatch(line[:_MAX_LINE]):
            # Under `id,diagnosis`, the row `a.jpg,3` is a list's entry, and its label is read.
            return names_ids and (len(cells) > 2 or not is_image_name(cells[0]))
        if of_paths.intersection(map(heading, cells)):
            # `path` alone above `a.jpg 3` is a list's heading, which is skipped as a title.
            return len(cells) > 1
        names_ids = names_ids or (len(cells) > 1 and not of_ids.isdisjoint(map(heading, cells)))
    return names_ids


def _read_list(path: Path, files: _Files, options: Options) -> Listing:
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
        cells = None if image or files.exists(name) else _ID_AND_NAME.fullmatch(line)
        if cells and files.exists(unquoted(cells[1])):
            name, label = unquoted(cells[1]), cells[2]
        could_be_title = not paths and not image and not re.search(r"\.[a-zA-Z]{2,4}$", name)
        if (could_be_title or line.startswith("#")) and not files.exists(name):
            continue
        if not name:
            continue
        if options.labels is None and _SEVERAL.search(re.sub(r'^"[^"]*"$', "", label)):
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
