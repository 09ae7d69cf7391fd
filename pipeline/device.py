"""Choosing the device, and setting up the process to use it well."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.progress import Progress
from store.errors import UserError, unknown

DEVICES = ("auto", "cpu", "cuda", "mps")

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Compute:
    """Where and how networks run. None of it changes a result beyond rounding."""

    device: torch.device
    batch_size: int | None = None
    compiled: bool = False


def choose_device(name: str = "auto") -> torch.device:
    """CUDA, else MPS, else the CPU; under torchrun, this rank's own GPU."""
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        name = next((kind for kind, present in available.items() if present), "cpu")
    if not available.get(name, True):
        raise UserError(f"This torch finds no {name} device. Use --device auto or --device cpu.")
    keep_freed_memory()
    if name != "cuda":
        return torch.device(name)
    index = int(os.environ.get("LOCAL_RANK", "0")) % torch.cuda.device_count()
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", index)


@contextmanager
def own_torch_settings() -> Iterator[None]:
    """Compute under our own settings, and leave the caller's and its random state as they were."""
    threads = torch.get_num_threads()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        torch.set_num_threads(threads)


def keep_freed_memory() -> None:
    """Have glibc reuse freed activations, instead of unmapping them after every layer.

    Faulting the pages back in takes about a third of a small network's time on the CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 512 << 20)


def warn_of_slow_bfloat16(device: torch.device, progress: Progress) -> None:
    """A CPU without bfloat16 instructions emulates them, at a tenth of the speed or less."""
    native = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    if device.type == "cpu" and not native:
        progress.warn("This CPU lacks bfloat16 instructions: float32 would be far faster.")


def out_of_memory(error: RuntimeError) -> bool:
    """Whether the device ran out of memory. MPS says so only in words."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """An array on the device; on CUDA through pinned memory, without waiting for the copy."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
