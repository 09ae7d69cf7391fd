"""The shuffled batches of a training, as one stream over all its epochs and chains.

A background thread loads the batches and copies them to the device. So the training thread copies
nothing, and the workers decode the start of an epoch while the one before it ends.
"""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import tee
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.source import Indices
from pipeline.device import pinned, to_device, upload
from pipeline.distributed import Subgroup
from pipeline.runtime.prefetching import BackgroundIterator
from pipeline.training.augmentation import UNIFORMS, jitter, random_jitter
from pipeline.training.loaders import BatchSpec, Loaders
from pipeline.training.plan import TrainingPlan
from store.errors import UserError

_CHUNK_PIXELS = 1 << 22
"""A GPU augments this many pixels at once if it holds the images: 32 steps of 128 at 32 px.

Launching a kernel or a copy costs more than running it on one batch of small images.
"""

ChainEpoch = tuple[int, int]
"""The numbers of a chain and of one of its epochs."""


class Step(NamedTuple):
    """The tensors of one training step, on the device."""

    labels: Tensor
    pixels: list[Tensor]
    """Those of the labelled images, and then of any outliers."""


class EpochRandomness(NamedTuple):
    """An epoch's own random numbers, with which a resumed training equals an uninterrupted one."""

    dropout_seed: int
    noise_seed: int
    batches: np.random.Generator


def epoch_randomness(chain_seed: int, epoch: int) -> EpochRandomness:
    """Return the seeds and the generator of one epoch of a chain."""
    rng = np.random.default_rng([chain_seed, epoch])
    return EpochRandomness(int(rng.integers(2**62)), int(rng.integers(2**62)), rng)


def shuffle(
    samples: int, batch_size: int, steps: int, rng: np.random.Generator, subgroup: Subgroup
) -> BatchSpec:
    """Choose this rank's part of some batches, reshuffling whenever the images run out.

    The arrays have the steps as an extra first axis.
    """
    needed = steps * batch_size
    shuffles = [rng.permutation(samples) for _ in range(math.ceil(needed / samples))]
    order = np.concatenate(shuffles)[:needed].reshape(steps, batch_size)
    uniforms = rng.random((steps, batch_size, UNIFORMS))
    mine = slice(subgroup.rank, None, subgroup.size)
    return BatchSpec(order[:, mine], uniforms[:, mine])


class _Copier:
    """Copies arrays to the device for the thread that creates it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.current_stream(device) if device.type == "cuda" else None
        self._is_late = device.type == "mps"  # on which only one thread may work

    def send(self, arrays: Iterable[NDArray[Any]]) -> list[Tensor]:
        """Start the copies, on a background thread."""
        if self._stream is not None:
            # This also selects the GPU. On the same stream, a copy ends before any step reads it.
            torch.cuda.set_stream(self._stream)
        return [(pinned if self._is_late else to_device)(each, self._device) for each in arrays]

    def receive(self, tensors: list[Tensor]) -> list[Tensor]:
        """Return what was sent, on the device."""
        return [upload(each, self._device) for each in tensors] if self._is_late else tensors


class _Chunk(NamedTuple):
    """One or more consecutive steps of an epoch, on their way to the device."""

    steps: int
    labels: list[Tensor]
    images: list[list[Tensor]]
    """The arguments of each loader's `augment`."""
    jitter: list[Tensor]
    """The outliers' arguments of `jitter`, or none."""


