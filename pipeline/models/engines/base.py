"""What an engine offers, and the batches and threads that suit one."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

from pipeline.data.preprocess import Preprocess
from pipeline.device import Compute, use_threads
from pipeline.models.network import Normalise, probe_images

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

    def set_threads(self) -> None:
        """To be called on each of the workers."""
        use_threads(self.threads)


@contextmanager
def split_cores(thread_safe: bool) -> Iterator[Cores]:
    """Where engines allow it, each core takes whole batches, which beats splitting every layer."""
    threads = torch.get_num_threads()
    workers = min(threads, _MOST_WORKERS) if thread_safe else 1
    try:
        yield Cores(workers, threads // workers)
    finally:
        torch.set_num_threads(threads)


Runnable = Callable[..., Sequence[Tensor]]
Rewritten = TypeVar("Rewritten", bound=Runnable)

_TOLERANCE = 1e-4
"""As a share of an output's largest value."""


def check_images(preprocess: Preprocess) -> Tensor:
    """A smooth image, a black one, and one whose inputs are all 0.

    The blank ones are where a network's own scaling is likely to divide by 0.
    """
    images = probe_images(preprocess, 3)
    black = torch.zeros(1, *preprocess.shape, 3, dtype=torch.uint8)
    images[1:2] = Normalise(preprocess).forward(black)
    images[2] = 0
    return images


class EquivalenceCheck:
    """What a network makes of its `check_images`, which any rewrite of it must repeat.

    A network that gives NaN for one of them is never rewritten, since a fused ReLU would turn that
    into 0, and so into a score that looks sound.
    """

    def __init__(self, original: Runnable, *images: Tensor) -> None:
        self._images = [each.clone() for each in images]
        self._expected = self._outputs(original)

    def try_rewrite(self, rewrite: Callable[[], Rewritten]) -> Rewritten | None:
        """The rewritten network, if it can be made and agrees with the original to rounding."""
        try:
            with torch.no_grad():
                rewritten = rewrite()
            found = self._outputs(rewritten)
        except Exception:  # tracing fails in many ways on code with data-dependent branches
            return None
        for ours, theirs in zip(found, self._expected, strict=True):
            largest = float(theirs.nan_to_num(neginf=0).abs().max()) if theirs.numel() else 0.0
            if ours.shape != theirs.shape:
                return None
            if not torch.allclose(ours, theirs, 0, _TOLERANCE * largest):
                return None
        return rewritten

    def _outputs(self, network: Runnable) -> list[Tensor]:
        with torch.no_grad():
            return [out.double() for out in network(*(each.clone() for each in self._images))]
