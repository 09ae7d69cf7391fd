"""Folders of images, videos or Parquet shards, labelled by subfolders or a metadata file."""

import posixpath
import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pipeline.data.classes import (
    folder_key,
    folder_level,
    is_non_class_name,
    split_names,
    subfolder_metadata,
    wrapper_depth,
)
from pipeline.data.formats import Format
from pipeline.data.formats.images import ImageFiles
from pipeline.data.formats.manifests import read_listing
from pipeline.data.formats.parquet import ParquetImages, shards_of_split
from pipeline.data.formats.video import VideoFrames
from pipeline.data.labels import Labelling, LabelTexts, labels_from_names
from pipeline.data.options import Options
from pipeline.data.source import ClassFolder, Source
from pipeline.runtime.decoding import IMAGE_SUFFIXES, suffix_of
from pipeline.runtime.files import METADATA_FILE, image_files, walk
from pipeline.runtime.masks import without_masks
from store.errors import UserError, comma_list, plural
from store.records import NO_LABEL
from store.stats.groups import FOLDER, NONE, VIDEO, VIDEO_SUFFIXES

_OTHER_MEDIA = {**dict.fromkeys(VIDEO_SUFFIXES, "videos"), ".parquet": "parquet", ".arrow": "arrow"}
_TABULAR = ("parquet", "arrow")
_TABLES = (".csv", ".tsv", ".jsonl", ".txt")
_MAX_TABLES_TRIED = 8


def open_folder(folder: Path, options: Options) -> Source:
    """List the images, video frames or table rows under a folder, sorted by relative path."""
    entries = sorted(walk(folder))
    found: dict[str, list[str]] = {}
    for path in entries:
        found.setdefault(_OTHER_MEDIA.get(suffix_of(path), "images"), []).append(path)
    found["images"], notes = image_files(folder, found.get("images", []))
    media = _choose_media(folder, {name: files for name, files in found.items() if files}, options)
    paths = found[media]
    if media == "arrow":
        paths = _saved_shards(folder, paths)
    if media in _TABULAR:
        return ParquetImages(folder, shards_of_split(folder, paths, options.split), options)
    if media == "images" and not options.keep_masks:
        paths, left_out = without_masks(folder, paths)
        notes += left_out
    level = folder_level(options.label_column)
    depth = wrapper_depth(paths) if level is None else level
    labels, classes = _subfolder_labels(paths, entries, depth)
    if labels is None and level is not None:
        raise UserError(f"{folder} has no subfolders at level {level + 1}. Drop label-column=.")
    source: Source
    if media == "videos":
        source = VideoFrames(folder, paths, options.every, options.range)
        labels = None if labels is None else labels[source.videos]
        source.metadata = subfolder_metadata([paths[video] for video in source.videos])
    else:
        source = ImageFiles(folder, paths, stated=options.range)
        source.metadata = subfolder_metadata(paths)
    source.labels, source.classes = labels, classes
    source.notes += tuple(notes)
    if level is None:
        source.class_folder = ClassFolder(folder.joinpath(*paths[0].split("/")[:depth]), depth)
    else:  # a metadata file may still give groups, but no labels
        options = replace(options, labels="none", label_column=None)
    if media == "images":
        _apply_metadata_files(source, folder, paths, entries, options)
    return source


def mixes_media(folder: Path) -> bool:
    """Whether a folder holds both images and videos."""
    suffixes = set(map(suffix_of, walk(folder)))
    return bool(suffixes & IMAGE_SUFFIXES and suffixes & VIDEO_SUFFIXES)


def _saved_shards(folder: Path, paths: list[str]) -> list[str]:
    """Drop the cache files of Hugging Face's `map` and `filter`. Raise if a shard is missing."""
    kept = [path for path in paths if not Path(path).name.startswith("cache-")] or paths
    for path in kept:
        if match := re.fullmatch(r"(.*)-[0-9]{5}-of-([0-9]{5})\.arrow", path):
            for number in range(int(match[2])):
                if (other := f"{match[1]}-{number:05}-of-{match[2]}.arrow") not in kept:
                    raise UserError(f"{folder} lacks {other}. Copy or save the data set again.")
    return kept


