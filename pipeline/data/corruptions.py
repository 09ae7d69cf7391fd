"""Image corruptions for simulating covariate shift, after Hendrycks & Dietterich (2019).

The strengths are this project's own, so results are not comparable with theirs. Corruptions are
applied batch by batch after resizing and cropping, and the images are never stored.
"""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter

from pipeline.data.batches import Batch, DerivedSource, load_batch
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Pixels, Source
from store.corruptions import Corruption
from store.db.files import key
from store.db.originals import pixel_digest
from store.errors import UserError
from store.wording import option

VERSION = 1
"""Part of a corrupted set's fingerprint. Raise it when any pixel changes."""
_OVERSHOOT = 0.25 * 255
"""How far bicubic resizing of a float tensor may take it beyond black and white."""
_CHECKED_IMAGES = 64


class Corrupted(DerivedSource):
    """A corrupted view of a source. Each image's noise is seeded by its pixels, not its index."""

    forkable = False

    def __init__(self, original: Source, corruption: Corruption) -> None:
        self._original, self._corruption = original, corruption
        self.name, self.skipped = corruption.dataset, original.skipped
        self.labels, self.classes = original.labels, original.classes

    def __len__(self) -> int:
        return len(self._original)

    def digest(self, indices: Indices) -> str:
        # All the samples reuse the original's cached hash, which up to 30 corruptions share.
        is_all = np.array_equal(indices, np.arange(len(self)))
        clean = self._original.fingerprint if is_all else self._original.digest(indices)
        return key(clean, *self._corruption, VERSION)

    @property
    def groups(self) -> NDArray[np.int64] | None:
        return self._original.groups

    def origin(self, index: int) -> str:
        return self._original.origin(index)

    def subset(self, indices: Indices) -> Source:
        return Corrupted(self._original.subset(indices), self._corruption)

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        """Corrupt the images at their original size. Networks get those of `batch` instead."""
        for pixels in map(np.asarray, self._original.pictures(indices)):
            yield Image.fromarray(corrupt(pixels, self._corruption, pixel_digest(pixels)))

    def batch(self, indices: Indices, preprocesses: Sequence[Preprocess]) -> Batch:
        clean = load_batch(self._original, indices, preprocesses)
        seeds = clean.digests.tolist()
        made = {
            preprocess: self._corrupt_batch(
                _as_uint8(self._original, each, preprocess), preprocess, seeds
            )
            for preprocess, each in dict(zip(preprocesses, clean.pixels, strict=True)).items()
        }
        digests = clean.digests ^ np.uint64(int(key(*self._corruption)[:16], 16))
        return Batch([made[each] for each in preprocesses], digests, clean.sizes)

    def _corrupt_batch(self, images: Pixels, preprocess: Preprocess, seeds: list[int]) -> Pixels:
        degraded = np.empty(images.shape, np.uint8)
        for row, (image, seed) in enumerate(zip(images, seeds, strict=True)):
            if preprocess.grey:
                degraded[row] = corrupt(image[..., 0], self._corruption, seed)[..., None]
            else:
                in_rgb = corrupt(preprocess.as_rgb(image), self._corruption, seed)
                degraded[row] = preprocess.as_rgb(in_rgb)
        return degraded


def check_corruptible(source: Source, preprocesses: Sequence[Preprocess]) -> None:
    """Raise if the source's images cannot be converted to 8-bit pixels."""
    batch = load_batch(source, np.arange(min(len(source), _CHECKED_IMAGES)), preprocesses)
    for preprocess, inputs in zip(preprocesses, batch.pixels, strict=True):
        _as_uint8(source, inputs, preprocess)


def corrupt(pixels: Pixels, corruption: Corruption, seed: int) -> Pixels:
    """Corrupt one image, shaped (height, width, 3) or, if grey, (height, width)."""
    change, strengths = _STRENGTHS[corruption.name]
    return change(pixels, strengths[corruption.severity - 1], seed)


def _as_uint8(source: Source, inputs: NDArray[Any], preprocess: Preprocess) -> Pixels:
    """Convert a batch to 8-bit pixels, undoing the run's normalisation of float tensors."""
    if inputs.dtype == np.uint8:
        return inputs
    if source.fixed_inputs is None:
        raise UserError(
            f"{source.name} is generated as network inputs, so it has no pixels to corrupt. Give "
            f"images as {option('id')}."
        )
    levels = preprocess.denormalise(inputs)
    levels = levels[..., [0, 0, 0]] if preprocess.grey else levels
    if levels.min() < -_OVERSHOOT or levels.max() > 255 + _OVERSHOOT:
        raise UserError(
            f"The float tensors of {source.name} cannot be corrupted: with the run's mean and std "
            f"taken off, they run from {levels.min() / 255:.3g} to {levels.max() / 255:.3g}, and "
            f"not from 0 to 1. Give Pillow images or uint8, or make the run with the "
            f"{option('mean')} and {option('std')} that normalised them."
        )
    return np.rint(levels).clip(0, 255).astype(np.uint8)


# The corruptions


def _rounded(levels: NDArray[np.floating]) -> Pixels:
    return np.asarray(np.rint(levels).clip(0, 255), np.uint8)


def _scale(pixels: Pixels) -> float:
    """The factor for lengths that are defined at 32 px. Linear scaling would destroy too much."""
    return math.sqrt(min(pixels.shape[:2]) / 32)


def _noise(pixels: Pixels, deviation: float, seed: int) -> Pixels:
    # RandomState's values, unlike Generator's, are the same in every NumPy release.
    normal = np.random.RandomState(np.random.PCG64(seed)).standard_normal(pixels.shape)
    return _rounded(pixels + 255 * deviation * normal)


def _blur(pixels: Pixels, deviation: float, seed: int) -> Pixels:
    blur = ImageFilter.GaussianBlur(deviation * _scale(pixels))
    return np.asarray(Image.fromarray(pixels).filter(blur))


def _jpeg(pixels: Pixels, quality: float, seed: int) -> Pixels:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG", quality=int(quality))
    return np.asarray(Image.open(file))


def _brightness(pixels: Pixels, added: float, seed: int) -> Pixels:
    return _rounded(pixels + np.float64(255 * added))


def _contrast(pixels: Pixels, kept: float, seed: int) -> Pixels:
    mean = pixels.mean((0, 1))
    return _rounded(mean + kept * (pixels - mean))


def _pixelation(pixels: Pixels, growth: float, seed: int) -> Pixels:
    picture, block = Image.fromarray(pixels), 1 + growth * _scale(pixels)
    width, height = (max(1, int(side / block)) for side in picture.size)
    coarse = picture.resize((width, height), Image.Resampling.BOX)
    return np.asarray(coarse.resize(picture.size, Image.Resampling.NEAREST))


_STRENGTHS: dict[str, tuple[Callable[[Pixels, float, int], Pixels], tuple[float, ...]]] = {
    "noise": (_noise, (0.02, 0.04, 0.07, 0.11, 0.16)),
    "blur": (_blur, (0.4, 0.6, 0.8, 1.1, 1.5)),
    "jpeg": (_jpeg, (75, 50, 30, 17, 8)),
    "brightness": (_brightness, (0.1, 0.2, 0.3, 0.4, 0.5)),
    "contrast": (_contrast, (0.7, 0.5, 0.35, 0.2, 0.1)),
    "pixelation": (_pixelation, (0.15, 0.35, 0.6, 1, 1.65)),
}
