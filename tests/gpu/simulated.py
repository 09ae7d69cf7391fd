"""A stand-in for a GPU, for a whole process. Its tensors compute on the CPU.

Like CUDA's, they refuse to mix with the CPU's and to become NumPy arrays. Unlike meta or fake
tensors they have values, so whole jobs run on them, branches and all.
"""

import torch
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "simulated"
USED = set()
"""The operators that have run on the device."""

aten = torch.ops.aten

_CROSSING = (aten.copy_.default, aten._to_copy.default)
_INDEXING = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)
_FACTORIES = ("empty.memory_format", "empty_strided", "arange", "arange.start", "eye")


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
        if func is aten.copy_.default:
            return args[0]
        if result is None or (target is not None and target.type == "cpu"):
            return result
        wrapped = tree_map_only(torch.Tensor, Simulated, result)
        return return_and_correct_aliasing(func, args, kwargs, wrapped)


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
    target.held.copy_(source)
    return target


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)


def install():
    """Make `device="simulated"` work. Returns what must be kept alive."""
    import pipeline.device

    _setup_privateuseone_for_python_backend(NAME)
    library = torch.library.Library("aten", "IMPL")
    for name in _FACTORIES:
        library.impl(name, _on_the_device(name), "PrivateUse1")
    library.impl("_copy_from", _copy, "PrivateUse1")
    torch.Generator = _Generator
    pipeline.device.DEVICES += (NAME,)
    return library
