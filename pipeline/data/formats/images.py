"""Encoded images such as JPEG and PNG, in files or bytes, and finding them under a folder."""

import errno
import hashlib
import io
import os
import re
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from PIL.Image import Image

from pipeline.data.decoding import (
    IMAGE_SUFFIXES,
    UnreadableError,
    check_file,
    decode,
    suffix_of,
    unreadable_format,
)
from pipeline.data.formats import Format
from pipeline.data.options import Options
from pipeline.data.pixel_range import Extent, PixelRange, combine_extents
from pipeline.data.prefetching import MANY_IMAGES, prefetch_in_processes
from pipeline.data.source import Indices, Source
from store.errors import UserError, comma_list, plural
from store.wording import option

T = TypeVar("T")
_FILES_PER_JOB = 64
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


class EncodedImages(Source):
    """A source that checks, hashes and decodes encoded images. Subclasses supply the bytes."""

    def __init__(self, where: Path | str, stated: PixelRange | None) -> None:
        self._where, self._stated = where, stated
        self._extents: dict[int, Extent] = {}
        self._digests = np.zeros((len(self), 20), np.uint8)

    @abstractmethod
    def open(self, index: int) -> IO[bytes]:
        """Open one sample's encoded bytes."""

    def pictures(self, indices: Indices) -> Iterator[Image]:
        return self._decoded(indices, reduced=False)

    def previews(self, indices: Indices) -> Iterator[Image]:
        return self._decoded(indices, reduced=True)

    def _decoded(self, indices: Indices, reduced: bool) -> Iterator[Image]:
        for index in indices.tolist():
            try:
                picture = self._read(index, lambda file: decode(file, self._stated, reduced))
            except UnreadableError as error:
                raise UserError(
                    f"In {self._where}, {self.origin(index)} {error}. {skip_remedy()}"
                ) from error
            yield picture

    def check(self, indices: Indices, decode: bool) -> dict[int, str]:
        def work(some: Indices) -> list[tuple[bytes, Extent | None] | str]:
            return [self._check_one(index, decode) for index in some.tolist()]

        parts = [
            indices[start : start + _FILES_PER_JOB]
            for start in range(0, len(indices), _FILES_PER_JOB)
        ]
        found = prefetch_in_processes(work, parts, len(indices) >= MANY_IMAGES)
        reasons = {}
        for index, result in zip(indices.tolist(), chain.from_iterable(found), strict=True):
            if isinstance(result, str):
                reasons[index] = result
                continue
            self._digests[index] = np.frombuffer(result[0], np.uint8)
            if result[1] is not None:
                self._extents[index] = result[1]
        self.extent = combine_extents(self._extents.values())
        return reasons

    def _check_one(self, index: int, decode: bool) -> tuple[bytes, Extent | None] | str:
        """A file's hash and extent, or the reason why it is unreadable."""
        try:
            return self._read(index, lambda file: check_file(file, decode, self._stated))
        except UnreadableError as error:
            return str(error)

    def digest(self, indices: Indices) -> str:
        digest = hashlib.sha1(self._digests[indices].tobytes(), usedforsecurity=False)
        if self.extent and self._stated and (self.extent.needs_range or not self._stated.inherited):
            digest.update(str(self._stated).encode())
        return digest.hexdigest()

    def _read(self, index: int, use: Callable[[IO[bytes]], T]) -> T:
        try:
            file = self.open(index)
        except OSError as error:
            raise UnreadableError(f"cannot be read ({error.strerror})") from error
        with file:
            return use(file)


class ImageFiles(EncodedImages):
    """Image files, named by paths that are absolute or relative to `root`."""

    def __init__(
        self,
        root: Path,
        paths: Sequence[str],
        where: Path | str | None = None,
        stated: PixelRange | None = None,
    ) -> None:
        self._root, self._paths = root, paths
        super().__init__(where or root, stated)

    def __len__(self) -> int:
        return len(self._paths)

    def origin(self, index: int) -> str:
        return self._paths[index]

    def open(self, index: int) -> IO[bytes]:
        if kind := unreadable_format(self._paths[index]):
            raise UnreadableError(f"is {kind}, which must be converted to PNG or JPEG")
        path = find_file(self._root, self._paths[index])
        if path is None:
            exists = (self._root / self._paths[index]).exists()
            raise UnreadableError("is not a file" if exists else "is missing")
        return path.open("rb")


class ImageBytes(EncodedImages):
    """Encoded images passed from Python, as bytes or as open files."""

    def __init__(self, images: Sequence[Any], name: str, stated: PixelRange | None) -> None:
        self._name, self._contents = name, [_read_bytes(each, name) for each in images]
        super().__init__(name, stated)

    def __len__(self) -> int:
        return len(self._contents)

    def origin(self, index: int) -> str:
        return f"{self._name}[{index}]"

    def open(self, index: int) -> IO[bytes]:
        return io.BytesIO(self._contents[index])


def skip_remedy() -> str:
    """The remedy to append to a message about unreadable files."""
    skip = option("skip_unreadable", True)
    return f"Repair or remove such files, or pass {skip} to leave them out."


def _read_bytes(image: Any, name: str) -> bytes:
    """Read a whole file object from its start, and restore its position."""
    if not hasattr(image, "read"):
        return bytes(image)
    if isinstance(image, io.TextIOBase) or getattr(image, "closed", False):
        raise UserError(f"A file of {name} is closed, or open as text. Open it with the mode 'rb'.")
    if not (hasattr(image, "seekable") and image.seekable()):
        return bytes(image.read())
    place = image.tell()
    image.seek(0)
    content = bytes(image.read())
    image.seek(place)
    return content


# Finding image files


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
    images, not_photos = [], []
    for path in files:
        suffix = suffix_of(path)
        if suffix in _DRAWINGS:
            not_photos.append(path)
        elif suffix in IMAGE_SUFFIXES:
            images.append(path)
        elif not _SIDECARS.fullmatch(suffix) and _starts_as_image(folder, path):
            (not_photos if _BACKUPS.fullmatch(suffix) else images).append(path)
    duplicates = set(filter(unreadable_format, images))
    if duplicates:
        readable = {_stem(path) for path in images if path not in duplicates}
        duplicates = {path for path in duplicates if _stem(path) in readable}
    notes = [
        f"Left out {plural(len(paths), 'file')} of {folder} ({what}): "
        f"{comma_list(sorted(paths), 3)}."
        for paths, what in (
            (not_photos, "vector drawings, icons or backups"),
            (duplicates, "unreadable, beside a readable image of the same name"),
        )
        if paths
    ]
    return [path for path in images if path not in duplicates], notes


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


# A single image file as a source


def _open_image(path: Path, options: Options) -> Source:
    return ImageFiles(path.parent, [path.name], stated=options.range)


IMAGE = Format("an image file", _open_image, tuple(sorted(IMAGE_SUFFIXES)))
