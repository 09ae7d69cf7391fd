"""Loading and augmenting training batches.

Every random choice comes from the numbers in a `BatchSpec`, so a batch is the same whichever thread
or process builds it.
"""

import math
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from pipeline.data.batches import Batch, in_batches, load_batch, load_pixels, prefetch_from
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Pixels, Source
from pipeline.device import to_device
from pipeline.distributed import Subgroup
from pipeline.progress import Progress
from pipeline.runtime.prefetching import prefetch
from pipeline.scoring.seen_images import Digests
from pipeline.training.hyperparameters import Augment
from pipeline.training.plan import TrainingPlan

RESIDENT_BYTES = 2 << 30
"""Decoded training sets up to this size live on the device; larger ones in a temporary file."""


_UNIFORMS = 23
"""Random numbers for each image: a flip, a position, and ten tries at a crop's area and ratio."""
_JITTER_UNIFORMS = 4
"""How many of the last `_UNIFORMS` are for jitter: one to apply it or not, and three factors."""
_JITTER_LOW = np.array([1 / 2, 1 / 4, 1 / 2])
_JITTER_HIGH = np.array([8, 4, 2])
"""The ranges of the log-uniform factors of sharpness, saturation and contrast."""


class BatchSpec(NamedTuple):
    """The sample indices of one batch, and uniform random numbers for each one's augmentation."""

    indices: Indices
    uniforms: NDArray[np.float64]


@dataclass(frozen=True)
class ShuffledBatches:
    """Shuffled, augmented batches of one set of images."""

    loader: "ShiftLoader | ResizedCropLoader"
    samples: int
    batch_size: int
    jitter_fraction: float = 0.0

    def steps(self, count: int, rng: np.random.Generator, subgroup: Subgroup) -> list[BatchSpec]:
        """Choose this rank's part of `count` batches, reshuffling whenever the images run out."""
        needed = count * self.batch_size
        shuffles = [rng.permutation(self.samples) for _ in range(math.ceil(needed / self.samples))]
        order = np.concatenate(shuffles)[:needed].reshape(count, self.batch_size)
        uniforms = rng.random((count, self.batch_size, _UNIFORMS))
        mine = slice(subgroup.rank, None, subgroup.size)
        return [BatchSpec(order[step, mine], uniforms[step, mine]) for step in range(count)]

    def batches(self, steps: Sequence[BatchSpec]) -> Iterator[Tensor]:
        """Yield the augmented pixels of each step."""
        for step, pixels in zip(steps, self.loader.batches(steps), strict=True):
            # Jitter shares these random numbers with the resized crop, which reads them only after
            # eight failed attempts.
            yield jitter(pixels, step.uniforms[:, -_JITTER_UNIFORMS:], self.jitter_fraction)


@dataclass(frozen=True)
class Loaders:
    """The loaders that all chains of a training share."""

    training: Mapping[str, ShuffledBatches]
    """By setting: `data`, and then `outliers` if the method uses them."""
    validation: "ShiftLoader | None"

    @property
    def steps_per_epoch(self) -> int:
        """The number of full batches. The last, partial batch of an epoch is dropped."""
        return self.training["data"].samples // self.training["data"].batch_size


def make_loaders(
    plan: TrainingPlan, device: torch.device, cache_decoded: bool, scratch: Path, progress: Progress
) -> Loaders:
    """Build a training's loaders. Their temporary files go in the folder `scratch`."""
    settings, preprocess, data = plan.settings, plan.spec.preprocess, plan.data
    scratch.mkdir(parents=True, exist_ok=True)

    def loader(source: Source) -> ShiftLoader | ResizedCropLoader:
        if settings.augment == "resized-crop":
            return ResizedCropLoader(source, preprocess, device, scratch if cache_decoded else None)
        augment = settings.augment or "none"
        return ShiftLoader(source, preprocess, augment, device, scratch, progress)

    samples = len(data.labelled)
    batch_size = min(settings.batch_size, samples)
    training = {"data": ShuffledBatches(loader(data.labelled), samples, batch_size)}
    if outliers := data.outliers:
        training["outliers"] = ShuffledBatches(
            loader(outliers), len(outliers), settings.outlier_batch_size, settings.outlier_jitter
        )
    validation = None
    if held_out := data.validation:
        validation = ShiftLoader(held_out.source, preprocess, "none", device, scratch, progress)
    return Loaders(training, validation)


