"""Decoding samples into batches. Each image is decoded once and shared by all members."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image

from pipeline.data import related
from pipeline.data.normalisation import check_shape
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Shape, Source
from pipeline.runtime.decoding import stored_values
from pipeline.runtime.prefetching import MANY_IMAGES, prefetch_in_processes
from store.db.originals import pixel_digest

Job = TypeVar("Job")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Batch:
    """The decoded pixels of some samples, with their hashes and original sizes."""

    pixels: list[NDArray[Any]]
    """One (N, H, W, 3) array for each preprocessing: uint8, or already normalised float32."""
    digests: NDArray[np.uint64]
    sizes: NDArray[np.int32]
    """(N, 2): the width and height before resizing."""

    signatures: related.Signatures | None = None
    """Thumbnails for finding near-duplicates, if requested. Generated images have none."""

    is_cropped: bool = True
    """If not, `pixels` have the images' own size, and the caller must resize and crop them."""


class DerivedSource(Source):
    """A source computed from another source's images after resizing and cropping."""

    @abstractmethod
    def batch(self, indices: Indices, preprocesses: Sequence[Preprocess]) -> Batch:
        """Compute the batch that `load_batch` returns for this source."""


def picture_digest(picture: Image) -> int:
    """Hash the values before colour conversion, so that runs with and without it agree."""
    values = np.frombuffer(stored_values(picture).tobytes(), np.uint8)  # faster than `asarray`
    return pixel_digest(values.reshape(picture.height, picture.width, 3))


def load_batch(
    source: Source,
    indices: Indices,
    preprocesses: Sequence[Preprocess],
    signed: bool = False,
    keep_whole: Callable[[Shape], bool] | None = None,
) -> Batch:
    """Decode some samples once, and resize and crop them for each preprocessing.

    If all the images have one height and width that `keep_whole` accepts, they stay uncropped.
    For a torch dataset, the digests, sizes and signatures describe the images before its transform,
    where those are available.
    """
    if isinstance(source, DerivedSource):
        return source.batch(indices, preprocesses)
    batch = _decode_batch(source, indices, preprocesses, signed=signed, keep_whole=keep_whole)
    if source.original is not None:
        for row, picture in enumerate(map(source.original, indices.tolist())):
            if picture is not None:
                batch.digests[row] = picture_digest(picture)
                batch.sizes[row] = picture.size
                if batch.signatures is not None:
                    batch.signatures[row] = related.signature(picture)
    return batch


def load_pixels(
    source: Source, indices: Indices, preprocesses: Sequence[Preprocess]
) -> list[NDArray[Any]]:
    """Return only the pixels of `load_unhashed`."""
    return load_unhashed(source, indices, preprocesses).pixels


def load_unhashed(source: Source, indices: Indices, preprocesses: Sequence[Preprocess]) -> Batch:
    """Like `load_batch`, but faster because the images need not be hashed."""
    if isinstance(source, DerivedSource):
        return source.batch(indices, preprocesses)
    return _decode_batch(source, indices, preprocesses, hashed=False)


def _decode_batch(
    source: Source,
    indices: Indices,
    preprocesses: Sequence[Preprocess],
    hashed: bool = True,
    signed: bool = False,
    keep_whole: Callable[[Shape], bool] | None = None,
) -> Batch:
    distinct = {preprocess.geometry: preprocess for preprocess in preprocesses}
    check_shape(source, preprocesses)
    shapes = {preprocess.shape for preprocess in preprocesses}
    made = {shape: x for shape in shapes if (x := source.inputs(indices, shape)) is not None}
    if made:
        inputs = [made[preprocess.shape] for preprocess in preprocesses]
        if not hashed:
            return _uncropped_batch(inputs, None)
        if source.fixed_inputs is None:
            return _uncropped_batch(inputs, inputs[0])
        batch = _uncropped_batch(
            inputs, [_denormalised(each, preprocesses[0]) for each in inputs[0]]
        )
        if not signed:
            return batch
        levels = np.nan_to_num(preprocesses[0].denormalise(inputs[0])).round().clip(0, 255)
        return replace(batch, signatures=related.signatures(levels.astype(np.uint8)))
    array = source.array(indices)
    if array is not None and all(each.keeps(array.shape[1:3]) for each in distinct.values()):
        batch = _uncropped_batch([array] * len(preprocesses), array if hashed else None)
        return replace(batch, signatures=related.signatures(array)) if signed else batch

    crops = {
        geometry: np.empty((len(indices), *each.shape, 3), np.uint8)
        for geometry, each in distinct.items()
    }
    digests = np.empty(len(indices), np.uint64)
    sizes = np.empty((len(indices), 2), np.int32)
    signatures = np.empty((len(indices), related.SIGNATURE_BYTES), np.uint8) if signed else None
    whole: dict[int, Image] = {}  # the pictures so far, while the batch may stay uncropped
    is_whole = False
    for row, picture in enumerate(source.pictures(indices)):
        if signatures is not None:
            signatures[row] = related.signature(picture)
        digests[row] = picture_digest(picture) if hashed else 0
        sizes[row], whole[row] = picture.size, picture
        if row == 0:
            is_whole = keep_whole is not None and keep_whole((picture.height, picture.width))
        is_whole = is_whole and picture.size == whole[0].size
        while whole and not is_whole:
            at, picture = whole.popitem()
            for geometry, each in distinct.items():
                crops[geometry][at] = each.crop(picture)
    if whole:
        # Only the colour space sets apart the preprocessings of whole images.
        by_space = {each.srgb: each.in_colour_space for each in preprocesses}
        stacks = {srgb: _stack(map(convert, whole.values())) for srgb, convert in by_space.items()}
        pixels = [stacks[each.srgb] for each in preprocesses]
        return Batch(pixels, digests, sizes, signatures, is_cropped=False)
    return Batch(
        [crops[preprocess.geometry] for preprocess in preprocesses], digests, sizes, signatures
    )


def _stack(pictures: Iterable[Image]) -> NDArray[np.uint8]:
    return np.stack([np.asarray(each) for each in pictures])


def _denormalised(inputs: NDArray[np.float32], preprocess: Preprocess) -> NDArray[Any]:
    """Recover the 8-bit pixels behind `inputs` if possible, so they hash like the same file."""
    values = preprocess.denormalise(inputs)
    pixels = np.rint(values).clip(0, 255)
    return pixels.astype(np.uint8) if np.abs(values - pixels).max() < 0.05 else inputs


def _uncropped_batch(pixels: list[NDArray[Any]], hashed: Iterable[NDArray[Any]] | None) -> Batch:
    """A batch of arrays that already have the network's input size."""
    count, height, width, _ = pixels[0].shape
    digests = np.zeros(count, np.uint64)
    if hashed is not None:
        digests = np.fromiter(map(pixel_digest, hashed), np.uint64, count)
    return Batch(pixels, digests, np.tile(np.array([width, height], np.int32), (count, 1)))


def in_batches(start: int, stop: int, size: int) -> Iterator[Indices]:
    """Split the indices from `start` to `stop` into arrays of at most `size`."""
    for first in range(start, stop, size):
        yield np.arange(first, min(first + size, stop), dtype=np.int64)


def prefetch_from(
    work: Callable[[Job], Result], jobs: Iterable[Job], source: Source
) -> Generator[Result, None, None]:
    """`map(work, jobs)` with prefetching, in processes if `source` is large and fork-safe."""
    return prefetch_in_processes(work, jobs, source.forkable and len(source) >= MANY_IMAGES)
