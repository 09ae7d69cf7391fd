"""Augmented training batches. Every random choice comes from the seeds that a step is given."""

import math
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pipeline.data.batches import Batch, decoded_ahead, in_batches, load_batch, load_pixels
from pipeline.data.prefetching import prefetch
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Pixels, Source
from pipeline.device import to_device
from pipeline.progress import Progress
from pipeline.scoring.training_images import Digests
from pipeline.training.hyperparameters import Augment

RESIDENT_BYTES = 2 << 30
"""Decoded training sets up to this size live on the device; larger ones in a temporary file."""


class BatchDraw(NamedTuple):
    """The samples of one batch, and uniform numbers that decide each one's augmentation."""

    indices: Indices
    dice: NDArray[np.float64]


DICE = 23  # a flip, a position, and ten tries at an area and a shape


class CropFeed:
    """A source decoded once, whose batches are shifted and flipped as a whole."""

    digests: Digests | None

    def __init__(
        self,
        source: Source,
        preprocess: Preprocess,
        augment: Augment,
        device: torch.device,
        scratch: Path,
        progress: Progress,
    ) -> None:
        self._device, self._flip = device, augment == "flip-crop"
        self._shifts = augment != "none"
        self._pads = np.array([max(1, side // 8) for side in preprocess.shape])
        self._pixels, self.digests = _decoded(source, preprocess, scratch, progress)
        self._black = None
        if source.input_shape:
            black = -torch.tensor(preprocess.mean) / torch.tensor(preprocess.std)
            self._black = black.to(device)
        self._resident = None
        if not isinstance(self._pixels, np.memmap):
            # Where they don't fit, each batch is sent on its own.
            with suppress(torch.OutOfMemoryError):
                self._resident = torch.from_numpy(self._pixels).to(device)

    def batches(self, steps: Iterable[BatchDraw]) -> Iterator[Tensor]:
        if self._resident is not None:
            for step in steps:
                yield self._augmented(self._resident[to_device(step.indices, self._device)], step)
            return
        for pixels, step in prefetch(lambda step: (self._pixels[step.indices], step), steps, 2):
            yield self._augmented(to_device(pixels, self._device), step)

    def _augmented(self, pixels: Tensor, step: BatchDraw) -> Tensor:
        if not self._shifts:
            return pixels
        count, height, width, _ = pixels.shape
        top, left = self._pads.tolist()
        padded = pixels.new_zeros(count, height + 2 * top, width + 2 * left, 3)
        if self._black is not None:
            padded[:] = self._black
        padded[:, top:-top, left:-left] = pixels
        corner = to_device(
            (step.dice[:, 1:3] * (2 * self._pads + 1)).astype(np.int64), self._device
        )
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        crops = windows[torch.arange(count, device=self._device), corner[:, 0], corner[:, 1]]
        if not self._flip:
            return crops
        flipped = to_device(step.dice[:, 0] < 0.5, self._device)
        return torch.where(flipped[:, None, None, None], crops.flip(2), crops)


def _decoded(
    source: Source, preprocess: Preprocess, scratch: Path, progress: Progress
) -> tuple[NDArray[Any], Digests]:
    digests = np.empty(len(source), np.uint64)

    def load(indices: Indices) -> tuple[Indices, Batch]:
        return indices, load_batch(source, indices, [preprocess])

    def noting_digests() -> Iterator[NDArray[Any]]:
        for indices, batch in decoded_ahead(load, in_batches(0, len(source), 256), source):
            digests[indices] = batch.digests
            yield batch.pixels[0]

    [one] = load_pixels(source, np.zeros(1, np.int64), [preprocess])
    shape, fits = (len(source), *one.shape[1:]), len(source) * one.nbytes <= RESIDENT_BYTES
    with progress.task(f"Decoding {source.name}", len(source)) as task:
        parts = noting_digests()
        if fits:
            pixels = np.empty(shape, one.dtype)
            for start, part in zip(range(0, len(source), 256), parts, strict=True):
                pixels[start : start + len(part)] = part
                task.advance(len(part))
            return pixels, digests
        # Written and then mapped: a full disk raises here, where a mapped write would crash.
        with tempfile.TemporaryFile(dir=scratch) as file:
            for part in parts:
                file.write(np.ascontiguousarray(part).data)
                task.advance(len(part))
            file.flush()
            return np.memmap(file, one.dtype, "r", shape=shape), digests


class ResizedCropFeed:
    """Random resized crops and flips of the full pictures, made ahead of the steps.

    With a `cache` folder, each picture is decoded once and its pixels kept in a temporary file.
    """

    digests: Digests | None = None
    """Unknown, since an epoch need not read every picture."""

    def __init__(
        self, source: Source, preprocess: Preprocess, device: torch.device, cache: Path | None
    ) -> None:
        self._source, self._preprocess, self._device = source, preprocess, device
        self._cache = _DecodedCache(source, preprocess, cache) if cache else None

    def batches(self, steps: Iterable[BatchDraw]) -> Iterator[Tensor]:
        # What a process added to the cache would be lost.
        loaded = (
            prefetch(self._load, steps)
            if self._cache
            else decoded_ahead(self._load, steps, self._source)
        )
        for pixels in loaded:
            yield to_device(pixels, self._device)

    def _load(self, step: BatchDraw) -> NDArray[Any]:
        if (made := self._source.inputs(step.indices, self._preprocess.shape)) is not None:
            return made
        pictures = (self._cache or self._source).pictures(step.indices)
        return np.stack([self._crop(*each) for each in zip(pictures, step.dice, strict=True)])

    def _crop(self, picture: Image.Image, dice: NDArray[np.float64]) -> Pixels:
        height, width = self._preprocess.shape
        resample = Image.Resampling[self._preprocess.interpolation.upper()]
        picture = self._preprocess.in_colour_space(picture)
        crop = picture.crop(random_box(*picture.size, dice[1:])).resize((width, height), resample)
        if dice[0] < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(self._preprocess.in_channels(crop).convert("RGB"))


def random_box(width: int, height: int, dice: NDArray[np.float64]) -> tuple[int, int, int, int]:
    """8% to 100% of the area at a ratio of 3/4 to 4/3, as torchvision's `RandomResizedCrop`."""
    for share, shape in dice[2:].reshape(-1, 2):
        area, ratio = width * height * (0.08 + 0.92 * share), (4 / 3) ** (2 * shape - 1)
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            left, top = int(dice[0] * (width - wide + 1)), int(dice[1] * (height - high + 1))
            break
    else:
        wide, high = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        left, top = (width - wide) // 2, (height - high) // 2
    return left, top, left + wide, top + high


class _DecodedCache:
    def __init__(self, source: Source, preprocess: Preprocess, folder: Path) -> None:
        self._source, self._preprocess = source, preprocess
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (lives as long as the feed)
        self._places: dict[int, tuple[int, tuple[int, int]]] = {}
        self._lock = threading.Lock()

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        for index in indices.tolist():
            if index in self._places:
                offset, (width, height) = self._places[index]
                raw = os.pread(self._file.fileno(), width * height * 3, offset)
                yield Image.frombytes("RGB", (width, height), raw)
                continue
            [picture] = map(
                self._preprocess.in_colour_space, self._source.pictures(np.array([index]))
            )
            with self._lock:
                offset = self._file.tell()
                self._file.write(picture.tobytes())
                self._file.flush()
                self._places[index] = offset, picture.size
            yield picture


Feed = CropFeed | ResizedCropFeed


JITTER_DICE = 4
"""Whether an image is changed, and its three factors."""

_LEAST = np.array([1 / 2, 1 / 4, 1 / 2])
_MOST = np.array([8, 4, 2])
"""Of sharpness, saturation and contrast. Factors are uniform in their logarithm."""


def jittered(pixels: Tensor, dice: NDArray[np.float64], share: float) -> Tensor:
    """(N, H, W, 3) images, of which about `share` are changed. `dice` are uniform numbers."""
    chosen = np.flatnonzero(dice[:, 0] < share)
    if not len(chosen):
        return pixels
    factors = _LEAST * (_MOST / _LEAST) ** dice[chosen, 1:]
    rows = to_device(chosen, pixels.device)
    images = enhanced(pixels[rows].float(), to_device(factors.astype(np.float32), pixels.device))
    if not pixels.is_floating_point():
        images = images.round().clamp(0, 255)
    return pixels.index_put((rows,), images.to(pixels.dtype))


def enhanced(images: Tensor, factors: Tensor) -> Tensor:
    """Each image times its (sharpness, saturation, contrast), where 1 changes nothing.

    A factor scales the distance from the image's 3×3 mean, its grey version and its overall mean.
    """
    sharpness, saturation, contrast = factors.T[..., None, None, None]
    padded = pad(images.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")
    blurred = avg_pool2d(padded, 3, 1).permute(0, 2, 3, 1)
    images = torch.lerp(blurred, images, sharpness)
    images = torch.lerp(images.mean(-1, keepdim=True), images, saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast)
