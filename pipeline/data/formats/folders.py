"""Folders: which files count, in which order, and with which labels."""

import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from pipeline.data.catalog import Catalog
from pipeline.data.formats.encoded import ImageFiles
from pipeline.data.formats.folder_metadata import apply_metadata
from pipeline.data.formats.video import VideoFrames
from pipeline.data.labels import Labelling, labels_from_names
from pipeline.data.metadata import of_subfolders
from pipeline.data.options import Options
from pipeline.data.source_types import IMAGE_SUFFIXES
from store.errors import UserError
from store.stats.groups import VIDEO_SUFFIXES

_MEDIA = {
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
    **dict.fromkeys(VIDEO_SUFFIXES, "videos"),
    ".parquet": "parquet",
    ".arrow": "arrow",
}
_TABULAR = ("parquet", "arrow")
_LITTER = {
    "thumbs.db",
    "desktop.ini",
    "__macosx",
    "__pycache__",
    "@eadir",
    "$recycle.bin",
    "system volume information",
}


def open_folder(folder: Path, options: Options) -> Catalog:
    """The images, video frames or Parquet or Arrow rows under a folder, sorted by relative path."""
    found: dict[str, list[str]] = {}
    entries = sorted(_walk(folder))
    for path in entries:
        if media := _MEDIA.get(f".{path.rpartition('.')[2].lower()}" if "." in path else ""):
            found.setdefault(media, []).append(path)
    media = _choose_media(folder, found, options)
    paths = found[media]
    if media == "arrow":
        paths = _saved_shards(folder, paths)
    if media in _TABULAR:
        from pipeline.data.formats.parquet import ParquetImages, shards_of_split

        return ParquetImages(folder, shards_of_split(folder, paths, options.split), options)
    empty = [entry for entry in entries if entry.endswith("/") and entry.count("/") == 1]
    labels, classes = _labels(paths, empty) if options.labels is None else (None, None)
    catalog: Catalog
    if media == "videos":
        catalog = VideoFrames(folder, paths, options.every, options.range)
        labels = None if labels is None else labels[catalog.videos]
        catalog.metadata = of_subfolders([paths[video] for video in catalog.videos])
    else:
        catalog = ImageFiles(folder, paths, stated=options.range)
        catalog.metadata = of_subfolders(paths)
    catalog.labels, catalog.classes = labels, classes
    if media == "images":
        apply_metadata(catalog, folder, paths, entries, options)
    return catalog


def mixes_media(folder: Path) -> bool:
    """Whether a folder holds both images and videos."""
    return {"images", "videos"} <= {_MEDIA.get(Path(path).suffix.lower()) for path in _walk(folder)}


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
    present = [media for media in found if media not in _TABULAR]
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
            "give the file itself."
        )
    for name, value, needs in (
        ("every", options.every, ("videos",)),
        ("split", options.split, _TABULAR),
        ("column", options.column, (*_TABULAR, "images")),
        ("label-column", options.label_column, (*_TABULAR, "images")),
    ):
        if value is not None and media not in needs:
            raise UserError(f"{name}= is for {needs[0]}, but {folder} holds {media}. Drop it.")
    return media


def _labels(paths: list[str], empty: list[str]) -> Labelling:
    """The first level of subfolders names the classes. A file outside them has no label."""
    if not any("/" in path for path in paths):
        return None, None
    # An empty class folder keeps its place, or every later class would move down by one.
    names = [path.partition("/")[0] if "/" in path else "" for path in paths + empty]
    labels, classes = labels_from_names(names)
    return None if labels is None else labels[: len(paths)], classes


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def _walk(top: Path) -> Iterator[str]:
    """Every visible file, and `folder/` if it is empty. Links that lead back up are ignored."""
    pending: list[tuple[str, tuple[Path, ...]]] = [("", (Path(os.path.realpath(top)),))]
    while pending:
        prefix, trail = pending.pop()
        try:
            with os.scandir(trail[-1]) as scan:
                entries = [entry for entry in scan if not _is_litter(entry.name)]
        except OSError as error:
            raise UserError(
                f"Cannot list {top / prefix}: {error.strerror}. Check its permissions."
            ) from error
        if not entries:
            yield prefix
        for entry in entries:
            try:
                is_folder = entry.is_dir()
            except OSError as error:
                if error.errno == errno.ELOOP:
                    continue
                is_folder = False  # reading it will name the cause
            if not is_folder:
                yield prefix + entry.name
                continue
            real = Path(os.path.realpath(entry.path))
            if not any(visited.is_relative_to(real) for visited in trail):
                pending.append((f"{prefix}{entry.name}/", (*trail, real)))