class ShiftLoader:
    """Decodes a source once, then applies random padded crops and flips on the device."""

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
        self._pixels, self.digests = _decode_all(source, preprocess, scratch, progress)
        self._black = None
        if source.input_shape:
            black = -torch.tensor(preprocess.mean) / torch.tensor(preprocess.std)
            self._black = black.to(device)
        self._resident = None
        if not isinstance(self._pixels, np.memmap):
            # If the images don't fit on the device, each batch is copied there instead.
            with suppress(torch.OutOfMemoryError):
                self._resident = torch.from_numpy(self._pixels).to(device)

    def batches(self, steps: Iterable[BatchSpec]) -> Iterator[Tensor]:
        if self._resident is not None:
            for step in steps:
                yield self._augment(self._resident[to_device(step.indices, self._device)], step)
            return
        for pixels, step in prefetch(lambda step: (self._pixels[step.indices], step), steps, 2):
            yield self._augment(to_device(pixels, self._device), step)

    def _augment(self, pixels: Tensor, step: BatchSpec) -> Tensor:
        if not self._shifts:
            return pixels
        count, height, width, _ = pixels.shape
        top, left = self._pads.tolist()
        padded = pixels.new_zeros(count, height + 2 * top, width + 2 * left, 3)
        if self._black is not None:
            padded[:] = self._black
        padded[:, top:-top, left:-left] = pixels
        corner = to_device(
            (step.uniforms[:, 1:3] * (2 * self._pads + 1)).astype(np.int64), self._device
        )
        windows = padded.unfold(1, height, 1).unfold(2, width, 1).permute(0, 1, 2, 4, 5, 3)
        crops = windows[torch.arange(count, device=self._device), corner[:, 0], corner[:, 1]]
        if not self._flip:
            return crops
        flipped = to_device(step.uniforms[:, 0] < 0.5, self._device)
        return torch.where(flipped[:, None, None, None], crops.flip(2), crops)


def _decode_all(
    source: Source, preprocess: Preprocess, scratch: Path, progress: Progress
) -> tuple[NDArray[Any], Digests]:
    """Return a source's pixels, memory-mapped if they are large, and the images' hashes."""
    digests = np.empty(len(source), np.uint64)

    def load(indices: Indices) -> tuple[Indices, Batch]:
        return indices, load_batch(source, indices, [preprocess])

    def decoded_batches() -> Iterator[NDArray[Any]]:
        for indices, batch in prefetch_from(load, in_batches(0, len(source), 256), source):
            digests[indices] = batch.digests
            yield batch.pixels[0]

    [one] = load_pixels(source, np.zeros(1, np.int64), [preprocess])
    shape, fits = (len(source), *one.shape[1:]), len(source) * one.nbytes <= RESIDENT_BYTES
    with progress.task(f"Decoding {source.name}", len(source)) as task:
        parts = decoded_batches()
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


