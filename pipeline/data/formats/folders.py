"""Folders: which files count, in which order, and with which labels."""

import re
from dataclasses import replace
from pathlib import Path

from pipeline.data.catalog import Catalog
from pipeline.data.class_folders import is_export_folder, wrapper_depth
from pipeline.data.formats.encoded import ImageFiles
from pipeline.data.formats.folder_files import image_files, walk
from pipeline.data.formats.folder_metadata import apply_metadata
from pipeline.data.formats.masks import find_masks
from pipeline.data.formats.video import VideoFrames
from pipeline.data.labels import Labelling, labels_from_names
from pipeline.data.metadata import level_of, of_subfolders
from pipeline.data.options import Options
from pipeline.data.source import ClassFolder
from pipeline.data.source_types import IMAGE_SUFFIXES, suffix_of
from store.errors import UserError, counted, listed
from store.stats.groups import VIDEO_SUFFIXES

_OTHER_MEDIA = {**dict.fromkeys(VIDEO_SUFFIXES, "videos"), ".parquet": "parquet", ".arrow": "arrow"}
_TABULAR = ("parquet", "arrow")


def open_folder(folder: Path, options: Options) -> Catalog:
    """The images, video frames or Parquet or Arrow rows under a folder, sorted by relative path."""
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
        from pipeline.data.formats.parquet import ParquetImages, shards_of_split

        return ParquetImages(folder, shards_of_split(folder, paths, options.split), options)
    if media == "images" and not options.keep_masks and (masks := find_masks(folder, paths)):
        paths = [path for path in paths if path not in masks]
        notes.append(
            f"Left out {counted(len(masks), 'file')} of {folder} (masks or thumbnails): "
            f"{listed(sorted(masks), 3)}. To keep them, add ::keep-masks=yes."
        )
    level = level_of(options.label_column)
    depth = wrapper_depth(paths) if level is None else level
    labels, classes = _labels(paths, entries, depth)
    if labels is None and level is not None:
        raise UserError(f"{folder} has no subfolders at level {level + 1}. Drop label-column=.")
    catalog: Catalog
    if media == "videos":
        catalog = VideoFrames(folder, paths, options.every, options.range)
        labels = None if labels is None else labels[catalog.videos]
        catalog.metadata = of_subfolders([paths[video] for video in catalog.videos])
    else:
        catalog = ImageFiles(folder, paths, stated=options.range)
        catalog.metadata = of_subfolders(paths)
    catalog.labels, catalog.classes = labels, classes
    catalog.notes += tuple(notes)
    if level is None:
        catalog.class_folder = ClassFolder(folder.joinpath(*paths[0].split("/")[:depth]), depth)
    else:  # a metadata file may still give groups, but no labels
        options = replace(options, labels="none", label_column=None)
    if media == "images":
        apply_metadata(catalog, folder, paths, entries, options)
    return catalog


def mixes_media(folder: Path) -> bool:
    """Whether a folder holds both images and videos."""
    suffixes = set(map(suffix_of, walk(folder)))
    return bool(suffixes & IMAGE_SUFFIXES and suffixes & VIDEO_SUFFIXES)


def _saved_shards(folder: Path, paths: list[str]) -> list[str]:
    """Arrow files less those that `map` and `filter` cache beside them. Each must be there."""
    kept = [path for path in paths if not Path(path).name.startswith("cache-")] or paths
    for path in kept:
        if match := re.fullmatch(r"(.*)-[0-9]{5}-of-([0-9]{5})\.arrow", path):
            for number in range(int(match[2])):
                if (other := f"{match[1]}-{number:05}-of-{match[2]}.arrow") not in kept:
                    raise UserError(f"{folder} lacks {other}. Copy or save the data set again.")
    return kept


def _choose_media(folder: Path, found: dict[str, list[str]], options: Options) -> str:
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
    column = options.label_column if level_of(options.label_column) is None else None
    for name, value, needs in (
        ("every", options.every, ("videos",)),
        ("split", options.split, _TABULAR),
        ("column", options.column, (*_TABULAR, "images")),
        ("label-column", column, (*_TABULAR, "images")),
    ):
        if value is not None and media not in needs:
            raise UserError(f"{name}= is for {needs[0]}, but {folder} holds {media}. Drop it.")
    return media


def _labels(paths: list[str], entries: list[str], depth: int) -> Labelling:
    """The subfolders at one depth name the classes. A file outside them has no label."""
    names = [_folder_at(path, depth) for path in paths]
    if not any(names):
        return None, None
    # An empty class folder keeps its place, or every later class would move down by one.
    empty = [each for each in entries if each.endswith("/") and each.count("/") == depth + 1]
    unused = [name for each in empty if not is_export_folder(name := _folder_at(each, depth))]
    labels, classes = labels_from_names(names + unused)
    return None if labels is None else labels[: len(paths)], classes


def _folder_at(path: str, depth: int) -> str:
    parts = path.split("/", depth + 1)
    return parts[depth] if len(parts) > depth + 1 else ""
