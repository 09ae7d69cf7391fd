"""Decoding and hashing a training's images, in one pool of workers.

A loader makes a batch in two parts. `load` runs off the training thread, and gives the arrays to
copy to the device. `augment` runs on the training thread, and turns those into pixels.
"""

import os
import tempfile
import threading
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from pipeline.data.batches import Batch, DerivedSource, in_batches, load_batch, picture_digest
from pipeline.data.preprocess import Preprocess
from pipeline.data.source import Indices, Source
from pipeline.distributed import ProcessGroup
from pipeline.progress import Progress, Task
from pipeline.runtime.prefetching import MANY_IMAGES, Workers
from pipeline.scoring.seen_images import Digests
from pipeline.training.augmentation import (
    Uniforms,
    flip,
    random_corners,
    random_flips,
    resized_crop,
    shift,
)
from pipeline.training.hyperparameters import Augment
from pipeline.training.plan import TrainingPlan
from store.errors import plural

RESIDENT_BYTES = 2 << 30
"""Decoded training sets up to this size live on the device; larger ones in a temporary file."""
_IMAGES_PER_JOB = 128

Arrays = tuple[NDArray[Any], ...]
Hashed = tuple[Indices, Digests]
"""Some samples and their hashes."""


class BatchSpec(NamedTuple):
    """The sample indices of one batch, and uniform random numbers for each one's augmentation."""

    indices: Indices
    uniforms: Uniforms


@dataclass(frozen=True)
class Loaders:
    """The loaders that all chains of a training share."""

    training: Mapping[str, "ShiftLoader | ResizedCropLoader"]
    """By setting: `data`, and then `outliers` if the method uses them."""
    validation: "ShiftLoader | None"


@contextmanager
def open_loaders(
    plan: TrainingPlan,
    known: Mapping[str, Digests],
    device: torch.device,
    cache_decoded: bool,
    scratch: Path,
    progress: Progress,
) -> Iterator[Loaders]:
    """Start a training's workers and loaders.

    `known` has the hashes that need not be computed again, by setting. Temporary files go in the
    folder `scratch`.
    """
    data, preprocess, augment = plan.data, plan.spec.preprocess, plan.settings.augment or "none"
    scratch.mkdir(parents=True, exist_ok=True)
    resizes = augment == "resized-crop"
    cache = scratch if resizes and cache_decoded else None
    decoders = {name: Decoder(source, preprocess, cache) for name, source in data.sources.items()}
    held_out = [Decoder(data.validation.source, preprocess)] if data.validation else []
    with closing(start_workers([*decoders.values(), *held_out])) as workers:
        training = {
            name: ResizedCropLoader(each, workers, known.get(name))
            if resizes
            else ShiftLoader(each, workers, augment, device, scratch, progress)
            for name, each in decoders.items()
        }
        validation = None
        for each in held_out:
            validation = ShiftLoader(each, workers, "none", device, scratch, progress)
        if not resizes:
            workers.close()
        yield Loaders(training, validation)


# The workers


class Decoder:
    """The work that the pool does on one source.

    With a `cache` folder, `crops` keeps each image's pixels in a temporary file.
    """

    def __init__(self, source: Source, preprocess: Preprocess, cache: Path | None = None) -> None:
        self.source, self.preprocess = source, preprocess
        self._cache = _DecodedCache(source, preprocess, cache) if cache else None
        # What a worker process added to the cache would be lost.
        self.forkable = source.forkable and cache is None

    def batch(self, indices: Indices) -> Batch:
        """Decode, hash, resize and crop some images, as scoring does."""
        return load_batch(self.source, indices, [self.preprocess])

    def hashes(self, indices: Indices) -> Hashed:
        return indices, self.batch(indices).digests

    def crops(self, job: tuple[BatchSpec, NDArray[np.bool_]]) -> tuple[NDArray[Any], Hashed]:
        """Return a batch's random resized crops, and the hashes of the rows that the job marks."""
        (indices, uniforms), to_hash = job
        source, digests = self.source, []
        if (pixels := source.inputs(indices, self.preprocess.shape)) is None:
            pixels = np.empty((len(indices), *self.preprocess.shape, 3), np.uint8)
            is_original = source.original is None and not isinstance(source, DerivedSource)
            cache = self._cache
            pictures = cache.pictures(indices, to_hash) if cache else source.pictures(indices)
            for row, picture in enumerate(pictures):
                if to_hash[row] and is_original:
                    digests.append(picture_digest(picture))
                pixels[row] = resized_crop(picture, uniforms[row], self.preprocess)
        if len(digests) < to_hash.sum():
            return pixels, self.hashes(indices[to_hash])
        return pixels, (indices[to_hash], np.array(digests, np.uint64))


