"""Encoded images such as JPEG and PNG, in files or bytes."""

import hashlib
import io
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import IO, Any, TypeVar

import numpy as np
from PIL.Image import Image

from pipeline.data.formats import Format
from pipeline.data.options import Options
from pipeline.data.source import Indices, Source
from pipeline.runtime.decoding import (
    IMAGE_SUFFIXES,
    UnreadableError,
    check_file,
    decode,
)
from pipeline.runtime.files import open_image_file, os_errors_as_unreadable, skip_remedy
from pipeline.runtime.limits import MIB
from pipeline.runtime.pixel_range import Extent, PixelRange, combine_extents
from pipeline.runtime.prefetching import MANY_IMAGES, prefetch_in_processes
from store.errors import UserError

T = TypeVar("T")
_FILES_PER_JOB = 64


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

        def checked(file: IO[bytes]) -> tuple[bytes, Extent | None]:
            extent, digest = (
                check_file(file, decode, self._stated),
                hashlib.sha1(usedforsecurity=False),
            )
            file.seek(0)
            while block := file.read(MIB // 4):
                digest.update(block)
            return digest.digest(), extent

        try:
            return self._read(index, checked)
        except UnreadableError as error:
            return str(error)

    def digest(self, indices: Indices) -> str:
        digest = hashlib.sha1(self._digests[indices].tobytes(), usedforsecurity=False)
        if self.extent and self._stated and (self.extent.needs_range or not self._stated.inherited):
            digest.update(str(self._stated).encode())
        return digest.hexdigest()

    def _read(self, index: int, use: Callable[[IO[bytes]], T]) -> T:
        with os_errors_as_unreadable(), self.open(index) as file:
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
        return open_image_file(self._root, self._paths[index])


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


# A single image file as a source


def _open_image(path: Path, options: Options) -> Source:
    return ImageFiles(path.parent, [path.name], stated=options.range)


IMAGE = Format("an image file", _open_image, tuple(sorted(IMAGE_SUFFIXES)))
