"""Samples that are encoded images, each in a file or a cell of its own."""

import hashlib
import io
import os
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from PIL.Image import Image

from pipeline.data.catalog import Catalog
from pipeline.data.decoding import UnreadableError, decode, examine
from pipeline.data.pixel_range import Extent, PixelRange, combined
from pipeline.data.prefetching import MANY_IMAGES, prefetch_in_processes
from pipeline.data.source import Indices
from pipeline.data.source_types import unreadable_format
from store.errors import UserError
from store.wording import option

T = TypeVar("T")

_JOB = 64


def skip_remedy() -> str:
    """What to do about unreadable files."""
    skip = option("skip_unreadable", True)
    return f"Mend or remove such files, or pass {skip} to leave them out."


def find_file(root: Path, name: str) -> Path | None:
    """The regular file of that name, with its accents composed (Windows) or split (macOS)."""
    for spelling in (name, *(unicodedata.normalize(form, name) for form in ("NFC", "NFD"))):
        # Opening a pipe would block for good.
        if os.path.isfile(path := root / spelling):  # noqa: PTH113 (pathlib's raises on long names)
            return path
    return None


class EncodedImages(Catalog):
    """Checks, hashes and decodes images, wherever their bytes lie."""

    def __init__(self, where: Path | str, stated: PixelRange | None) -> None:
        self._where, self._stated = where, stated
        self._extents: dict[int, Extent] = {}
        self._digests = np.zeros((len(self), 20), np.uint8)

    @abstractmethod
    def open(self, index: int) -> IO[bytes]:
        """One sample's encoded bytes."""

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
            return [self._examined(index, decode) for index in some.tolist()]

        parts = [indices[start : start + _JOB] for start in range(0, len(indices), _JOB)]
        found = prefetch_in_processes(work, parts, len(indices) >= MANY_IMAGES)
        reasons = {}
        for index, result in zip(indices.tolist(), chain.from_iterable(found), strict=True):
            if isinstance(result, str):
                reasons[index] = result
                continue
            self._digests[index] = np.frombuffer(result[0], np.uint8)
            if result[1] is not None:
                self._extents[index] = result[1]
        self.extent = combined(self._extents.values())
        return reasons

    def _examined(self, index: int, decode: bool) -> tuple[bytes, Extent | None] | str:
        """A file's digest and extent, or else its fault."""
        try:
            return self._read(index, lambda file: examine(file, decode, self._stated))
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
    """Encoded images that the caller holds, as bytes or as open files."""

    def __init__(self, images: Sequence[Any], name: str, stated: PixelRange | None) -> None:
        self._name, self._contents = name, [_content(each, name) for each in images]
        super().__init__(name, stated)

    def __len__(self) -> int:
        return len(self._contents)

    def origin(self, index: int) -> str:
        return f"{self._name}[{index}]"

    def open(self, index: int) -> IO[bytes]:
        return io.BytesIO(self._contents[index])


def _content(image: Any, name: str) -> bytes:
    """All of a file, wherever it stands, as Pillow reads one. It is left open, and as it stood."""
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
