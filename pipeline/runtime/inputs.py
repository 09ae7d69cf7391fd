"""The images to judge: the `Input` interface, and its implementation for files and folders."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from .decoding import IMAGE_SUFFIXES, UnreadableError, check_file, decode, suffix_of
from .errors import UserError, comma_list
from .files import (
    METADATA_FILE,
    image_files,
    open_image_file,
    printable,
    refuse_unreadable,
    skip_remedy,
    walk,
)
from .framing import Shape
from .groups import VIDEO_SUFFIXES, Groups, groups_of_names
from .manifest import Manifest
from .masks import without_masks
from .pixel_range import Extent, PixelRange, clipping_warnings, combine_extents, range_problem
from .prefetching import MANY_IMAGES, prefetch_in_processes

_FILES_PER_JOB = 64


class Crops(NamedTuple):
    """Some decoded images."""

    pixels: list[NDArray[Any]]
    """An (N, H, W, 3) array for each of the bundle's inputs."""
    sizes: Sequence[Shape | None]
    """Each upright image's size. None if it skips preprocessing, as a normalised tensor does."""


class Input(ABC):
    """The checked images of one of the user's arguments."""

    name: str
    """The argument, as the `input` column shows it."""
    groups: Groups | None = None
    """A group number for each image, if some are dependent, as a video's frames are."""
    independent = False
    """Whether the user has stated that its groups are all there are, as `::together=none` does."""
    notes: Sequence[str] = ()
    """Messages on what was left out or assumed."""
    warnings: Sequence[str] = ()
    forkable = True
    """Whether a forked process can read it."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def origin(self, index: int) -> str:
        """An image's name, as the `source` column shows it."""

    @abstractmethod
    def crops(self, indices: NDArray[np.int64]) -> Crops:
        """Decode some images, and resize and crop them for the bundle's inputs."""

    @abstractmethod
    def picture(self, index: int) -> Image.Image:
        """Decode one whole, upright image."""


def skipped_warnings(name: str, skipped: Sequence[tuple[str, str]]) -> list[str]:
    """The warning about an input's unreadable images, given as names and reasons, if it has any."""
    origins = comma_list(printable(origin) for origin, _ in skipped)
    return [f"{name} leaves out {len(skipped)} unreadable: {origins}."] if skipped else []


class NotImageFilesError(UserError):
    """A path that is no image file or folder of images, although it may be another SOURCE."""


class Listing(NamedTuple):
    """The image files at a path."""

    location: Path
    root: Path
    paths: list[str]
    """Relative to `root`, and sorted."""
    notes: Sequence[str] = ()
    metadata: Path | None = None
    """A table in the folder that may assign the images to groups. It is not read here."""


def list_images(given: str, keep_masks: bool = False) -> Listing:
    """List an image file, or the images under a folder, as they are listed for scoring."""
    # With `os.path`, since pathlib raises for long names and for ~nobody.
    path = Path(given if os.path.lexists(given) else os.path.expanduser(given)).absolute()  # noqa: PTH111
    if not given or not os.path.exists(path):  # noqa: PTH110
        raise NotImageFilesError(f"There is no file or folder {given!r}.")
    if not path.is_dir():
        if suffix_of(path.name) not in IMAGE_SUFFIXES:
            raise NotImageFilesError(f"{given} does not have the suffix of an image.")
        return Listing(path, path.parent, [path.name])
    entries = sorted(walk(path))
    if video := next((each for each in entries if suffix_of(each) in VIDEO_SUFFIXES), None):
        raise NotImageFilesError(f"{given} holds the video {video}.")
    paths, notes = image_files(path, entries)
    if not paths:
        raise NotImageFilesError(f"{given} holds no images.")
    paths, left_out = (paths, []) if keep_masks else without_masks(path, paths)
    metadata = next(filter(METADATA_FILE.fullmatch, entries), None)
    return Listing(path, path, paths, notes + left_out, path / metadata if metadata else None)


class ImageFileInput(Input):
    """Image files, which are checked before any is judged. `stated` is their own pixel range."""

    def __init__(
        self,
        name: str,
        listing: Listing,
        manifest: Manifest,
        skip_unreadable: bool = False,
        stated: PixelRange | None = None,
    ) -> None:
        self._where, self._root, paths, notes, _ = listing
        self._transforms, self._range = manifest.inputs, stated or manifest.default_range
        self.name, self.notes = printable(name), list(map(printable, notes))
        found = dict(zip(paths, self._checked(paths, skip_unreadable), strict=True))
        skipped = [(path, each) for path, each in found.items() if isinstance(each, str)]
        self._paths = [path for path in paths if not isinstance(found[path], str)]
        refuse_unreadable(self._where, skipped, len(self._paths), skip_unreadable)
        extent = combine_extents(each for each in found.values() if isinstance(each, Extent))
        problem = range_problem(self.name, extent, False) if extent and not stated else None
        if problem and all(each.strict_range for each in manifest.inputs):
            raise UserError(problem)
        pixel_warnings = [problem] if problem else clipping_warnings(self.name, extent, stated)
        self.warnings = pixel_warnings + skipped_warnings(self.name, skipped)
        self.groups = groups_of_names(self._paths) if len(self._paths) > 1 else None

    def __len__(self) -> int:
        return len(self._paths)

    def origin(self, index: int) -> str:
        return printable(self._paths[index])

    def crops(self, indices: NDArray[np.int64]) -> Crops:
        distinct = {each.geometry: each for each in self._transforms}
        crops: dict[object, list[NDArray[np.uint8]]] = {geometry: [] for geometry in distinct}
        sizes = []
        for picture in map(self.picture, indices.tolist()):
            sizes.append((picture.height, picture.width))
            for geometry, transform in distinct.items():
                crops[geometry].append(transform.crop(picture))
        return Crops([np.stack(crops[each.geometry]) for each in self._transforms], sizes)

    def picture(self, index: int) -> Image.Image:
        try:
            with open_image_file(self._root, self._paths[index]) as file:
                return decode(file, self._range)
        except UnreadableError as error:
            raise UserError(
                f"In {self._where}, {self.origin(index)} {error}. {skip_remedy()}"
            ) from error

    def _checked(self, paths: Sequence[str], fully: bool) -> list[Extent | str | None]:
        """For each file, why it is unreadable, or else its value range if it has over 8 bits."""

        def check(path: str) -> Extent | str | None:
            try:
                with open_image_file(self._root, path) as file:
                    return check_file(file, fully, self._range)
            except UnreadableError as error:
                return str(error)

        jobs = [paths[at : at + _FILES_PER_JOB] for at in range(0, len(paths), _FILES_PER_JOB)]
        many = len(paths) >= MANY_IMAGES
        found = prefetch_in_processes(lambda some: list(map(check, some)), jobs, many)
        return list(chain.from_iterable(found))
