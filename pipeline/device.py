"""Choose the device, configure torch for a job, and queue work on a GPU without waiting."""

import ctypes
import os
import platform
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import copy_context
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.progress import Progress
from store.errors import PerformanceWarning, UserError, plural, unknown
from store.wording import option

Key = TypeVar("Key")
Result = TypeVar("Result")

CPU = torch.device("cpu")
DEVICES = ("auto", "cpu", "cuda", "mps")
ENGINES = ("auto", "quick", "fastest")

_GPU_FILES = Path("/dev")
_LONG_PASS = 120
"""After this many seconds of forward passes, we suggest a faster precision."""


@dataclass(frozen=True)
class Compute:
    """Where and how networks run. None of it changes a result beyond rounding."""

    device: torch.device
    batch_size: int | None = None
    compiled: bool = False
    engine: str = "auto"

    def __post_init__(self) -> None:
        if self.engine not in ENGINES:
            raise unknown("engine", str(self.engine), ENGINES)
        size = self.batch_size
        if size is not None and (not isinstance(size, int) or size < 1):
            raise UserError(f"{option('batch_size')} takes a whole number from 1, not {size!r}.")


def choose_device(name: str, progress: Progress) -> torch.device:
    """Resolve a device name, and tune the process for it until `own_torch_settings` exits.

    `auto` means CUDA, else MPS, else the CPU. `cuda` means the current GPU, or under torchrun this
    rank's.
    """
    number = None
    if numbered := re.fullmatch(r"(cpu|cuda|mps):([0-9]{1,4})", name):
        name, number = numbered[1], int(numbered[2])
    if name not in DEVICES:
        raise unknown("device", str(name), DEVICES)
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    if name == "auto":
        name = next((kind for kind, present in available.items() if present), "cpu")
        if name == "cpu" and (cause := unusable_gpu()):
            progress.warn(
                f"{cause} The CPU is used, which {option('device', 'cpu')} does quietly.",
                PerformanceWarning,
            )
    if not available.get(name, True):
        choices = f"{option('device', 'auto')} or {option('device', 'cpu')}"
        cause = unusable_gpu() if name == "cuda" else None
        raise UserError(f"{cause or f'This torch finds no {name} device.'} Use {choices}.")
    _ALLOCATOR.keep_freed_memory(True)
    if name != "cuda":
        return torch.device(name)
    if number is not None:
        if number >= (count := torch.cuda.device_count()):
            raise UserError(f"There is no cuda:{number}. The last GPU is cuda:{count - 1}.")
        torch.cuda.set_device(number)
    elif "LOCAL_RANK" in os.environ:
        ranks, count = int(os.environ.get("LOCAL_WORLD_SIZE") or 1), torch.cuda.device_count()
        if ranks > count:
            progress.warn(
                f"{ranks} ranks share {plural(count, 'GPU')}, which gains little, and fails where "
                f"they train one member together. Have torchrun start {count} on each machine.",
                PerformanceWarning,
            )
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % count)
    torch.backends.cudnn.benchmark = True
    return torch.device("cuda", torch.cuda.current_device())


def unusable_gpu() -> str | None:
    """If the machine has a visible NVIDIA GPU, return why torch cannot use it."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not any(_GPU_FILES.glob("nvidia[0-9]*")):
        return None
    problem = f"This machine has an NVIDIA GPU, but torch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{problem} was built without CUDA. Install a CUDA build from pytorch.org."
    return (
        f"{problem} cannot use it. It needs a driver for CUDA {torch.version.cuda}: update the "
        "driver, or install a build for the CUDA version that nvidia-smi shows."
    )


def use_threads(count: int) -> None:
    """Set torch's thread count, but only if it differs: setting it clears oneDNN's caches."""
    if torch.get_num_threads() != count:
        torch.set_num_threads(count)


def use_device(device: torch.device) -> None:
    """Make `device` the calling thread's current GPU. New threads do not inherit it."""
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)


def float64_device(device: torch.device) -> torch.device:
    """Return the device for computing scores: the same, or the CPU for MPS, which lacks float64."""
    return CPU if device.type == "mps" else device


