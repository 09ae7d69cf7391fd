"""Decoding batches: each image once for all members."""

import hashlib
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data import related
from pipeline.data.decoding import stored_values
from pipeline.data.normalisation import check_shape
from pipeline.data.prefetching import MANY_IMAGES, prefetch_in_processes
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Source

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

    signatures: related.Signatures | None = None
    """What related images are found by, where asked for. Generated images have none."""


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


def _picture_digest(picture: Image) -> int:
    """Of the values before any colour profile, so that runs agree on it whatever they apply."""
    return pixel_digest(np.asarray(stored_values(picture)))


def load_batch(
    source: Source, indices: Indices, preprocesses: Sequence[Preprocess], signed: bool = False
) -> Batch:
    """Decode some samples once, and crop them for each distinct geometry.

    The digests and sizes are those from before a torch dataset's transform, where they can be had.
    So are the signatures, which it computes if `signed`.
    """
    if isinstance(source, DerivedSource):
        return source.batch(indices, preprocesses)
    batch = _cropped(source, indices, preprocesses, signed=signed)
    if source.original is not None:
        for row, picture in enumerate(map(source.original, indices.tolist())):
            if picture is not None:
                batch.digests[row] = _picture_digest(picture)
                batch.sizes[row] = picture.size
                if batch.signatures is not None:
                    batch.signatures[row] = related.signature(picture)
    return batch


def load_pixels(
    source: Source, indices: Indices, preprocesses: Sequence[Preprocess]
) -> list[NDArray[Any]]:
    """The pixels of `load_batch` alone, which saves hashing each whole picture."""
    if isinstance(source, DerivedSource):
        return source.batch(indices, preprocesses).pixels
    return _cropped(source, indices, preprocesses, hashed=False).pixels


def _cropped(
    source: Source,
    indices: Indices,
    preprocesses: Sequence[Preprocess],
    hashed: bool = True,
    signed: bool = False,
) -> Batch:
    distinct = {preprocess.geometry: preprocess for preprocess in preprocesses}
    check_shape(source, preprocesses)
    shapes = {preprocess.shape for preprocess in preprocesses}
    made = {shape: x for shape in shapes if (x := source.inputs(indices, shape)) is not None}
    if made:
        inputs = [made[preprocess.shape] for preprocess in preprocesses]
        if not hashed:
            return _whole(inputs, None)
        if source.fixed_inputs is None:
            return _whole(inputs, inputs[0])
        batch = _whole(inputs, [_denormalised(each, preprocesses[0]) for each in inputs[0]])
        if not signed:
            return batch
        levels = np.nan_to_num(preprocesses[0].denormalise(inputs[0])).round().clip(0, 255)
        return replace(batch, signatures=related.signatures(levels.astype(np.uint8)))
    array = source.array(indices)
    if array is not None and all(each.keeps(array.shape[1:3]) for each in distinct.values()):
        batch = _whole([array] * len(preprocesses), array if hashed else None)
        return replace(batch, signatures=related.signatures(array)) if signed else batch

    crops = {
        geometry: np.empty((len(indices), *each.shape, 3), np.uint8)
        for geometry, each in distinct.items()
    }
    digests = np.empty(len(indices), np.uint64)
    sizes = np.empty((len(indices), 2), np.int32)
    signatures = np.empty((len(indices), related.SIGNATURE_BYTES), np.uint8) if signed else None
    for row, picture in enumerate(source.pictures(indices)):
        if signatures is not None:
            signatures[row] = related.signature(picture)
        digests[row] = _picture_digest(picture) if hashed else 0
        sizes[row] = picture.size
        for geometry, each in distinct.items():
            crops[geometry][row] = each.crop(picture)
    return Batch(
        [crops[preprocess.geometry] for preprocess in preprocesses], digests, sizes, signatures
    )


def _denormalised(inputs: NDArray[np.float32], preprocess: Preprocess) -> NDArray[Any]:
    """The 8-bit pixels that were normalised to `inputs`, if any: a copy in a file has those."""
    values = preprocess.denormalise(inputs)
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
