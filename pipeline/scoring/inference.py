"""The batch loop: workers decode images ahead, and the networks run on each batch in order.

`decode_ahead` starts at once, so the caller can load its networks meanwhile. `infer` then gives
each batch to one of a few threads. On the CPU, that thread runs the networks. For a GPU, it pins
the bytes, has the device's thread queue the whole batch, and waits once for the results, while the
other threads queue the next batches. The caller's own thread is left to check and store results.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from pipeline.data.batches import Batch, load_batch
from pipeline.data.preprocess import Preprocess
from pipeline.data.resize import can_resize, resize_and_crop
from pipeline.data.source import Indices, Shape, Source
from pipeline.device import (
    GPU_FEEDERS,
    Compute,
    HostCopy,
    Timestamp,
    on_device_thread,
    out_of_memory,
    pinned,
    upload,
    use_device,
    without_tf32,
)
from pipeline.models.engines.base import Cores, batch_size_of, split_cores
from pipeline.models.network import Normalise
from pipeline.models.predictors import Output, Predictor
from pipeline.runtime.prefetching import MANY_IMAGES, prefetch, prefetch_in_processes
from pipeline.scoring.outputs import Array, make_thumbnails
from store.db.files import SHARD
from store.errors import UserError
from store.wording import option


def load_size(preprocesses: Iterable[Preprocess], compute: Compute) -> int:
    """Return how many images to decode at once.

    On the CPU this is several small batches. On a GPU it is the size of every batch, and divides a
    shard about evenly, so that little of the last batch is padding.
    """
    size = min(batch_size_of(each, compute) for each in preprocesses)
    if compute.device.type == "cpu":
        return max(size, min(4 * size, 128) // size * size)
    return math.ceil(SHARD / math.ceil(SHARD / size))


# Decoding


@dataclass(frozen=True)
class BatchRequest:
    """One batch of a source, and the preprocessing of each predictor that will run on it."""

    source: Source
    indices: Indices
    preprocesses: Sequence[Preprocess]
    thumbnails: bool = False


class Decoded(NamedTuple):
    """A decoded batch, with each image's thumbnail if that was requested."""

    batch: Batch
    jpegs: Sequence[bytes | None]

    def without_pixels(self) -> "Decoded":
        return Decoded(replace(self.batch, pixels=[]), self.jpegs)


@contextmanager
def decode_ahead(
    requests: Sequence[BatchRequest], device: torch.device
) -> Iterator[Iterator[Decoded]]:
    """Start to decode the requests in the background, and provide their batches in order.

    One pool of processes serves all the sources that are fork-safe, and threads serve the others.
    The workers are forked on entry, before the caller starts any thread that could hold a lock.
    """

    def decode(place: int | None) -> Decoded | None:
        # Forked workers inherit the requests, so only an index is sent to them.
        return None if place is None else _decode(requests[place], device)

    many = sum(len(each.indices) for each in requests if each.source.forkable) >= MANY_IMAGES
    in_pool = [many and each.source.forkable for each in requests]
    forked = [place for place, is_forked in enumerate(in_pool) if is_forked]
    others = [place for place, is_forked in enumerate(in_pool) if not is_forked]
    with (
        closing(prefetch_in_processes(decode, [None, *forked], many)) as of_processes,
        closing(prefetch(decode, [None, *others])) as of_threads,
    ):
        # Taking the empty first job fills the queue, without waiting for a batch.
        next(of_processes), next(of_threads)
        yield filter(None, (next(of_processes if each else of_threads) for each in in_pool))


def _decode(request: BatchRequest, device: torch.device) -> Decoded:
    def device_resizes(shape: Shape) -> bool:
        return device.type != "cpu" and all(can_resize(each, shape) for each in preprocesses)

    source, preprocesses = request.source, request.preprocesses
    batch = load_batch(source, request.indices, preprocesses, True, device_resizes)
    if not request.thumbnails:
        return Decoded(batch, [None] * len(request.indices))
    crops = batch.pixels[0]
    if not batch.is_cropped:  # a thumbnail shows the network's input, whatever the device
        crops = np.stack([preprocesses[0].crop(Image.fromarray(each)) for each in crops])
    return Decoded(batch, make_thumbnails(crops, source, preprocesses[0]))


# Running networks