@contextmanager
def own_torch_settings() -> Iterator[None]:
    """Apply `torch_defaults` for a job, then also restore the RNG state and the current GPU."""
    with torch_defaults(), ExitStack() as undo:
        undo.callback(_ALLOCATOR.keep_freed_memory, _ALLOCATOR.keeps_freed_memory)
        undo.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_available():
            undo.callback(torch.cuda.set_device, torch.cuda.current_device())
            undo.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        yield


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Run the block with torch's default settings, and restore the caller's afterwards.

    The caller's thread count and GPU still apply. Several threads may use this at once.
    """
    with _FLOAT32.held(), ExitStack() as undo:
        undo.callback(use_threads, torch.get_num_threads())
        if torch.get_default_device().type != "cpu":
            undo.enter_context(torch.device("cpu"))
        undo.enter_context(torch.inference_mode(False))
        undo.enter_context(torch.enable_grad())
        for kind in ("cpu", "cuda", "mps"):
            if torch.is_autocast_enabled(kind):
                undo.enter_context(torch.autocast(kind, enabled=False))
        with _explain_out_of_memory():
            yield


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    """Turn an out-of-memory error that no smaller batch can avoid into a UserError."""
    try:
        yield
    except RuntimeError as error:
        if not out_of_memory(error):
            raise
        raise UserError(
            f"The GPU ran out of memory. Free some, or use {option('device', 'cpu')}: finished "
            "work is kept."
        ) from error


def without_tf32() -> AbstractContextManager[None]:
    """Keep cuDNN from rounding float32 convolutions to 10 bits, as it does by default.

    `torch.export` fails under this setting, so it is not part of `torch_defaults`.
    """
    return _NO_TF32.held()


class _ProcessSetting:
    """A reference-counted global setting: the first thread applies it, and the last undoes it."""

    def __init__(self, make: Callable[[ExitStack], None]) -> None:
        self._make, self._undo = make, ExitStack()
        self._holders, self._lock = 0, threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._make(self._undo)
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._undo.close()


def _exact_cudnn(undo: ExitStack) -> None:
    cudnn: Any = torch.backends.cudnn
    for level in (cudnn, cudnn.conv, cudnn.rnn):
        if level.fp32_precision != "ieee":
            _set_precision(level, "ieee", undo)


def _default_float32(undo: ExitStack) -> None:
    undo.callback(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    # Reset parents first: a backend inherits its parent's precision unless it sets its own.
    backends: Any = torch.backends
    for parent in (backends, backends.cudnn):
        if parent.fp32_precision != "none":
            _set_precision(parent, "none", undo)
    mkldnn = backends.mkldnn
    for level in (backends.cuda.matmul, mkldnn.matmul, mkldnn.conv, mkldnn.rnn):
        if level.fp32_precision not in ("none", "ieee"):
            _set_precision(level, "ieee", undo)


def _set_precision(level: Any, precision: str, undo: ExitStack) -> None:
    undo.callback(setattr, level, "fp32_precision", level.fp32_precision)
    level.fp32_precision = precision


_FLOAT32, _NO_TF32 = _ProcessSetting(_default_float32), _ProcessSetting(_exact_cudnn)


class _Allocator:
    """glibc's malloc, which by default unmaps freed activations after every layer.

    Faulting the pages back in takes about a third of a small network's time on the CPU.
    """

    _TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3

    keeps_freed_memory = False

    def keep_freed_memory(self, keep: bool) -> None:
        if keep == self.keeps_freed_memory or platform.libc_ver()[0] != "glibc":
            return
        self.keeps_freed_memory = keep
        # The thresholds can be neither read nor made to adapt again. 32 and 64 MiB are where
        # glibc's own adaptation ends, in a process that uses large arrays.
        libc = ctypes.CDLL(None)
        libc.mallopt(self._MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(self._TRIM_THRESHOLD, (512 if keep else 64) << 20)
        if not keep:
            libc.malloc_trim(0)


_ALLOCATOR = _Allocator()


def has_bfloat16(device: torch.device) -> bool:
    """Whether the device has bfloat16 instructions. Emulating them is slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    features = torch.cpu.get_capabilities()
    return device.type == "cpu" and any(map(features.get, ("avx512_bf16", "amx_bf16", "bf16")))


