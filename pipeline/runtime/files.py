"""Finding the image files under a folder, opening them, and reporting the unreadable ones."""

import errno
import os
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from .decoding import IMAGE_SUFFIXES, UnreadableError, suffix_of, unreadable_format
from .errors import UserError, comma_list, plural
from .wording import option

METADATA_FILE = re.compile(r"(?:.*/)?metadata\.(?:csv|tsv|jsonl|parquet)", re.IGNORECASE)
"""A table with the labels or groups of a folder's images, as Hugging Face uses it."""
HEATMAP_SUFFIX = ".heatmap.png"
_HEATMAPS = re.compile(rf"(.*/)?(key|[0-9]{{6,}}-[^/]*){re.escape(HEATMAP_SUFFIX)}", re.DOTALL)
"""The heat maps that `detect` writes, which may lie among the images."""
_SYSTEM_FILES = {
    *("thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin"),
    "system volume information",
}
_SIDECARS = re.compile(r"\.(txt|xml|jsonl?|csv|tsv|ya?ml|md|html|np[yz]|mat|pt|py|xmp|cat)")
"""Sidecar files, of which there may be one for each image. They are not opened."""
_DRAWINGS = (".svg", ".svgz", ".eps", ".ico")
_BACKUPS = re.compile(r"\.(thm|bak|old|orig|tmp|part|crdownload|.*~)")
_MAGIC_BYTES = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0|"
    rb"....ftyp(hei[cx]|mif1|avif)|\0\0\0\x0cjP  |.{128}DICM",
    re.DOTALL,
)


def find_file(root: Path, name: str) -> Path | None:
    """Find a regular file by name, trying both Unicode forms (NFC and macOS's NFD)."""
    for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        # Opening a pipe would block forever.
        if os.path.isfile(path := root / spelling):  # noqa: PTH113 (pathlib's raises on long names)
            return path
    return None


def walk(top: Path) -> Iterator[str]:
    """Yield the relative path of every visible file, and `folder/` for an empty folder.

    Symlinks are followed, unless they form a cycle.
    """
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


def image_files(folder: Path, files: Sequence[str]) -> tuple[list[str], list[str]]:
    """Select the files that are images by suffix or content. Also returns notes on the rest.

    Images in an unsupported format are kept so that they are reported, unless a readable image has
    the same name, as when a camera saves both RAW and JPEG.
    """
    images, not_photos, heatmaps = [], [], []
    for path in files:
        suffix = suffix_of(path)
        if suffix in _DRAWINGS:
            not_photos.append(path)
        elif path.endswith(HEATMAP_SUFFIX) and _HEATMAPS.fullmatch(path):
            heatmaps.append(path)
        elif suffix in IMAGE_SUFFIXES:
            images.append(path)
        elif not _SIDECARS.fullmatch(suffix) and _starts_as_image(folder, path):
            (not_photos if _BACKUPS.fullmatch(suffix) else images).append(path)
    duplicates = set(filter(unreadable_format, images))
    if duplicates:
        readable = {_stem(path) for path in images if path not in duplicates}
        duplicates = {path for path in duplicates if _stem(path) in readable}
    notes = [
        left_out_note(folder, paths, what)
        for paths, what in (
            (not_photos, "vector drawings, icons or backups"),
            (heatmaps, "heat maps that `detect` wrote"),
            (duplicates, "unreadable, beside a readable image of the same name"),
        )
        if paths
    ]
    return [path for path in images if path not in duplicates], notes


def left_out_note(folder: Path, paths: Collection[str], what: str) -> str:
    """The note on files of a folder that are not read, with `what` they are."""
    names = comma_list(sorted(paths), 3)
    return f"Left out {plural(len(paths), 'file')} of {folder} ({what}): {names}."


def _entries(real: str, top: Path, prefix: str) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(real) as scan:
            return [
                e
                for e in scan
                if not e.name.startswith(".") and e.name.lower() not in _SYSTEM_FILES
            ]
    except OSError as error:
        if error.errno == errno.ENAMETOOLONG:
            raise UserError(
                f"{top / prefix.partition('/')[0]} is nested {prefix.count('/'):,} folders deep, "
                "past the system's limit on the length of a path. Move the images further up."
            ) from error
        raise UserError(
            f"Cannot list {top / prefix}: {error.strerror}. Check its permissions."
        ) from error


def _stem(path: str) -> str:
    return path[: len(path) - len(suffix_of(path))]


def _starts_as_image(folder: Path, name: str) -> bool:
    if (path := find_file(folder, name)) is None:
        return False
    try:
        with path.open("rb") as file:
            return _MAGIC_BYTES.match(file.read(132)) is not None
    except OSError:
        return False


def open_image_file(root: Path, name: str) -> IO[bytes]:
    """Open an image file for reading, or raise `UnreadableError`."""
    if kind := unreadable_format(name):
        raise UnreadableError(f"is {kind}, which must be converted to PNG or JPEG")
    with os_errors_as_unreadable():
        if (path := find_file(root, name)) is None:
            raise UnreadableError("is not a file" if (root / name).exists() else "is missing")
        return path.open("rb")


@contextmanager
def os_errors_as_unreadable() -> Iterator[None]:
    """Convert a failure to open a file to `UnreadableError`."""
    try:
        yield
    except OSError as error:
        raise UnreadableError(f"cannot be read ({error.strerror})") from error


def refuse_unreadable(
    where: object, faults: Sequence[tuple[str, str]], readable: int, skip_unreadable: bool
) -> None:
    """Raise for `faults`, which are names and reasons, unless they may be skipped."""
    named = comma_list(f"{printable(name)} {why}" for name, why in faults)
    if not readable:
        raise UserError(f"No image of {where} can be read: {named}. Repair or replace the files.")
    if faults and not skip_unreadable:
        raise UserError(f"In {where}, {named}. {skip_remedy()}")


def skip_remedy() -> str:
    """The remedy to append to a message about unreadable files."""
    skip = option("skip_unreadable", True)
    return f"Repair or remove such files, or pass {skip} to leave them out."


def printable(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, so that it can be stored."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
