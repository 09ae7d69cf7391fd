"""Decoding batches: each image once for all members."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from pipeline.data.normalisation import is_normalised_otherwise, looks_raw
from pipeline.data.prefetching import MANY_IMAGES, prefetch_in_processes
from pipeline.data.preprocess import Preprocess, as_shape
from pipeline.data.source import Indices, Pixels, Source
from store.errors import UserError
from store.wording import option

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Batch:
    """Decoded samples."""

    pixels: list[NDArray[Any]]
    """(N, H, W, 3) for each preprocessing: uint8, or float32 that skips normalisation."""
    digests: NDArray[np.uint64]
    sizes: NDArray[np.int32]
    """(N, 2): the width and height before resizing."""


class DerivedSource(Source):
    """Images that are made from another source's, once those are cropped for a network."""

    @abstractmethod
    def batch(self, indices: Indices, preprocesses: Sequence[Preprocess]) -> Batch:
        """What `load_batch` gives for it."""


def pixel_digest(pixels: NDArray[Any]) -> int:
    """64 bits that tell one picture from another, whatever file format held it."""
    digest = hashlib.sha1(str(pixels.shape).encode(), usedforsecurity=False)
    digest.update(np.ascontiguousarray(pixels).data)
    return int.from_bytes(digest.digest()[:8], "little")


def check_inputs(source: Source, preprocesses: Sequence[Preprocess]) -> list[str]:
    """Refuse float tensors that a network cannot take, and warn of another normalisation."""
    _check_shape(source, preprocesses)
    fixed = source.fixed_inputs
    if fixed is None or not is_normalised_otherwise(fixed, preprocesses):
        return []
    span = f"from {fixed.low:.3g} to {fixed.high:.3g}"
    if looks_raw(fixed, preprocesses):
        return [
            f"{_as_they_stand(source)}, but they run {span}, as pixels do before "
            "the run's normalisation. Normalise them, or give Pillow images or uint8."
        ]
    first = preprocesses[0]
    return [
        f"{_as_they_stand(source)}, but their values ({span}) are not those of 8-bit pixels under "
        f"the run's {option('mean', first.mean)} and {option('std', first.std)}. Files, generated "
        "sets, thumbnails and an exported bundle go by the run's. Normalise them with those, or "
        "make the run with the mean and std of your transform."
    ]


def _as_they_stand(source: Source) -> str:
    return f"The float tensors of {source.name} are the network's input as they stand"


def _check_shape(source: Source, preprocesses: Sequence[Preprocess]) -> None:
    fixed, given = source.fixed_inputs, _as_they_stand(source)
    if fixed is None:
        return
    for each in preprocesses:
        if fixed.shape != each.shape:
            ours, theirs = ("{}x{}".format(*shape) for shape in (fixed.shape, each.shape))
            raise UserError(
                f"{given}, but they are {ours} and the run takes {theirs}. Resize them, give "
                f"Pillow images or uint8, or make the run with their {option('size')}."
            )
        if each.grey and fixed.channels == 3:
            raise UserError(
                f"{given}, but they have 3 channels and the run takes 1. Make them grey, or "
                "give Pillow images or uint8."
            )


def load_batch(source: Source, indices: Indices, preprocesses: Sequence[Preprocess]) -> Batch:
    """Decode some samples once, and crop them for each distinct geometry.

    The digests and sizes are those from before a torch dataset's transform, where they can be had.
    """
    if isinstance(source, DerivedSource):
        return source.batch(indices, preprocesses)
    batch = _cropped(source, indices, preprocesses)
    if source.original is not None:
        for row, picture in enumerate(map(source.original, indices.tolist())):
            if picture is not None:
                batch.digests[row] = pixel_digest(np.asarray(picture))
                batch.sizes[row] = picture.size
    return batch


def load_pixels(
    source: Source, indices: Indices, preprocesses: Sequence[Preprocess]
) -> list[NDArray[Any]]:
    """The pixels of `load_batch` alone, which saves hashing each whole picture."""
    if isinstance(source, DerivedSource):
        return source.batch(indices, preprocesses).pixels
    return _cropped(source, indices, preprocesses, hashed=False).pixels


def _cropped(
    source: Source, indices: Indices, preprocesses: Sequence[Preprocess], hashed: bool = True
) -> Batch:
    distinct = {preprocess.geometry: preprocess for preprocess in preprocesses}
    _check_shape(source, preprocesses)
    shapes = {preprocess.shape for preprocess in preprocesses}
    made = {shape: x for shape in shapes if (x := source.inputs(indices, shape)) is not None}
    if made:
        inputs = [made[preprocess.shape] for preprocess in preprocesses]
        if not hashed:
            return _whole(inputs, None)
        if source.fixed_inputs is None:
            return _whole(inputs, inputs[0])
        return _whole(inputs, [_denormalised(each, preprocesses[0]) for each in inputs[0]])
    array = source.array(indices)
    if array is not None and all(_needs_no_crop(array, each) for each in distinct.values()):
        return _whole([array] * len(preprocesses), array if hashed else None)

    crops = {
        geometry: np.empty((len(indices), *each.shape, 3), np.uint8)
        for geometry, each in distinct.items()
    }
    digests = np.empty(len(indices), np.uint64)
    sizes = np.empty((len(indices), 2), np.int32)
    for row, picture in enumerate(source.pictures(indices)):
        digests[row] = pixel_digest(np.asarray(picture)) if hashed else 0
        sizes[row] = picture.size
        for geometry, each in distinct.items():
            crops[geometry][row] = each.crop(picture)
    return Batch([crops[preprocess.geometry] for preprocess in preprocesses], digests, sizes)


def _needs_no_crop(array: Pixels, preprocess: Preprocess) -> bool:
    same = array.shape[1:3] == preprocess.shape == as_shape(preprocess.resize)
    return same and not preprocess.grey


def _denormalised(inputs: NDArray[np.float32], preprocess: Preprocess) -> NDArray[Any]:
    """The 8-bit pixels that were normalised to `inputs`, if any: a copy in a file has those."""
    values = (
        inputs * np.array(preprocess.std, np.float32) + np.array(preprocess.mean, np.float32)
    ) * 255
    pixels = np.rint(values).clip(0, 255)
    return pixels.astype(np.uint8) if np.abs(values - pixels).max() < 0.05 else inputs


def _whole(pixels: list[NDArray[Any]], hashed: Iterable[NDArray[Any]] | None) -> Batch:
    count, height, width, _ = pixels[0].shape
    digests = np.zeros(count, np.uint64)
    if hashed is not None:
        digests = np.fromiter(map(pixel_digest, hashed), np.uint64, count)
    return Batch(pixels, digests, np.tile(np.array([width, height], np.int32), (count, 1)))


def in_batches(start: int, stop: int, size: int) -> Iterator[Indices]:
    """The indices from `start` up to `stop`, `size` at a time."""
    for first in range(start, stop, size):
        yield np.arange(first, min(first + size, stop), dtype=np.int64)


def decoded_ahead(
    work: Callable[[Job], Result], jobs: Iterable[Job], source: Source
) -> Generator[Result, None, None]:
    """`map(work, jobs)` for work that decodes all of a source, with the cores working ahead."""
    return prefetch_in_processes(work, jobs, source.forkable and len(source) >= MANY_IMAGES)
