"""A stand-in for a GPU, for a whole process. Its tensors compute on the CPU.

Like CUDA's, they refuse to mix with the CPU's and to become NumPy arrays. Unlike meta or fake
tensors they have values, so whole jobs run on them, branches and all.

A non-blocking copy to the host holds garbage until a later event or blocking call is waited for.
`LOG` has what would cost time on a GPU, for `counting`.
"""

import threading
import time
from collections import deque
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import (
    _DummyBackendModule,
    _setup_privateuseone_for_python_backend,
)

NAME = "simulated"
USED = set()
"""The operators that have run on the device."""

LOG = []
"""A `Call` for each convolution, copy to the device, and wait for the device."""

aten = torch.ops.aten

_CROSSING = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "eye")
_CONVOLUTIONS = (aten.convolution.default, aten.convolution_overrideable.default)
_WAITING = ("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2")
"""Operators that give the host a value, or a shape that depends on values."""


class Call(NamedTuple):
    kind: str
    """ "convolution", "upload" or "wait"."""
    thread: threading.Thread
    detail: object
    """The input's shape, or what was waited for."""


def _log(kind, detail):
    LOG.append(Call(kind, threading.current_thread(), detail))


class _Stream:
    """The copies to the host that are queued, and that nobody has waited for."""

    def __init__(self):
        self.queued, self._copies, self._lock = 0, deque(), threading.Lock()

    def copy_later(self, values):
        target = torch.full_like(values, torch.nan if values.is_floating_point() else 1)
        with self._lock:
            self.queued += 1
            self._copies.append((self.queued, target, values.clone()))
        return target

    def wait(self, what, until=float("inf")):
        _log("wait", what)
        with self._lock:
            while self._copies and self._copies[0][0] <= until:
                _, target, values = self._copies.popleft()
                target.copy_(values)


_STREAM = _Stream()


class _Backend(_DummyBackendModule):
    class Event:
        def __init__(self, enable_timing=False, blocking=False):
            pass

        def record(self):
            self._queued, self._seconds = _STREAM.queued, time.perf_counter()

        def synchronize(self):
            _STREAM.wait("event", self._queued)

        def elapsed_time(self, end):
            return 1000 * (end._seconds - self._seconds)


class Simulated(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        tensor = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(),
            dtype=values.dtype, device=f"{NAME}:0",
        )  # fmt: skip
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"Simulated({self.held})"

    def tolist(self):
        _STREAM.wait("tolist")
        return self.held.tolist()

    def __deepcopy__(self, memo):
        copy = Simulated(self.held.clone())
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(copy, self.requires_grad)
        return copy

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        USED.add(func.__name__)
        if func not in _CROSSING:
            # CUDA takes indices from the CPU, but no CPU tensor takes them from CUDA.
            _refuse_cpu_tensors(func, (args[0], args[2:]) if func in _INDEXING else (args, kwargs))
        held, options = tree_map_only(Simulated, lambda each: each.held, (args, dict(kwargs)))
        target = options.get("device")
        if target is not None:
            options["device"] = torch.device("cpu")
        result = func(*held, **options)
        if func in _CROSSING:
            result = _cross(func, args, kwargs, result)
        elif func in _CONVOLUTIONS:
            _log("convolution", tuple(args[0].shape))
        elif func.__name__.partition(".")[0] in _WAITING or _waits_for_indices(func, args):
            _STREAM.wait(func.__name__)
        if func is aten.copy_.default:
            return args[0]
        if result is None or (target is not None and target.type == "cpu"):
            return result
        wrapped = tree_map_only(torch.Tensor, Simulated, result)
        return return_and_correct_aliasing(func, args, kwargs, wrapped)


def _cross(func, args, kwargs, result):
    """Log a copy between the host and the device, and delay it if it may be."""
    if func is aten.copy_.default:
        source, to_host, non_blocking = args[1], not isinstance(args[0], Simulated), any(args[2:])
    else:
        source, non_blocking = args[0], kwargs.get("non_blocking")
        to_host = (kwargs.get("device") or source.device).type == "cpu"
    if not isinstance(source, Simulated):
        _upload(source, non_blocking)
    elif to_host and not non_blocking:
        _STREAM.wait("copy to the host")
    elif to_host and func is aten._to_copy.default:
        return _STREAM.copy_later(result)
    return result


def _upload(source, non_blocking):
    _log("upload", tuple(source.shape))
    if not non_blocking:
        _STREAM.wait("copy to the device")


def _waits_for_indices(func, args):
    """A mask's size depends on its values, and indices on the CPU are copied with blocking."""
    indices = [each for each in args[1] if each is not None] if func in _INDEXING else []
    return any(each.dtype == torch.bool or not isinstance(each, Simulated) for each in indices)


def _refuse_cpu_tensors(func, arguments):
    for each in tree_leaves(arguments):
        if isinstance(each, torch.Tensor) and not isinstance(each, Simulated) and each.ndim:
            raise RuntimeError(f"{func} got tensors on two devices: {NAME} and cpu")


def _on_the_device(name):
    packet, _, overload = name.partition(".")
    factory = getattr(getattr(aten, packet), overload or "default")

    def make(*args, **kwargs):
        return Simulated(factory(*args, **kwargs | {"device": torch.device("cpu")}))

    return make


def _copy(source, target, non_blocking=False):
    """`torch.tensor` copies with Python's dispatch turned off."""
    _upload(source, non_blocking)
    target.held.copy_(source)
    return target


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install():
    """Make `device="simulated"` work. Returns what must be kept alive."""
    import pipeline.device

    _setup_privateuseone_for_python_backend(NAME, _Backend())
    library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES:
        library.impl(name, _on_the_device(name), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    torch.Generator = _Generator
    torch.Tensor.pin_memory = torch.Tensor.clone
    pipeline.device.DEVICES += (NAME,)
    return library
