"""Running predictors over batches, with decoding, computing and writing all going on at once."""

import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.data.batches import Batch, load_batch, prefetch
from pipeline.data.source import Indices, Source
from pipeline.device import Compute, out_of_memory, to_device, without_tf32
from pipeline.models.engine import batch_size_of
from pipeline.models.network import Normalise
from pipeline.models.predictors import Output, Predictor
from pipeline.scoring.outputs import Array
from pipeline.scoring.thumbnails import make_thumbnails
from store.errors import UserError
from store.wording import option

_MOST_WORKERS = 8


class BatchedPredictor:
    """From (N, H, W, C) pixels on the device to a predictor's outputs as arrays.

    It feeds the predictor normalised batches, and halves them when memory runs out.
    """

    def __init__(self, predictor: Predictor, compute: Compute) -> None:
        self.predictor = predictor
        self.batch_size = batch_size_of(predictor.preprocess, compute)
        self._device = compute.device
        self._normalise = Normalise(predictor.preprocess).to(compute.device)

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


def load_size(predictors: Sequence[BatchedPredictor], device: torch.device) -> int:
    """How many images to decode at a time: on the CPU, a few small batches of a member in a row."""
    size = min(each.batch_size for each in predictors)
    return max(size, min(4 * size, 128) // size * size) if device.type == "cpu" else size


def infer(
    requests: Iterable[BatchRequest], predictors: Sequence[BatchedPredictor], device: torch.device
) -> Generator[BatchResult, None, None]:
    """The result of each batch, in order. `predictors` are all that the requests will use.

    Where they allow it, each core takes whole batches, which beats splitting every layer.
    """
    threads = torch.get_num_threads()
    thread_safe = all(each.predictor.thread_safe for each in predictors)
    workers = min(threads, _MOST_WORKERS) if thread_safe else 1

    def compute(decoded: tuple[BatchRequest, BatchResult]) -> BatchResult:
        request, result = decoded
        torch.set_num_threads(threads // workers)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        distinct = {id(pixels): pixels for pixels in result.batch.pixels}
        on_device = {which: to_device(pixels, device) for which, pixels in distinct.items()}
        for predictor, pixels in zip(request.predictors, result.batch.pixels, strict=True):
            started = time.perf_counter()
            result.outputs.append(predictor(on_device[id(pixels)]))
            result.seconds.append((time.perf_counter() - started) / workers)
        return result

    try:
        with without_tf32():
            yield from prefetch(compute, prefetch(_decode, requests), workers)
    finally:
        torch.set_num_threads(threads)


def _decode(request: BatchRequest) -> tuple[BatchRequest, BatchResult]:
    preprocesses = [each.predictor.preprocess for each in request.predictors]
    batch = load_batch(request.source, request.indices, preprocesses)
    jpegs: Sequence[bytes | None] = [None] * len(request.indices)
    if request.thumbnails:
        jpegs = make_thumbnails(batch.pixels[0], request.source, preprocesses[0])
    return request, BatchResult(batch, jpegs, [], [])
