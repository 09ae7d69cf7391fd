"""What lies under a torch dataset's subsets and transforms: its files, or its array of pixels."""

import bisect
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch.utils import data

from pipeline.data.decoding import UnreadableError, decode
from pipeline.data.formats.items import as_numpy, is_array, is_image
from pipeline.data.pixel_range import PixelRange

_FILE_LISTS = ("samples", "imgs", "_samples", "_image_files", "_images", "paths", "files")


class Originals:
    """Where some samples of a dataset come from."""

    def __init__(self, dataset: Any, indices: Sequence[Any]) -> None:
        self._places = [place_of(dataset, index) for index in indices]
        self._parts = {id(part): part for part, _ in self._places}
        self._files = {key: _files(part) for key, part in self._parts.items()}
        are_numbers = all(isinstance(index, int) for _, index in self._places)
        self._has_files = are_numbers and all(self._files.values())

    def names(self) -> list[str] | None:
        """Each sample's file: from the root if there is only one, as a folder names its own."""
        if not self._has_files:
            return None
        roots = {_root(part) for part in self._parts.values()}
        root = roots.pop() if len(roots) == 1 else None
        paths = map(self._path, range(len(self._places)))
        return [
            (path.relative_to(root) if root and path.is_relative_to(root) else path).as_posix()
            for path in paths
        ]

    def reader(self, stated: PixelRange | None) -> Callable[[int], Image.Image | None] | None:
        """What gives a sample's picture before any transform, if all of them can be had."""
        if self._has_files:
            found = [self._found(row) for row in range(len(self._places))]
            files = [path for path in found if path is not None]
            return (lambda row: _decoded(files[row], stated)) if len(files) == len(found) else None
        return self._stored if all(map(_holds_pixels, self._parts.values())) else None

    def _path(self, row: int) -> Path:
        part, index = self._places[row]
        return Path(_first(self._files[id(part)][index]))

    def _found(self, row: int) -> Path | None:
        path, root = self._path(row), _root(self._places[row][0])
        places = [path] if root is None else [root / path, path]
        return next((each.absolute() for each in places if is_image(each) and each.is_file()), None)

    def _stored(self, row: int) -> Image.Image:
        part, index = self._places[row]
        pixels = as_numpy(part.data[index])
        if pixels.ndim == 3 and pixels.shape[2] != 3:  # SVHN and STL-10 have their channels first
            pixels = pixels.transpose(1, 2, 0)
        return Image.fromarray(pixels).convert("RGB")


def is_stored_as_given(dataset: Any) -> bool:
    """Whether a dataset is known to have no transform."""
    if isinstance(dataset, data.Subset):
        return is_stored_as_given(dataset.dataset)
    if isinstance(dataset, data.ConcatDataset):
        return all(map(is_stored_as_given, dataset.datasets))
    return type(dataset) in (data.TensorDataset, list, tuple)


def place_of(dataset: Any, index: Any) -> tuple[Any, Any]:
    """The dataset under any subsets and concatenations, and the sample's index in it."""
    if isinstance(dataset, data.Subset):
        return place_of(dataset.dataset, int(dataset.indices[index]))
    if isinstance(dataset, data.ConcatDataset):
        index %= len(dataset)
        part = bisect.bisect_right(dataset.cumulative_sizes, index)
        return place_of(dataset.datasets[part], index - [0, *dataset.cumulative_sizes][part])
    return dataset, index


def _root(dataset: Any) -> Path | None:
    root = getattr(dataset, "root", None)
    return Path(root) if isinstance(root, str | os.PathLike) else None


def _first(entry: Any) -> Any:
    return entry[0] if isinstance(entry, tuple | list) else entry


def _files(dataset: Any) -> list[Any]:
    """The files of torchvision's datasets and their like, each alone or with its label."""
    for attribute in _FILE_LISTS:
        found = getattr(dataset, attribute, None)
        if isinstance(found, list) and found and len(found) == len(dataset):
            return found if isinstance(_first(found[0]), str | os.PathLike) else []
    return []


def _holds_pixels(dataset: Any) -> bool:
    """Whether it is one of torchvision's sets that keep their images in `data`, as CIFAR does."""
    pixels = getattr(dataset, "data", None)
    if not (getattr(dataset.__getitem__, "__module__", None) or "").startswith("torchvision."):
        return False
    if pixels is None or not is_array(pixels) or len(pixels) != len(dataset):
        return False
    first = as_numpy(pixels[0])
    return first.dtype == np.uint8 and (first.ndim == 2 or 3 in first.shape[::2])


def _decoded(path: Path, stated: PixelRange | None) -> Image.Image | None:
    try:
        with path.open("rb") as file:
            return decode(file, stated)
    except (UnreadableError, OSError):
        return None
