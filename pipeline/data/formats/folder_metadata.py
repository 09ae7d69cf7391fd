"""Labels that lie in a table among a folder's images, as in Hugging Face's image folders."""

import posixpath
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from pipeline.data.catalog import Catalog
from pipeline.data.class_folders import split_names
from pipeline.data.formats.columns import LabelTexts
from pipeline.data.formats.listings import read_listing
from pipeline.data.metadata import folder_key
from pipeline.data.options import Options
from pipeline.data.tables.delimited import NoHeaderError
from store.errors import UserError, counted, listed
from store.records import NO_LABEL
from store.stats.groups import FOLDER, NONE, VIDEO

_METADATA = re.compile(r"(?:.*/)?metadata\.(?:csv|tsv|jsonl|parquet)", re.IGNORECASE)
_TABLES = (".csv", ".tsv", ".jsonl", ".txt")
_MOST_TRIED = 8


def apply_metadata(
    catalog: Catalog, folder: Path, paths: list[str], entries: list[str], options: Options
) -> None:
    """Give the images at `paths` the labels and groups of the metadata files among `entries`.

    If class subfolders give other labels, the user has to choose.
    """
    files = [entry for entry in entries if _METADATA.fullmatch(entry)]
    asked = options.column or options.label_column
    has_classes = len(catalog.classes or ()) > 1
    if not files:
        if asked:
            name = "column" if options.column else "label-column"
            raise UserError(
                f"{name}= is for parquet or a metadata file, but {folder} holds only images. "
                "Drop it."
            )
        if options.labels is None and not has_classes:
            catalog.label_notes = tuple(_other_tables(folder, paths, entries))[:1]
        return
    where = folder / files[0]
    try:
        found = _read(catalog, folder, paths, files, options)
        labels, classes = found.labelling(where)
    except UserError as error:
        if asked or options.together not in (None, VIDEO, FOLDER, NONE):
            raise
        if isinstance(error, NoHeaderError):
            catalog.notes += (f"{where} is not used, since it has no column of file names.",)
        else:  # it may hold the labels, or groups such as patients
            catalog.label_error = f"{error} Or move {where} out of the folder."
        return
    if asked or not has_classes:
        catalog.label_notes, catalog.label_error = found.notes, found.error
        if labels is not None:
            catalog.labels, catalog.classes, catalog.class_folder = labels, classes, None
            catalog.labels_file = None if asked else str(where)
    elif labels is not None and catalog.class_folder and _differ(catalog, found):
        catalog.label_error = (
            f"The subfolders of {folder} and {files[0]} give different labels. Choose with "
            f"::label-column={folder_key(catalog.class_folder.depth)} for the subfolders, or "
            f"::label-column={found.column} for the table."
        )


def _key(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path))


def _read(
    catalog: Catalog, folder: Path, paths: list[str], files: list[str], options: Options
) -> LabelTexts:
    """The labels that the files give the paths. Their other columns go to the catalog."""
    texts: dict[str, str] = {}
    groups: dict[str, str | None] = {}
    others: dict[str, dict[str, str]] = {}
    classes, notes, column = set[tuple[str, ...] | None](), list[str](), None
    error = None
    for file in files:
        path = folder / file
        listing = read_listing(path, path.parent, options, every_split=True)
        keys = [_key(posixpath.join(posixpath.dirname(file), each)) for each in listing.paths]
        notes += listing.labels.notes
        column = column or listing.labels.column
        error = error or listing.labels.error
        for name, cells in listing.metadata.items():
            others.setdefault(name, {}).update(zip(keys, cells, strict=True))
        if listing.groups is not None:
            groups |= zip(keys, listing.groups, strict=True)
            catalog.group_column = listing.group_column
        if listing.labels.texts is not None:
            classes.add(listing.labels.classes)
            for key, text in zip(keys, listing.labels.texts, strict=True):
                if texts.setdefault(key, text) != text:
                    raise UserError(f"{path} gives {key} two labels. Keep one.")
    keys = [_key(path) for path in paths]
    columns = {name: [cells.get(key, "") for key in keys] for name, cells in others.items()}
    catalog.metadata = {**catalog.metadata, **columns}
    if groups:
        catalog.group_keys = [groups.get(key) for key in keys]
    if error or not texts:
        return LabelTexts(notes=tuple(notes), error=error)
    if unlisted := [key for key in keys if key not in texts]:
        notes.append(
            f"{folder / files[0]} has no row for {counted(len(unlisted), 'image')}, which have no "
            f"label: {listed(unlisted)}."
        )
    if absent := sorted(set(texts) - set(keys)):
        notes.append(
            f"{folder / files[0]} names {counted(len(absent), 'image')} that the folder lacks: "
            f"{listed(absent)}."
        )
    order = classes.pop() if len(classes) == 1 else None
    return LabelTexts([texts.get(key, "") for key in keys], order, tuple(notes), column=column)


def _differ(catalog: Catalog, found: LabelTexts) -> bool:
    """Whether the table sorts the images otherwise than the class subfolders do."""
    classes = catalog.classes or ()
    if split_names(classes):
        return False  # such subfolders are refused where labels are used
    folders = np.asarray(catalog.labels).tolist()
    pairs = {
        (classes[label] if label != NO_LABEL else "", text)
        for label, text in zip(folders, found.texts or (), strict=True)
        if text
    }
    one_to_one = len(pairs) == len({name for name, _ in pairs}) == len({text for _, text in pairs})
    return not one_to_one or any(name != text and text in classes for name, text in pairs)


def _other_tables(folder: Path, paths: list[str], entries: list[str]) -> Iterator[str]:
    """A note for each table in or beside the folder that gives its images labels."""
    tables = [folder / entry for entry in entries if entry.lower().endswith(_TABLES)][:_MOST_TRIED]
    stems = (folder.name, f"{folder.name}_labels", "labels", "metadata")
    beside = (folder.parent / f"{stem}{suffix}" for stem in stems for suffix in _TABLES[:3])
    known = set(map(_key, paths))
    for table in [*tables, *beside]:
        with suppress(UserError, OSError):
            if not table.is_file():
                continue
            listing = read_listing(table, folder, Options(), every_split=True)
            has_labels = any(listing.labels.texts or ()) or listing.labels.notes
            if has_labels and not known.isdisjoint(map(_key, listing.paths)):
                yield (
                    f"{table} seems to hold the labels of {folder}, which is read without them. "
                    f"To use them, give {table}::root={folder} as the source. Else add "
                    "::labels=none."
                )