class ResizedCropLoader:
    """Takes random resized crops and flips of the full-size images, in background workers.

    With a `cache` folder, each image is decoded once and its pixels are kept in a temporary file.
    """

    digests: Digests | None = None
    """The images' hashes are unknown, since an epoch need not read every image."""

    def __init__(
        self, source: Source, preprocess: Preprocess, device: torch.device, cache: Path | None
    ) -> None:
        self._source, self._preprocess, self._device = source, preprocess, device
        self._cache = _DecodedCache(source, preprocess, cache) if cache else None

    def batches(self, steps: Iterable[BatchSpec]) -> Iterator[Tensor]:
        # The cache needs threads: what a worker process added to it would be lost.
        loaded = (
            prefetch(self._load, steps)
            if self._cache
            else prefetch_from(self._load, steps, self._source)
        )
        for pixels in loaded:
            yield to_device(pixels, self._device)

    def _load(self, step: BatchSpec) -> NDArray[Any]:
        if (tensors := self._source.inputs(step.indices, self._preprocess.shape)) is not None:
            return tensors
        pictures = (self._cache or self._source).pictures(step.indices)
        return np.stack([self._crop(*each) for each in zip(pictures, step.uniforms, strict=True)])

    def _crop(self, picture: Image.Image, uniforms: NDArray[np.float64]) -> Pixels:
        height, width = self._preprocess.shape
        resample = Image.Resampling[self._preprocess.interpolation.upper()]
        picture = self._preprocess.in_colour_space(picture)
        crop = picture.crop(random_box(*picture.size, uniforms[1:])).resize(
            (width, height), resample
        )
        if uniforms[0] < 0.5:
            crop = crop.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
        return np.asarray(self._preprocess.in_channels(crop).convert("RGB"))


def random_box(width: int, height: int, uniforms: NDArray[np.float64]) -> tuple[int, int, int, int]:
    """Choose 8% to 100% of the area at a ratio of 3/4 to 4/3, as `RandomResizedCrop` does."""
    for fraction, shape in uniforms[2:].reshape(-1, 2):
        area, ratio = width * height * (0.08 + 0.92 * fraction), (4 / 3) ** (2 * shape - 1)
        wide, high = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < wide <= width and 0 < high <= height:
            left, top = (
                int(uniforms[0] * (width - wide + 1)),
                int(uniforms[1] * (height - high + 1)),
            )
            break
    else:
        wide, high = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
        left, top = (width - wide) // 2, (height - high) // 2
    return left, top, left + wide, top + high


class _DecodedCache:
    """A temporary file of a source's decoded images, filled as they are first read."""

    def __init__(self, source: Source, preprocess: Preprocess, folder: Path) -> None:
        self._source, self._preprocess = source, preprocess
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed with the loader)
        self._offsets: dict[int, tuple[int, tuple[int, int]]] = {}
        self._lock = threading.Lock()

    def pictures(self, indices: Indices) -> Iterator[Image.Image]:
        for index in indices.tolist():
            if index in self._offsets:
                offset, (width, height) = self._offsets[index]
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
                self._offsets[index] = offset, picture.size
            yield picture


def jitter(pixels: Tensor, uniforms: NDArray[np.float64], fraction: float) -> Tensor:
    """Randomly change the sharpness, saturation and contrast of a fraction of (N, H, W, 3) images.

    Outliers come from another source than the labelled images, so a network could recognise them by
    traces of their camera or resizing. Jitter hides those traces.
    """
    chosen = np.flatnonzero(uniforms[:, 0] < fraction)
    if not len(chosen):
        return pixels
    factors = _JITTER_LOW * (_JITTER_HIGH / _JITTER_LOW) ** uniforms[chosen, 1:]
    rows = to_device(chosen, pixels.device)
    images = enhance(pixels[rows].float(), to_device(factors.astype(np.float32), pixels.device))
    if not pixels.is_floating_point():
        images = images.round().clamp(0, 255)
    return pixels.index_put((rows,), images.to(pixels.dtype))


def enhance(images: Tensor, factors: Tensor) -> Tensor:
    """Apply each image's factors of sharpness, saturation and contrast. 1 changes nothing.

    They scale the distance from the image's 3×3 blur, its grey version and its overall mean.
    """
    sharpness, saturation, contrast = factors.T[..., None, None, None]
    padded = pad(images.permute(0, 3, 1, 2), (1, 1, 1, 1), "replicate")
    blurred = avg_pool2d(padded, 3, 1).permute(0, 2, 3, 1)
    images = torch.lerp(blurred, images, sharpness)
    images = torch.lerp(images.mean(-1, keepdim=True), images, saturation)
    return torch.lerp(images.mean((1, 2, 3), keepdim=True), images, contrast)