class TrainingBatches:
    """This rank's batches. Loading starts at once, and goes on until `close`.

    Args:
        plan: The settings and data.
        loaders: The plan's images.
        epochs: Those that this rank expects to train, in order.
        subgroup: The ranks that share each batch.
        device: The device to train on.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        loaders: Loaders,
        epochs: Sequence[ChainEpoch],
        subgroup: Subgroup,
        device: torch.device,
    ) -> None:
        self._plan, self._loaders, self._subgroup = plan, loaders, subgroup
        self._copier = _Copier(device)
        settings, samples = plan.settings, len(plan.data.labelled)
        self.batch_size = min(settings.batch_size, samples)
        self.steps_per_epoch = samples // self.batch_size
        """The number of full batches. The last, partial batch of an epoch is dropped."""
        self._sizes = {"data": self.batch_size}
        if plan.data.outliers:
            self._sizes["outliers"] = settings.outlier_batch_size
        smallest = min(self._sizes.values())
        if self.batch_size < 2 * subgroup.size or smallest < subgroup.size:
            raise UserError(
                f"Batches of {smallest} are too small to share among {subgroup.size} ranks."
            )
        self._images_per_step = sum(
            len(range(subgroup.rank, size, subgroup.size)) for size in self._sizes.values()
        )
        self._steps_per_chunk = 1
        if device.type != "cpu" and all(each.is_resident for each in loaders.training.values()):
            pixels_per_step = self._images_per_step * math.prod(plan.spec.preprocess.shape)
            self._steps_per_chunk = max(1, _CHUNK_PIXELS // pixels_per_step)
        self._start(epochs)

    def epoch(self, chain: int, number: int) -> Iterator[Step]:
        """Yield all the steps of an epoch."""
        if self._expected[:1] != [(chain, number)]:
            # The previous chain has diverged, or this one could not resume.
            self.close()
            own = [(chain, each) for each in range(number, self._plan.settings.epochs + 1)]
            self._start([*own, *(each for each in self._expected if each[0] > chain)])
        receive = self._copier.receive
        for _ in range(0, self.steps_per_epoch, self._steps_per_chunk):
            chunk = next(self._chunks)
            pairs = zip(self._loaders.training.values(), chunk.images, strict=True)
            pixels = [loader.augment(*receive(images)) for loader, images in pairs]
            if chunk.jitter:
                pixels[-1] = jitter(pixels[-1], *receive(chunk.jitter))
            parts = [each.tensor_split(chunk.steps) for each in (*receive(chunk.labels), *pixels)]
            for labels, *images in zip(*parts, strict=True):
                yield Step(labels, images)
        del self._expected[0]

    def validation(self, rows: Indices) -> Iterator[Tensor]:
        """Yield the pixels of those validation images, in batches of the shape of a training step.

        The last batch is filled up with repeats, since cuDNN searches anew for each shape.
        """
        loader, size = self._loaders.validation, self._images_per_step
        assert loader is not None
        padded = np.resize(rows, (math.ceil(len(rows) / size), size))
        loaded = loader.load(BatchSpec(each, np.zeros((size, 0))) for each in padded)
        with closing(BackgroundIterator(self._copier.send(each) for each in loaded)) as sent:
            for each in sent:
                yield loader.augment(*self._copier.receive(each))

    def close(self) -> None:
        self._chunks.close()

    def _start(self, epochs: Sequence[ChainEpoch]) -> None:
        self._expected = list(epochs)
        self._chunks = BackgroundIterator(self._upload(self._specs(epochs)))

    def _specs(self, epochs: Sequence[ChainEpoch]) -> Iterator[tuple[int, list[BatchSpec]]]:
        """Yield each chunk's number of steps, and its images from each training set."""
        plan, count, length = self._plan, self.steps_per_epoch, self._steps_per_chunk
        for chain, number in epochs:
            rng = epoch_randomness(plan.seed(chain), number).batches
            sets = [
                shuffle(len(plan.data.sources[name]), size, count, rng, self._subgroup)
                for name, size in self._sizes.items()
            ]
            for first in range(0, count, length):
                steps = slice(first, first + length)
                specs = [
                    BatchSpec(indices[steps].ravel(), uniforms[steps].reshape(-1, UNIFORMS))
                    for indices, uniforms in sets
                ]
                yield min(length, count - first), specs

    def _upload(
        self, chunks: Iterable[tuple[int, list[BatchSpec]]]
    ) -> Generator[_Chunk, None, None]:
        plan, send, loaders = self._plan, self._copier.send, self._loaders.training.values()
        jittered = plan.settings.outlier_jitter if plan.data.outliers else 0
        # Each loader reads its own copy of the stream, as far ahead as its workers need.
        chunks, *copies = tee(chunks, 1 + len(loaders))
        with ExitStack() as stack:
            loaded = [
                stack.enter_context(closing(loader.load(_of_set(copies[place], place))))
                for place, loader in enumerate(loaders)
            ]
            for (steps, specs), *images in zip(chunks, *loaded, strict=True):
                labels = plan.data.labels[specs[0].indices]
                choices = random_jitter(specs[-1].uniforms, jittered) if jittered else ()
                yield _Chunk(steps, send([labels]), list(map(send, images)), send(choices))


def _of_set(chunks: Iterable[tuple[int, list[BatchSpec]]], place: int) -> Iterator[BatchSpec]:
    return (specs[place] for _, specs in chunks)
