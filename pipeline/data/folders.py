"""Folders: which files count, in which order, and with which labels."""

import errno
import os
from collections.abc import Iterator
from pathlib import Path

from pipeline.data.catalog import Catalog
from pipeline.data.encoded import ImageFiles
from pipeline.data.kinds import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from pipeline.data.labels import Labelling, labels_from_names
from pipeline.data.options import Options
from store.errors import UserError, listed

_MEDIA = {
    **dict.fromkeys(IMAGE_SUFFIXES, "images"),
    **dict.fromkeys(VIDEO_SUFFIXES, "videos"),
    ".parquet": "parquet",
}
_LITTER = {"__macosx", "__pycache__", "@eadir", "$recycle.bin", "system volume information"}
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing"}


def open_folder(folder: Path, options: Options, skip_unreadable: bool) -> Catalog:
    """The images, video frames or Parquet rows under a folder, sorted by relative path."""
    found: dict[str, list[str]] = {}
    for path in sorted(_walk(folder)):
        if media := _MEDIA.get(f".{path.rpartition('.')[2].lower()}" if "." in path else ""):
            found.setdefault(media, []).append(path)
    media = _choose_media(folder, found, options)
    paths = found[media]
    catalog = ImageFiles(folder, paths)
    catalog.labels, catalog.classes = _labels(folder, paths, options)
    return catalog


def _choose_media(folder: Path, found: dict[str, list[str]], options: Options) -> str:
    # A Parquet file among pictures is their metadata, as in the Hugging Face hub's image folders.
    present = [media for media in ("images", "videos") if media in found] or list(found)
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
        ("every", options.every, "videos"),
        ("split", options.split, "parquet"),
        ("column", options.column, "parquet"),
        ("label-column", options.label_column, "parquet"),
    ):
        if value is not None and media != needs:
            raise UserError(f"{name}= is for {needs}, but {folder} holds {media}. Drop it.")
    return media


def _labels(folder: Path, paths: list[str], options: Options) -> Labelling:
    """The first level of subfolders names the classes. A file outside them has no label."""
    if options.labels is not None:
        return None, None
    labels, classes = labels_from_names([p.partition("/")[0] if "/" in p else "" for p in paths])
    # "train" alone is also a vehicle, so one such name among other classes proves nothing.
    splits = [name for name in classes or () if name.lower() in _SPLITS]
    if len(splits) > 1:
        raise UserError(
            f"The subfolders of {folder} are splits ({listed(splits)}), not classes. Give one of "
            f"them, such as {folder / splits[0]}, or add ::labels=none to take every image."
        )
    return labels, classes


def _walk(top: Path) -> Iterator[str]:
    """The relative path of every visible file. Links are followed unless they lead back up."""
    pending = [("", (Path(os.path.realpath(top)),))]
    while pending:
        prefix, trail = pending.pop()
        try:
            with os.scandir(trail[-1]) as scan:
                entries = list(scan)
        except OSError as error:
            raise UserError(
                f"Cannot list {top / prefix}: {error.strerror}. Check its permissions."
            ) from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name.lower() in _LITTER:
                continue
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