def warn_of_slow_bfloat16(device: torch.device, progress: Progress) -> None:
    """Warn if the CPU would have to emulate bfloat16."""
    if device.type == "cpu" and not has_bfloat16(device):
        progress.warn(
            "This CPU lacks bfloat16 instructions: float32 would be far faster.", PerformanceWarning
        )


def suggest_bfloat16(device: torch.device, seconds: float, progress: Progress) -> None:
    """After long forward passes in float32, point out that the device has a faster precision."""
    if seconds >= _LONG_PASS and has_bfloat16(device):
        progress.note(
            f"This device has bfloat16 instructions. A run that is scored with "
            f"{option('precision', 'bfloat16')} is faster, and its scores differ a little."
        )


def in_bfloat16(device: torch.device, enabled: bool) -> AbstractContextManager[Any]:
    """Return a bfloat16 autocast context, or a null context if not `enabled`."""
    return torch.autocast(device.type, torch.bfloat16) if enabled else nullcontext()


def out_of_memory(error: RuntimeError) -> bool:
    """Whether an error means that the device ran out of memory. MPS has no class for it."""
    return isinstance(error, torch.OutOfMemoryError) or "MPS backend out of memory" in str(error)


# Queueing work on a GPU
#
# All of it goes to one stream, in which copies and kernels run in order. So only the host can get
# ahead: torch keeps pinned memory until its copy is done, and `HostCopy` waits before it reads.


def is_asynchronous(device: torch.device) -> bool:
    """Whether the device has CUDA's pinned memory, non-blocking copies and events."""
    return device.type not in ("cpu", "mps")


def pinned(array: NDArray[Any], device: torch.device) -> Tensor:
    """Convert an array to a CPU tensor, in pinned memory if it is bound for CUDA."""
    tensor = torch.from_numpy(array if array.flags.writeable else array.copy())
    return tensor.pin_memory() if is_asynchronous(device) else tensor


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor from `pinned` to the device, without waiting on CUDA."""
    return tensor.to(device, non_blocking=is_asynchronous(device))


def to_device(array: NDArray[Any], device: torch.device) -> Tensor:
    """Pin an array and upload it."""
    return upload(pinned(array, device), device)


_DEVICE_THREAD = ThreadPoolExecutor(1, "device")

GPU_FEEDERS = 3
"""Threads that keep a GPU busy: while one waits for its batch, the others pin and queue theirs."""


def on_device_thread(device: torch.device, work: Callable[[], Result]) -> Result:
    """Call `work` on the one thread that runs networks on GPUs, or for the CPU on this thread.

    cuDNN keeps its handles and its choices of algorithm for each thread, so this one lasts as long
    as the process. `work` should only queue kernels: while it waits, nothing else is queued.
    """
    if device.type == "cpu":
        return work()

    def run() -> Result:
        use_device(device)
        return work()

    return _DEVICE_THREAD.submit(copy_context().run, run).result()


class Timestamp:
    """The moment at which the device finishes the work queued so far. On CUDA, it is an event."""

    def __init__(self, device: torch.device) -> None:
        self._event: Any = None
        if is_asynchronous(device):
            # Without `blocking`, a waiting thread spins on a core that decoding needs.
            self._event = torch.get_device_module(device).Event(enable_timing=True, blocking=True)
            self._event.record()
        elif device.type == "mps":
            torch.mps.synchronize()
        self._seconds = time.perf_counter()

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, start: "Timestamp") -> float:
        """Return the time between two moments, which must both have passed."""
        if self._event is None:
            return self._seconds - start._seconds
        return float(start._event.elapsed_time(self._event)) / 1000


class HostCopy(Generic[Key]):
    """Starts to copy tensors from the device to the host, without waiting for them."""

    def __init__(self, tensors: Mapping[Key, Tensor], device: torch.device) -> None:
        self._is_pinned = is_asynchronous(device)
        self._tensors = {
            key: each.contiguous().to(CPU, non_blocking=self._is_pinned)
            for key, each in tensors.items()
        }
        self._done = Timestamp(device)

    def wait(self) -> dict[Key, NDArray[Any]]:
        """Wait once for all the copies, and return them in ordinary memory."""
        self._done.wait()
        arrays = {key: each.numpy() for key, each in self._tensors.items()}
        return {key: each.copy() for key, each in arrays.items()} if self._is_pinned else arrays
