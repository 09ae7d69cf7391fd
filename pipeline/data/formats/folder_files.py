"""List the files under a folder, and tell which of them are images."""

import errno
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from pipeline.data.formats.encoded import find_file
from pipeline.data.source_types import IMAGE_SUFFIXES, suffix_of, unreadable_format
from store.errors import UserError, counted, listed

_LITTER = {
    *("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"),
    "system volume information",
}
_NEVER_IMAGES = re.compile(r"\.(txt|xml|jsonl?|csv|tsv|ya?ml|md|html|np[yz]|mat|pt|py|xmp|cat)")
"""Sidecar files, of which there may be one for each image. They are not opened."""

_DRAWINGS = (".svg", ".svgz", ".eps", ".ico")
_BACKUPS = re.compile(r"\.(thm|bak|old|orig|tmp|part|crdownload|.*~)")
_SIGNATURE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0|"
    rb"....ftyp(hei[cx]|mif1|avif)|\0\0\0\x0cjP  |.{128}DICM",
    re.DOTALL,
)


def walk(top: Path) -> Iterator[str]:
    """Every visible file, and `folder/` if it is empty. Links that lead back up are ignored."""
    # Each folder comes with its real path, and those of the folders whose links led to it.
    pending: list[tuple[str, str, tuple[str, ...]]] = [("", os.path.realpath(top), ())]
    while pending:
        prefix, real, trail = pending.pop()
        entries = _entries(real, top, prefix)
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
            elif not entry.is_symlink():
                pending.append((f"{prefix}{entry.name}/", entry.path, trail))
            else:
                target = os.path.realpath(entry.path)
                if not any(Path(visited).is_relative_to(target) for visited in (*trail, real)):
                    pending.append((f"{prefix}{entry.name}/", target, (*trail, real)))


def _entries(real: str, top: Path, prefix: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(real) as scan:
            return [e for e in scan if not e.name.startswith(".") and e.name.lower() not in _LITTER]
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise UserError(
                f"{top / prefix.partition('/')[0]} is nested {prefix.count('/'):,} folders deep, "
                "past the system's limit on the length of a path. Move the images further up."
            ) from error
        raise UserError(
            f"Cannot list {top / prefix}: {error.strerror}. Check its permissions."
        ) from error


def image_files(folder: Path, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """The files that are images by suffix or by content, and notes on those that are left out.

    Images in a format that cannot be read are kept, to be refused by name, unless a readable one
    has the same name, as when a camera saves RAW and JPEG.
    """
    images, not_photos = [], []
    for path in files:
        suffix = suffix_of(path)
        if suffix in _DRAWINGS:
            not_photos.append(path)
        elif suffix in IMAGE_SUFFIXES:
            images.append(path)
        elif not _NEVER_IMAGES.fullmatch(suffix) and _starts_as_image(folder, path):
            (not_photos if _BACKUPS.fullmatch(suffix) else images).append(path)
    twins = set(filter(unreadable_format, images))
    if twins:
        readable = {_stem(path) for path in images if path not in twins}
        twins = {path for path in twins if _stem(path) in readable}
    notes = [
        f"Left out {counted(len(paths), 'file')} of {folder} ({what}): {listed(sorted(paths), 3)}."
        for paths, what in (
            (not_photos, "vector drawings, icons or backups"),
            (twins, "unreadable, beside a readable image of the same name"),
        )
        if paths
    ]
    return [path for path in images if path not in twins], notes


def _stem(path: str) -> str:
    return path[: len(path) - len(suffix_of(path))]


def _starts_as_image(folder: Path, name: str) -> bool:
    if (path := find_file(folder, name)) is None:
        return False
    try:
        with path.open("rb") as file:
            return _SIGNATURE.match(file.read(132)) is not None
    except OSError:
        return False
