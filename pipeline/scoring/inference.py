"""Running predictors over batches, with decoding, computing and writing all going on at once."""

import time
from collections.abc import Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch
from torch import Tensor

from pipeline.data.batches import Batch, load_batch
from pipeline.data.prefetching import MANY_IMAGES, prefetch, prefetch_in_processes
from pipeline.data.source import Indices, Source
from pipeline.device import out_of_memory, pinned, use_device, without_tf32
from pipeline.models.engines.protocol import sharing_cores
from pipeline.models.network import Normalise
from pipeline.models.predictors import Output, Predictor
from pipeline.scoring.outputs import Array
from pipeline.scoring.thumbnails import make_thumbnails
from store.errors import UserError
from store.wording import option


class BatchedPredictor:
    """From (N, H, W, C) pixels on the device to a predictor's outputs as arrays.

    It feeds the predictor normalised batches, and halves them when memory runs out.
    """

    def __init__(self, predictor: Predictor, device: torch.device) -> None:
        self.predictor = predictor
        self.batch_size = predictor.batch_size
        self._device = device
        self._normalise = Normalise(predictor.preprocess).to(device)

    def __call__(self, pixels: Tensor) -> dict[Output, Array]:
        while True:
            try:
                parts = [self._predict(part) for part in pixels.split(self.batch_size)]
                return {
                    output: torch.cat([part[output] for part in parts]).cpu().numpy()
                    for output in parts[0]
                }
            except RuntimeError as error:
                if not out_of_memory(error):
                    raise
                if self.batch_size == 1:
                    raise UserError(
                        f"One image doesn't fit in the memory of {self._device}. Free it, or use "
                        f"{option('device', 'cpu')}: finished work is kept."
                    ) from error
                self.batch_size = max(1, min(self.batch_size, len(pixels)) // 2)

    def _predict(self, pixels: Tensor) -> dict[Output, Tensor]:
        if len(pixels) == 1 < self.batch_size:
            # A network that calls squeeze() loses the batch axis of a single image.
            outputs = self._predict(torch.cat([pixels, pixels]))
            return {output: rows[:1] for output, rows in outputs.items()}
        if pixels.is_floating_point():
            # A copy, since all predictors get these inputs, and a network may write to its own.
            pixels = pixels.clone()
        return self.predictor(self._normalise(pixels))


@dataclass(frozen=True)
class BatchRequest:
    """One batch of a source, for some predictors."""

    source: Source
    indices: Indices
    predictors: Sequence[BatchedPredictor]
    thumbnails: bool = False


@dataclass(frozen=True)
class BatchResult:
    """A decoded batch, with the outputs and the time of each of its predictors."""

    batch: Batch
    jpegs: Sequence[bytes | None]
    outputs: list[dict[Output, Array]]
    seconds: list[float]


_Staged = tuple[BatchRequest, BatchResult, dict[int, Tensor]]
"""With each distinct array of pixels as a tensor, by the array's id."""


def load_size(predictors: Sequence[BatchedPredictor], device: torch.device) -> int:
    """How many images to decode at a time: on the CPU, a few small batches of a member in a row."""
    size = min(each.batch_size for each in predictors)
    return max(size, min(4 * size, 128) // size * size) if device.type == "cpu" else size


def infer(
    requests: Iterable[BatchRequest], predictors: Sequence[BatchedPredictor], device: torch.device
) -> Generator[BatchResult, None, None]:
    """The result of each batch, in order. `predictors` are all that the requests will use."""

    def stage(decoded: tuple[BatchRequest, BatchResult]) -> _Staged:
        request, result = decoded
        use_device(device)
        distinct = {id(pixels): pixels for pixels in result.batch.pixels}
        return request, result, {which: pinned(each, device) for which, each in distinct.items()}

    def compute(staged: _Staged) -> BatchResult:
        request, result, tensors = staged
        cores.take_share()
        use_device(device)
        on_device = {
            n: each.to(device, non_blocking=device.type == "cuda") for n, each in tensors.items()
        }
        for predictor, pixels in zip(request.predictors, result.batch.pixels, strict=True):
            started = time.perf_counter()
            result.outputs.append(predictor(on_device[id(pixels)]))
            result.seconds.append((time.perf_counter() - started) / cores.workers)
        return result

    thread_safe = all(each.predictor.thread_safe for each in predictors)
    with sharing_cores(thread_safe) as cores, without_tf32(), closing(_decoded(requests)) as ready:
        # Pinning is a copy, which a thread of its own makes while the GPU has the batch before.
        staged = prefetch(stage, ready, 1) if device.type == "cuda" else map(stage, ready)
        yield from prefetch(compute, staged, cores.workers)


def _decoded(
    requests: Iterable[BatchRequest],
) -> Generator[tuple[BatchRequest, BatchResult], None, None]:
    for forkable, group in groupby(requests, lambda each: each.source.forkable):
        # The processes are forked with this list, so they need only be told a place in it.
        alike = list(group)
        many = sum(len(each.indices) for each in alike) >= MANY_IMAGES
        decode = partial(_decode, alike)
        with closing(
            prefetch_in_processes(decode, range(len(alike)), forkable and many)
        ) as results:
            yield from zip(alike, results, strict=True)


def _decode(requests: Sequence[BatchRequest], place: int) -> BatchResult:
    request = requests[place]
    preprocesses = [each.predictor.preprocess for each in request.predictors]
    batch = load_batch(request.source, request.indices, preprocesses, signed=True)
    jpegs: Sequence[bytes | None] = [None] * len(request.indices)
    if request.thumbnails:
        jpegs = make_thumbnails(batch.pixels[0], request.source, preprocesses[0])
    return BatchResult(batch, jpegs, [], [])