def start_workers(decoders: list[Decoder]) -> Workers:
    """Start one pool for all the decoders: of processes, if those are safe and worth it."""
    functions = [work for each in decoders for work in (each.batch, each.hashes, each.crops)]
    is_large = sum(len(each.source) for each in decoders) >= MANY_IMAGES
    fork = is_large and all(each.forkable for each in decoders)
    # The labelled images and the outliers each have a stream of crops, and hashing has a third.
    return Workers(functions, fork, maps=3)


class _DecodedCache:
    """A temporary file of a source's decoded images, filled as they are first read."""

    def __init__(self, source: Source, preprocess: Preprocess, folder: Path) -> None:
        self._source, self._preprocess = source, preprocess
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115 (closed with the loader)
        self._offsets: dict[int, tuple[int, tuple[int, int]]] = {}
        self._lock = threading.Lock()

    def pictures(self, indices: Indices, to_hash: NDArray[np.bool_]) -> Iterator[Image.Image]:
        """Those `to_hash` come from the source, since the file lacks their unconverted colours."""
        for index, is_hashed in zip(indices.tolist(), to_hash, strict=True):
            if index in self._offsets and not is_hashed:
                offset, (width, height) = self._offsets[index]
                raw = os.pread(self._file.fileno(), width * height * 3, offset)
                yield Image.frombytes("RGB", (width, height), raw)
                continue
            [picture] = self._source.pictures(np.array([index]))
            with self._lock:
                offset = self._file.tell()
                self._file.write(self._preprocess.in_colour_space(picture).tobytes())
                self._file.flush()
                self._offsets[index] = offset, picture.size
            yield picture


# The loaders


class ShiftLoader:
    """Decodes and hashes a source once, then takes random shifts and flips on the device."""

    def __init__(
        self,
        decoder: Decoder,
        workers: Workers,
        augment: Augment,
        device: torch.device,
        scratch: Path,
        progress: Progress,
    ) -> None:
        self._augment, preprocess = augment, decoder.preprocess
        self._pixels, self.digests = _decode_all(decoder, workers, scratch, progress)
        self._shape, self._black = preprocess.shape, None
        if decoder.source.input_shape:
            black = -torch.tensor(preprocess.mean) / torch.tensor(preprocess.std)
            self._black = black.to(device)
        self._resident = None
        if not isinstance(self._pixels, np.memmap):
            # If the images don't fit on the device, each batch is copied there instead.
            with suppress(torch.OutOfMemoryError):
                self._resident = torch.from_numpy(self._pixels).to(device)

    @property
    def is_resident(self) -> bool:
        """Whether all the images are on the device."""
        return self._resident is not None

    def load(self, specs: Iterable[BatchSpec]) -> Generator[Arrays, None, None]:
        for indices, uniforms in specs:
            images = indices if self.is_resident else self._pixels[indices]
            if self._augment == "none":
                yield (images,)
            else:
                yield images, random_corners(uniforms, self._shape), random_flips(uniforms)

    def augment(self, images: Tensor, *choices: Tensor) -> Tensor:
        pixels = images if self._resident is None else self._resident[images]
        if self._augment == "none":
            return pixels
        corners, flips = choices
        pixels = shift(pixels, corners, self._black)
        return flip(pixels, flips) if self._augment == "flip-crop" else pixels

    def complete_digests(self, ranks: ProcessGroup, task: Task) -> Digests:
        return self.digests


