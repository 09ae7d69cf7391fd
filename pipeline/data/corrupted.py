"""Corrupted copies of a source, made batch by batch and never kept."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pipeline.data.batches import Batch, DerivedSource, load_batch, pixel_digest
from pipeline.data.corruptions import VERSION, corrupt
from pipeline.data.pixel_range import PixelRange
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Pixels, Source
from store.corruptions import Corruption
from store.db.files import key
from store.errors import UserError
from store.wording import option

if TYPE_CHECKING:
    from pipeline.data.references import DataRef

_OVERSHOOT = 0.25 * 255
"""How far bicubic resizing of a float tensor may take it beyond black and white."""
_CHECKED = 64


class Corrupted(DerivedSource):
    """A source's images, degraded. Each is seeded by its own pixels, and not by its place."""

    def __init__(self, original: Source, corruption: Corruption) -> None:
        self._original, self._corruption = original, corruption
        self.name, self.skipped = corruption.dataset, original.skipped
        self.labels, self.classes = original.labels, original.classes

    def __len__(self) -> int:
        return len(self._original)

    @property
    def fingerprint(self) -> str:
        return key(self._original.fingerprint, *self._corruption, VERSION)

    @property
    def groups(self) -> NDArray[np.int64] | None:
        return self._original.groups

    def origin(self, index: int) -> str:
        return self._original.origin(index)

    def subset(self, indices: Indices) -> Source:
        return Corrupted(self._original.subset(indices), self._corruption)

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        """Degraded at their own size, which is what a network sees only if it takes that size."""
        for pixels in map(np.asarray, self._original.pictures(indices)):
            yield Image.fromarray(corrupt(pixels, self._corruption, pixel_digest(pixels)))

    def previews(self, indices: Indices) -> Iterator[Image.Image]:
        return self.pictures(indices)

    def batch(self, indices: Indices, preprocesses: Sequence[Preprocess]) -> Batch:
        clean = load_batch(self._original, indices, preprocesses)
        seeds = clean.digests.tolist()
        made = {
            preprocess: self._degraded(_pixels(self._original, each, preprocess), preprocess, seeds)
            for preprocess, each in dict(zip(preprocesses, clean.pixels, strict=True)).items()
        }
        digests = clean.digests ^ np.uint64(int(key(*self._corruption)[:16], 16))
        return Batch([made[each] for each in preprocesses], digests, clean.sizes)

    def _degraded(self, images: Pixels, preprocess: Preprocess, seeds: list[int]) -> Pixels:
        degraded = np.empty(images.shape, np.uint8)
        for row, (image, seed) in enumerate(zip(images, seeds, strict=True)):
            if preprocess.grey:
                degraded[row] = corrupt(image[..., 0], self._corruption, seed)[..., None]
            else:
                in_rgb = corrupt(preprocess.as_rgb(image), self._corruption, seed)
                degraded[row] = preprocess.as_rgb(in_rgb)
        return degraded


def check_corruptible(source: Source, preprocesses: Sequence[Preprocess]) -> None:
    """Refuse a source whose pixels are unknown."""
    batch = load_batch(source, np.arange(min(len(source), _CHECKED)), preprocesses)
    for preprocess, inputs in zip(preprocesses, batch.pixels, strict=True):
        _pixels(source, inputs, preprocess)


def _pixels(source: Source, inputs: NDArray[Any], preprocess: Preprocess) -> Pixels:
    """A batch as 8-bit pixels. Float tensors have the run's normalisation taken off."""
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


@dataclass(frozen=True)
class CorruptedRef:
    """The images behind a corrupted dataset's stored text."""

    original: "DataRef"
    corruption: Corruption
    group = None
    in_memory = False

    @property
    def name(self) -> str:
        return self.corruption.dataset

    def open(
        self, *, skip_unreadable: bool = False, default_range: PixelRange | None = None
    ) -> Source:
        source = self.original.open(skip_unreadable=skip_unreadable, default_range=default_range)
        return Corrupted(source, self.corruption)

    def __str__(self) -> str:
        return self.corruption.source(str(self.original))