def _choose_media(folder: Path, found: dict[str, list[str]], options: Options) -> str:
    """Decide whether a folder is read as images, videos, Parquet or Arrow."""
    # A Parquet file among pictures is their metadata, as in the Hugging Face hub's image folders.
    present: list[str] = [media for media in ("images", "videos") if media in found]
    present = present or [media for media in _TABULAR if media in found][:1]
    if options.media is None and len(present) > 1:
        raise UserError(
            f"{folder} holds both images ({found['images'][0]}) and videos "
            f"({found['videos'][0]}). Choose with ::media=images or ::media=videos."
        )
    media = options.media or next(iter(present), "images or videos")
    if media not in found:
        raise UserError(
            f"{folder} holds no {media}. Check the path; for an array, a list or a manifest, "
            "give the file itself. Convert drawings and documents to PNG or JPEG."
        )
    column = options.label_column if folder_level(options.label_column) is None else None
    for name, value, needs in (
        ("every", options.every, ("videos",)),
        ("split", options.split, _TABULAR),
        ("column", options.column, (*_TABULAR, "images")),
        ("label-column", column, (*_TABULAR, "images")),
    ):
        if value is not None and media not in needs:
            raise UserError(f"{name}= is for {needs[0]}, but {folder} holds {media}. Drop it.")
    return media


def _subfolder_labels(paths: list[str], entries: list[str], depth: int) -> Labelling:
    """Label each path by its subfolder at `depth`. A file above that depth has no label."""
    names = [_folder_at(path, depth) for path in paths]
    if not any(names):
        return None, None
    # An empty class folder keeps its place, or every later class would move down by one.
    empty = [each for each in entries if each.endswith("/") and each.count("/") == depth + 1]
    unused = [name for each in empty if not is_non_class_name(name := _folder_at(each, depth))]
    labels, classes = labels_from_names(names + unused)
    return None if labels is None else labels[: len(paths)], classes


def _folder_at(path: str, depth: int) -> str:
    parts = path.split("/", depth + 1)
    return parts[depth] if len(parts) > depth + 1 else ""


# Metadata files


def _apply_metadata_files(
    source: Source, folder: Path, paths: list[str], entries: list[str], options: Options
) -> None:
    """Add labels and groups from files such as `metadata.csv`, as Hugging Face uses them.

    If the class subfolders give other labels, the user has to choose.
    """
    files = [entry for entry in entries if METADATA_FILE.fullmatch(entry)]
    asked = options.column or options.label_column
    has_classes = len(source.classes or ()) > 1
    if not files:
        if asked:
            name = "column" if options.column else "label-column"
            raise UserError(
                f"{name}= is for parquet or a metadata file, but {folder} holds only images. "
                "Drop it."
            )
        if options.labels is None and not has_classes:
            source.label_notes = tuple(_unused_table_notes(folder, paths, entries))[:1]
        return
    where = folder / files[0]
    try:
        found = _read_metadata_files(source, folder, paths, files, options)
        labels, classes = found.labelling(where)
    except UserError as error:
        if asked or options.together not in (None, VIDEO, FOLDER, NONE):
            raise
        # The file may hold the labels, or groups such as patients.
        source.label_error = f"{error} Or move {where} out of the folder."
        return
    if asked or not has_classes:
        source.label_notes, source.label_error = found.notes, found.error
        if labels is not None:
            source.labels, source.classes, source.class_folder = labels, classes, None
            source.labels_file = None if asked else str(where)
    elif labels is not None and source.class_folder and _labels_disagree(source, found):
        source.label_error = (
            f"The subfolders of {folder} and {files[0]} give different labels. Choose with "
            f"::label-column={folder_key(source.class_folder.depth)} for the subfolders, or "
            f"::label-column={found.column} for the table."
        )


def _normalised_path(path: str) -> str:
    return unicodedata.normalize("NFC", posixpath.normpath(path))


