"""The `Engine` interface, its correctness check, and default batch sizes and thread counts."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from pipeline.data.preprocess import Preprocess
from pipeline.device import Compute, use_threads
from pipeline.models.network import Normalise, probe_images

_MAX_WORKERS = 8


class Engine(nn.Module):
    """Runs one network."""

    form: str
    """How it runs the network: "eager", "folded" or "fused" on torch, or "onnxruntime"."""
    thread_safe: bool
    """Whether several threads may call it at once."""
    batch_size: int
    """The batch size that it is tuned for."""

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """Map (N, C, H, W) inputs to the network's outputs in float32, without modifying them."""
        raise NotImplementedError


def batch_size_for(size: float, device: torch.device) -> int:
    """Return a batch size for images of that side, to fit the CPU's cache or to fill a GPU."""
    pixels = round(size**2)
    if device.type == "cpu":
        return max(4, min(256, 64 * 32 * 32 // pixels))
    return max(16, min(1024, 128 * 224 * 224 // pixels))


def batch_size_of(preprocess: Preprocess, compute: Compute) -> int:
    """Return the user's batch size, or else the default for these images and this device."""
    height, width = preprocess.shape
    return compute.batch_size or batch_size_for((height * width) ** 0.5, compute.device)


class Cores(NamedTuple):
    """A split of the CPU: the number of worker threads, and of torch threads for each."""

    workers: int
    threads: int

    def set_threads(self) -> None:
        """Set the calling worker's number of torch threads."""
        use_threads(self.threads)


@contextmanager
def split_cores(thread_safe: bool) -> Iterator[Cores]:
    """Give each core whole batches if `thread_safe`, which is faster than splitting each layer."""
    threads = torch.get_num_threads()
    workers = min(threads, _MAX_WORKERS) if thread_safe else 1
    try:
        yield Cores(workers, threads // workers)
    finally:
        torch.set_num_threads(threads)


Runnable = Callable[..., Sequence[Tensor]]
Rewritten = TypeVar("Rewritten", bound=Runnable)

_TOLERANCE = 1e-4
"""Relative to an output's largest value."""


def check_images(preprocess: Preprocess) -> Tensor:
    """Return inputs for `EquivalenceCheck`: a smooth image, a black one and an all-zero one.

    The blank ones expose a division by zero in a network's own scaling.
    """
    images = probe_images(preprocess, 3)
    black = torch.zeros(1, *preprocess.shape, 3, dtype=torch.uint8)
    images[1:2] = Normalise(preprocess).forward(black)
    images[2] = 0
    return images


class EquivalenceCheck:
    """Records a network's outputs on test images, to verify rewritten versions of it.

    If the network gives NaN for one of them, every rewrite is rejected: a fused ReLU would turn the
    NaN into 0, and so into a plausible score.
    """

    def __init__(self, original: Runnable, *images: Tensor) -> None:
        self._images = [each.clone() for each in images]
        self._expected = self._outputs(original)

    def try_rewrite(self, rewrite: Callable[[], Rewritten]) -> Rewritten | None:
        """Return `rewrite()` if it succeeds and matches the original to rounding, else None."""
        try:
            with torch.no_grad():
                rewritten = rewrite()
            found = self._outputs(rewritten)
        except Exception:  # tracing fails in many ways on code with data-dependent branches
            return None
        if len(found) != len(self._expected):  # a traced graph has no patches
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
