"""What an engine offers, and the batches and threads that suit one."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from pipeline.data.preprocess import Preprocess
from pipeline.device import Compute, use_threads

_MOST_WORKERS = 8


class Engine(Protocol):
    """Runs one network."""

    @property
    def form(self) -> str:
        """A word for what runs, such as "eager"."""

    @property
    def thread_safe(self) -> bool:
        """Whether several threads may call it at once."""

    @property
    def batch_size(self) -> int:
        """How many images it is tuned to take at a time."""

    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 logits and features of (N, C, H, W) network inputs, all on the device.

        It may write to `images`.
        """


def batch_size_for(size: float, device: torch.device) -> int:
    """Activations that fit the CPU's cache, or enough images of that side to fill a GPU."""
    pixels = round(size**2)
    if device.type == "cpu":
        return max(4, min(256, 64 * 32 * 32 // pixels))
    return max(16, min(1024, 128 * 224 * 224 // pixels))


def batch_size_of(preprocess: Preprocess, compute: Compute) -> int:
    """The batch size that was asked for, else one to suit these images and the device."""
    height, width = preprocess.shape
    return compute.batch_size or batch_size_for((height * width) ** 0.5, compute.device)


class Cores(NamedTuple):
    """How many threads compute batches, and how many of torch's threads each one has."""

    workers: int
    threads: int

    def take_share(self) -> None:
        """To be called on each of the workers."""
        use_threads(self.threads)


@contextmanager
def sharing_cores(thread_safe: bool) -> Iterator[Cores]:
    """Where engines allow it, each core takes whole batches, which beats splitting every layer."""
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS) if thread_safe else 1
    try:
        yield Cores(workers, threads // workers)
    finally:
        torch.set_num_threads(threads)