def _read_metadata_files(
    source: Source, folder: Path, paths: list[str], files: list[str], options: Options
) -> LabelTexts:
    """Return the labels that `files` give to `paths`, and add other columns to the source."""
    texts: dict[str, str] = {}
    groups: dict[str, str | None] = {}
    others: dict[str, dict[str, str]] = {}
    classes, notes, column = set[tuple[str, ...] | None](), list[str](), None
    error = None
    for file in files:
        path = folder / file
        listing = read_listing(path, path.parent, options, every_split=True)
        keys = [
            _normalised_path(posixpath.join(posixpath.dirname(file), each))
            for each in listing.paths
        ]
        notes += listing.labels.notes
        column = column or listing.labels.column
        error = error or listing.labels.error
        for name, cells in listing.metadata.items():
            others.setdefault(name, {}).update(zip(keys, cells, strict=True))
        if listing.groups is not None:
            groups |= zip(keys, listing.groups, strict=True)
            source.group_column = listing.group_column
        if listing.labels.texts is not None:
            classes.add(listing.labels.classes)
            for key, text in zip(keys, listing.labels.texts, strict=True):
                if texts.setdefault(key, text) != text:
                    raise UserError(f"{path} gives {key} two labels. Keep one.")
    keys = [_normalised_path(path) for path in paths]
    columns = {name: [cells.get(key, "") for key in keys] for name, cells in others.items()}
    source.metadata = {**source.metadata, **columns}
    if groups:
        source.group_keys = [groups.get(key) for key in keys]
    if error or not texts:
        return LabelTexts(notes=tuple(notes), error=error)
    if unlisted := [key for key in keys if key not in texts]:
        notes.append(
            f"{folder / files[0]} has no row for {plural(len(unlisted), 'image')}, which have no "
            f"label: {comma_list(unlisted)}."
        )
    if absent := sorted(set(texts) - set(keys)):
        notes.append(
            f"{folder / files[0]} names {plural(len(absent), 'image')} that the folder lacks: "
            f"{comma_list(absent)}."
        )
    order = classes.pop() if len(classes) == 1 else None
    return LabelTexts([texts.get(key, "") for key in keys], order, tuple(notes), column=column)


def _labels_disagree(source: Source, found: LabelTexts) -> bool:
    """Whether the table and the class subfolders assign the images to different classes."""
    classes = source.classes or ()
    if split_names(classes):
        return False  # split folders such as train/ and test/ raise later, if labels are used
    folders = np.asarray(source.labels).tolist()
    pairs = {
        (classes[label] if label != NO_LABEL else "", text)
        for label, text in zip(folders, found.texts or (), strict=True)
        if text
    }
    one_to_one = len(pairs) == len({name for name, _ in pairs}) == len({text for _, text in pairs})
    return not one_to_one or any(name != text and text in classes for name, text in pairs)


def _unused_table_notes(folder: Path, paths: list[str], entries: list[str]) -> Iterator[str]:
    """Yield a note for each table in or beside the folder that seems to label its images."""
    tables = [folder / entry for entry in entries if entry.lower().endswith(_TABLES)][
        :_MAX_TABLES_TRIED
    ]
    stems = (folder.name, f"{folder.name}_labels", "labels", "metadata")
    beside = (folder.parent / f"{stem}{suffix}" for stem in stems for suffix in _TABLES[:3])
    known = set(map(_normalised_path, paths))
    for table in [*tables, *beside]:
        with suppress(UserError, OSError):
            if not table.is_file():
                continue
            listing = read_listing(table, folder, Options(), every_split=True)
            has_labels = any(listing.labels.texts or ()) or listing.labels.notes
            if has_labels and not known.isdisjoint(map(_normalised_path, listing.paths)):
                yield (
                    f"{table} seems to hold the labels of {folder}, which is read without them. "
                    f"To use them, give {table}::root={folder} as the source. Else add "
                    "::labels=none."
                )


DIRECTORY = Format(
    "a folder",
    open_folder,
    options=("media", "every", "split", "column", "label-column", "keep-masks"),
)