def _decode_all(
    decoder: Decoder, workers: Workers, scratch: Path, progress: Progress
) -> tuple[NDArray[Any], Digests]:
    """Return a source's pixels, memory-mapped if they are large, and the images' hashes."""
    count, digests = len(decoder.source), []
    with (
        progress.task(f"Decoding {decoder.source.name}", count) as task,
        closing(workers.map(decoder.batch, in_batches(0, count, _IMAGES_PER_JOB))) as batches,
    ):

        def decoded() -> Iterator[NDArray[Any]]:
            for batch in batches:
                digests.append(batch.digests)
                task.advance(len(batch.digests))
                yield batch.pixels[0]

        rest = decoded()
        first = next(rest)
        shape, parts = (count, *first.shape[1:]), chain([first], rest)
        if count * first[0].nbytes <= RESIDENT_BYTES:
            pixels = np.empty(shape, first.dtype)
            for start, part in zip(range(0, count, _IMAGES_PER_JOB), parts, strict=True):
                pixels[start : start + len(part)] = part
        else:
            # Written and then mapped: a full disk raises here, where a mapped write would crash.
            with tempfile.TemporaryFile(dir=scratch) as file:
                for part in parts:
                    file.write(np.ascontiguousarray(part).data)
                file.flush()
                pixels = np.memmap(file, first.dtype, "r", shape=shape)
    return pixels, np.concatenate(digests)


class ResizedCropLoader:
    """Decodes the full-size images in each epoch, and takes random resized crops and flips.

    The workers resize, since every crop has another size, and most are larger than the result.
    Unless the `digests` are given, they also hash each image when they first decode it.
    """

    is_resident = False

    def __init__(self, decoder: Decoder, workers: Workers, digests: Digests | None = None) -> None:
        self._decoder, self._workers, self.digests = decoder, workers, digests
        self._to_hash = np.full(len(decoder.source), digests is None)
        self._hashed: list[Hashed] = []

    def load(self, specs: Iterable[BatchSpec]) -> Generator[Arrays, None, None]:
        def job(spec: BatchSpec) -> tuple[BatchSpec, NDArray[np.bool_]]:
            to_hash = self._to_hash[spec.indices]
            self._to_hash[spec.indices] = False
            return spec, to_hash

        with closing(self._workers.map(self._decoder.crops, map(job, specs))) as results:
            for pixels, hashed in results:
                if self.digests is None:
                    self._hashed.append(hashed)
                yield (pixels,)

    def augment(self, images: Tensor, *choices: Tensor) -> Tensor:
        return images

    def complete_digests(self, ranks: ProcessGroup, task: Task) -> Digests:
        """Return all hashes, after decoding the images that no rank has. All ranks must call it."""
        if self.digests is not None:
            return self.digests
        source = self._decoder.source
        digests, missing = np.zeros(len(source), np.uint64), np.ones(len(source), bool)

        def gather(parts: Iterable[Hashed]) -> None:
            for indices, found in chain.from_iterable(ranks.all_gather(list(parts))):
                digests[indices], missing[indices] = found, False

        self._to_hash[:] = False
        gather(self._hashed)
        rest = np.flatnonzero(missing)
        if len(rest) >= MANY_IMAGES:
            task.status(f"hashing the other {plural(len(rest), 'image')} of {source.name}")
        # Small jobs, so that all workers share the few images of a dropped batch.
        jobs = ranks.split([rest[each] for each in in_batches(0, len(rest), 16)])
        gather(self._workers.map(self._decoder.hashes, jobs))
        self.digests, self._hashed = digests, []
        return digests
