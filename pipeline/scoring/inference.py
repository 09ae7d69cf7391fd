"""Running members over batches, with decoding, computing and writing all going on at once."""

import io
import time
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image

from pipeline.data.batches import Batch, load_batch, prefetch
from pipeline.data.source import Indices, Source
from pipeline.device import to_device
from pipeline.models.engine import Engine
from pipeline.scoring.outputs import Array

THUMBNAIL_SIDE = 112
_MOST_WORKERS = 8


@dataclass(frozen=True)
class Work:
    """One batch of a source, for some of the engines."""

    source: Source
    indices: Indices
    engines: Sequence[Engine]
    thumbnails: bool = False


@dataclass(frozen=True)
class Done:
    """A batch's results, with one entry for each of its engines."""

    batch: Batch
    jpegs: list[bytes | None]
    logits: list[Array]
    features: list[Array]
    seconds: list[float]


def load_size(engines: Sequence[Engine], device: torch.device) -> int:
    """How many images to decode at a time: on the CPU, a few small batches of a member in a row."""
    size = min(engine.batch_size for engine in engines)
    return max(size, min(4 * size, 128) // size * size) if device.type == "cpu" else size


def infer(
    work: Iterable[Work], engines: Sequence[Engine], device: torch.device
) -> Generator[Done, None, None]:
    """The results of each batch, in order. `engines` are all that the work will use.

    On the CPU each core takes whole batches, which beats splitting every layer between cores.
    Only traced graphs are run so: a network's own Python code may not be safe in threads.
    """
    threads = torch.get_num_threads()
    traced = all(engine.form == "fused" for engine in engines)
    workers = min(threads, _MOST_WORKERS) if traced else 1

    def compute(decoded: tuple[Work, Batch, list[bytes | None]]) -> Done:
        job, batch, jpegs = decoded
        torch.set_num_threads(threads // workers)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        copies = {id(pixels): pixels for pixels in batch.pixels}
        on_device = {name: to_device(pixels, device) for name, pixels in copies.items()}
        done = Done(batch, jpegs, [], [], [])
        for engine, pixels in zip(job.engines, batch.pixels, strict=True):
            started = time.perf_counter()
            logits, features = engine(on_device[id(pixels)])
            done.seconds.append((time.perf_counter() - started) / workers)
            done.logits.append(logits.numpy())
            done.features.append(features.numpy())
        return done

    try:
        yield from prefetch(compute, prefetch(_decode, work), workers)
    finally:
        torch.set_num_threads(threads)


def _decode(job: Work) -> tuple[Work, Batch, list[bytes | None]]:
    batch = load_batch(job.source, job.indices, [engine.preprocess for engine in job.engines])
    return job, batch, [_jpeg(each) if job.thumbnails else None for each in batch.pixels[0]]


def _jpeg(pixels: Array) -> bytes:
    """A thumbnail of what the network saw."""
    if pixels.dtype != np.uint8:
        pixels = ((pixels + 1) * 127.5).round().clip(0, 255).astype(np.uint8)
    picture, buffer = Image.fromarray(pixels), io.BytesIO()
    small = picture.width <= THUMBNAIL_SIDE
    if not small:
        picture = picture.resize((THUMBNAIL_SIDE, THUMBNAIL_SIDE), Image.Resampling.BOX)
    picture.save(buffer, "JPEG", quality=92 if small else 80, subsampling=0 if small else 2)
    return buffer.getvalue()