class BatchedPredictor:
    """Runs a predictor on (N, H, W, C) pixels on the device, and leaves its outputs there.

    It normalises the pixels, and halves the batch size on an out-of-memory error. On a GPU it pads
    each batch to `load_size`, since `cudnn.benchmark` searches again for each new shape.
    """

    def __init__(self, predictor: Predictor, device: torch.device, load_size: int) -> None:
        self.predictor = predictor
        self.batch_size = predictor.batch_size if device.type == "cpu" else load_size
        self._device = device
        # This blocking copy also waits for the weights, if the caller uses a stream of its own.
        self._normalise = Normalise(predictor.preprocess).to(device)

    def __call__(self, pixels: Tensor) -> dict[Output, Tensor]:
        while True:
            try:
                parts = [self._predict(part) for part in pixels.split(self.batch_size)]
                return {output: torch.cat([part[output] for part in parts]) for output in parts[0]}
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                if self.batch_size == 1:
                    raise UserError(
                        f"One image doesn't fit in the memory of {self._device}. Free it, or use "
                        f"{option('device', 'cpu')}: finished work is kept."
                    ) from error
                self.batch_size = math.ceil(min(self.batch_size, self._padded(len(pixels))) / 2)

    def share_of_images(self, images: int) -> float:
        """Return the share of a call's time that is spent on its images, and not on padding."""
        return 1.0 if self._device.type == "cpu" else images / self._padded(images)

    def _padded(self, images: int) -> int:
        if self._device.type == "cpu":
            # A network that calls squeeze() loses the batch axis of a single image.
            return max(images, min(2, self.batch_size))
        return math.ceil(images / self.batch_size) * self.batch_size

    def _predict(self, pixels: Tensor) -> dict[Output, Tensor]:
        images = len(pixels)
        if padding := self._padded(images) - images:
            # With copies of an image, since a blank one may give NaN or a gradient that is refused.
            pixels = torch.cat([pixels, pixels[-1:].expand(padding, -1, -1, -1)])
        with torch.no_grad():
            outputs = self.predictor(self._normalise(pixels))
        return {output: rows[:images] for output, rows in outputs.items()}


class PredictorCall(NamedTuple):
    """A predictor to run on one batch."""

    predictor: BatchedPredictor
    reduce: Callable[[dict[Output, Tensor]], dict[Output, Tensor]] = dict
    """Maps its outputs to those that the host needs. It runs on the device, and is not timed."""


class BatchResult(NamedTuple):
    """A batch without its pixels, and each call's outputs and seconds."""

    decoded: Decoded
    outputs: list[dict[Output, Array]]
    seconds: list[float]


def infer(
    batches: Iterable[tuple[Decoded, Sequence[PredictorCall]]],
    predictors: Iterable[BatchedPredictor],
    device: torch.device,
) -> Generator[BatchResult, None, None]:
    """Yield the result of each batch, in order. `predictors` lists all that the calls use.

    A batch has one call for each preprocessing of its request.
    """

    def run(work: tuple[Decoded, Sequence[PredictorCall]]) -> BatchResult:
        decoded, calls = work
        cores.set_threads()
        use_device(device)
        arrays = {id(each): each for each in decoded.batch.pixels}
        tensors = {which: pinned(each, device) for which, each in arrays.items()}
        launch = partial(_launch, decoded.batch, tensors, calls, device)
        copy, spans = on_device_thread(device, launch)
        outputs: list[dict[Output, Array]] = [{} for _ in calls]
        for (place, output), array in copy.wait().items():
            outputs[place][output] = array
        seconds = [
            end.seconds_since(start) * call.predictor.share_of_images(len(decoded.jpegs)) / parallel
            for call, (start, end) in zip(calls, spans, strict=True)
        ]
        return BatchResult(decoded.without_pixels(), outputs, seconds)

    thread_safe = all(each.predictor.thread_safe for each in predictors)
    with split_cores(thread_safe) as cores, without_tf32():
        parallel = cores.workers
        if device.type != "cpu":
            cores, parallel = Cores(GPU_FEEDERS, threads=1), 1
        yield from prefetch(run, batches, cores.workers)


def _launch(
    batch: Batch, tensors: dict[int, Tensor], calls: Sequence[PredictorCall], device: torch.device
) -> tuple[HostCopy[tuple[int, Output]], list[tuple[Timestamp, Timestamp]]]:
    """Queue all of a batch's work. `tensors` has its distinct arrays of pixels, by their id().

    Returns the copy of each call's outputs to the host, and when each predictor starts and ends.
    """
    uploaded = {which: upload(each, device) for which, each in tensors.items()}
    crops: dict[tuple[object, ...], Tensor] = {}
    outputs: dict[tuple[int, Output], Tensor] = {}
    spans = []
    for place, ((predictor, reduce), array) in enumerate(zip(calls, batch.pixels, strict=True)):
        pixels, preprocess = uploaded[id(array)], predictor.predictor.preprocess
        if not batch.is_cropped:
            if preprocess.geometry not in crops:
                crops[preprocess.geometry] = resize_and_crop(pixels, preprocess)
            pixels = crops[preprocess.geometry]
        start, found, end = Timestamp(device), predictor(pixels), Timestamp(device)
        outputs |= {(place, output): rows for output, rows in reduce(found).items()}
        spans.append((start, end))
    return HostCopy(outputs, device), spans
