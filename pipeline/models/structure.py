"""Copy, pickle and store live modules.

A module's *structure* is its cloudpickle without the weights. Code that is not installed is pickled
by value, so the script or notebook that defined it is no longer needed. Nothing here runs or
modifies the original module.

Stored pickles refer to `Serial`, `same`, `scripted`, `tensor` and `_deep_copy` in this module by
name: never move or rename them.
"""

import dis
import hashlib
import io
import json
import pickle
import sys
import types
import uuid
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import torch
from torch import Tensor, nn

from pipeline.models.user_code import files_read, is_installed, modules_imported
from store.db.files import atomic_write, key
from store.errors import UserError, comma_list

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PROTOCOL = 4


STRUCTURE_SUFFIX = ".module"
"""Suffix of a structure's file: one line of JSON, followed by the pickle."""


_MAX_BYTES = 1 << 30
"""Size limit for a structure."""


_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_IN_THIS_PROCESS: dict[str, "Structure"] = {}
"""Structures that could not be written to disk, by file name."""


@dataclass(frozen=True)
class Structure:
    """A pickled module."""

    pickled: bytes
    fingerprint: str = ""
    """Hash of its class names and bytecode, which is the same in every process."""
    held: tuple[Any, ...] = ()
    """Objects that the pickle only refers to, such as locks. They exist only in this process."""
    imports: frozenset[str] = frozenset()
    """Modules that it needs but that are not installed."""

    def build(self) -> nn.Module:
        """Unpickle the module. Weights that were left out are zeros."""
        module: nn.Module = _Unpickler(self).load()
        # The default deepcopy fails on locks, and leaves closures over `self` on the original.
        vars(module)["__deepcopy__"] = partial(_deep_copy, module)
        return module


def structure_of(module: nn.Module) -> Structure:
    """Pickle a module without the values of its state dict."""
    state = module.state_dict(keep_vars=True).values()
    return _pickle_module(module, {id(each): each for each in state}, float32=False)


def copy_of(module: nn.Module, float32: bool = False) -> nn.Module:
    """Return an independent copy of a module, on the CPU and without gradients."""
    return _pickle_module(module, None, float32).build()


def unwrapped(module: nn.Module) -> nn.Module:
    """Return the network inside DataParallel, DistributedDataParallel or torch.compile."""
    if isinstance(module, _PARALLEL):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod") if "_orig_mod" in module._modules else None
    return module if inner is None else unwrapped(inner)


def structure_digest(structure: Structure) -> str:
    """Hash a pickled module. One with unpicklable parts gets a new hash every time."""
    # Those parts are not in the bytes, and may be the only difference between two modules.
    held = uuid.uuid4().hex if structure.held else None
    return key(hashlib.sha256(structure.pickled).hexdigest(), held)


def why_unstorable(structure: Structure, trial: Callable[[nn.Module], object]) -> str | None:
    """Return the reason why another process could not run a structure, or None if it could.

    `trial` runs the built module once, to reveal what it imports and reads.
    """
    if structure.held:
        kinds = comma_list(sorted({type(each).__qualname__ for each in structure.held}))
        return f"it holds what cannot be pickled ({kinds})"
    if len(structure.pickled) > _MAX_BYTES:
        return f"it refers to over {_MAX_BYTES >> 30} GiB of data besides its weights"
    network = structure.build()
    with modules_imported() as imported, files_read() as read:
        trial(network)
    if needed := imported | structure.imports:
        return f"it imports {comma_list(sorted(needed))} while it runs, which is not installed"
    return f"it reads {comma_list(sorted(read))} while it runs" if read else None


def save_structure(structure: Structure, name: str, obstacle: str | None, path: Path) -> None:
    """Write a structure to a file.

    If there is an `obstacle` (see `why_unstorable`), only that reason is written, and the structure
    stays in this process's memory.
    """
    assert path.suffix == STRUCTURE_SUFFIX
    pickled = structure.pickled
    if obstacle:
        _IN_THIS_PROCESS[path.name], pickled = structure, b""
    header = {
        "name": name,
        "obstacle": obstacle,
        # Bytecode belongs to one version of Python.
        "python": _PYTHON if b"CodeType" in pickled else None,
        "checksum": hashlib.sha256(pickled).hexdigest(),
    }
    with atomic_write(path) as partial:
        partial.write_bytes(json.dumps(header).encode() + b"\n" + pickled)


def load_structure(path: Path) -> tuple[str, Structure]:
    """Read a file written by `save_structure`, and return its name and structure."""
    if not path.is_file():
        raise UserError(f"The stored module {path} is missing. Register it again.")
    damaged = f"The stored module {path} is damaged. Register it again."
    line, _, pickled = path.read_bytes().partition(b"\n")
    try:
        header = json.loads(line)
        name, obstacle = header["name"], header["obstacle"]
        python, checksum = header["python"], header["checksum"]
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(damaged) from error
    if obstacle and path.name not in _IN_THIS_PROCESS:
        raise UserError(
            f"{name} could not be stored, since {obstacle}, so only the process that gave it can "
            "run it. In Python, register the same modules under the same name again: the run "
            "keeps its results."
        )
    if checksum != hashlib.sha256(pickled).hexdigest():
        raise UserError(damaged)
    if python not in (None, _PYTHON):
        raise UserError(
            f"{name} was stored as code of Python {python}, and this is {_PYTHON}. Use "
            f"Python {python}, or register it again."
        )
    return name, _IN_THIS_PROCESS[path.name] if obstacle else Structure(pickled)


def is_structure_intact(path: Path) -> bool:
    """Verify the checksum of a structure's file, without unpickling it."""
    try:
        header, _, pickled = path.read_bytes().partition(b"\n")
        return bool(json.loads(header)["checksum"] == hashlib.sha256(pickled).hexdigest())
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False


class Serial(nn.Module):
    """Replaces a DataParallel inside a network, with the same weight names."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.module(*arguments, **options)


def same(value: Any) -> Any:
    """Return `value`. It lets a wrapper be unpickled as the object that it wraps."""
    return value


def scripted(saved: bytes) -> Any:
    """Unpickle a TorchScript module."""
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.load(io.BytesIO(saved), map_location="cpu")


def tensor(
    shape: tuple[int, ...], dtype: torch.dtype, requires_grad: bool | None, values: bytes | None
) -> Tensor:
    """Unpickle a tensor, or a parameter if `requires_grad` is not None. No `values` means zeros."""
    data = torch.zeros(shape, dtype=dtype)
    if values:
        data = torch.frombuffer(bytearray(values), dtype=dtype).reshape(shape).clone()
    return data if requires_grad is None else nn.Parameter(data, requires_grad)


def _deep_copy(module: nn.Module, _memo: object) -> nn.Module:
    """The `__deepcopy__` of modules returned by `Structure.build`."""
    return copy_of(module)


def _pickle_module(
    module: nn.Module, weights: Mapping[int, Any] | None, float32: bool
) -> Structure:
    pickler = _Pickler(buffer := io.BytesIO(), weights, float32)
    with _user_code_by_value():
        pickler.dump(module)
    fingerprint = key([type(each).__name__ for each in module.modules()], sorted(pickler.code))
    return Structure(
        buffer.getvalue(), fingerprint, tuple(pickler.held), frozenset(pickler.imports)
    )


@contextmanager
def _user_code_by_value() -> Iterator[None]:
    already = cloudpickle.list_registry_pickle_by_value()
    own = [
        module
        for name, module in list(sys.modules.items())
        if "." not in name and name not in already and not is_installed(name)
        if isinstance(module, types.ModuleType) and module.__name__ == name
    ]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        yield
    finally:
        for module in own:
            cloudpickle.unregister_pickle_by_value(module)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickler that handles tensors, wrappers and unpicklable objects.

    With `weights=None` (for copying), each tensor is cloned and passed by reference. Otherwise (for
    storing), the tensors in `weights` lose their values and the rest are pickled.
    """

    def __init__(self, file: io.BytesIO, weights: Mapping[int, Any] | None, float32: bool) -> None:
        super().__init__(file, _PROTOCOL)
        self._weights, self._float32 = weights, float32
        self.held: list[Any] = []
        self.imports: set[str] = set()
        self.code: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _Reference:
            self.held.append(value.value)
            return len(self.held) - 1
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):
            return _reduce_module(value)
        if isinstance(value, types.CodeType):
            return self._code(value)
        if isinstance(value, types.FunctionType) and hasattr(value, "_torchdynamo_orig_callable"):
            return same, (value._torchdynamo_orig_callable,)
        if isinstance(value, type | types.FunctionType):
            reduced = super().reducer_override(value)
            if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
                # Keep local paths out of bundles. A function that uses them still gets them.
                _code, namespace, *_ = reduced[1]
                for name in ("__file__", "__path__"):
                    namespace.pop(name, None)
            return _as_new_class(reduced)
        if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
            content = {n: v for n, v in vars(value).items() if not n.startswith("__")}
            return types.ModuleType, (value.__name__,), content
        if isinstance(value, types.BuiltinFunctionType):
            if value.__module__ and not is_installed(value.__module__):
                self.imports.add(value.__module__)
            return NotImplemented
        try:
            if reduce := self.dispatch_table.get(type(value)):
                return reduce(value)
            return value.__reduce_ex__(_PROTOCOL)
        except Exception:  # locks, open files and generators each raise a different error
            return same, (_Reference(value),)

    def _tensor(self, value: Tensor) -> Any:
        data = value.detach()
        dtype = torch.float32 if self._float32 and data.is_floating_point() else data.dtype
        if data.is_quantized or data.layout != torch.strided:
            return data.cpu().__reduce_ex__(_PROTOCOL)
        requires_grad = value.requires_grad if isinstance(value, nn.Parameter) else None
        if self._weights is None:
            copy = data.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            return same, (
                _Reference(copy if requires_grad is None else nn.Parameter(copy, requires_grad)),
            )
        values = None
        if id(value) not in self._weights:
            values = data.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return tensor, (tuple(data.shape), dtype, requires_grad, values)

    def _code(self, code: types.CodeType) -> Any:
        if self._weights is not None:  # a copy needs no fingerprint
            steps = [
                (each.opname, _constant_text(each.argval))
                for each in dis.get_instructions(code)
                if each.opname != "NOP"
            ]
            self.code.add(key(code.co_name, steps))
        # A notebook's cells have another file name in every session.
        return self.dispatch_table[types.CodeType](code.replace(co_filename="<stored module>"))


@dataclass(frozen=True)
class _Reference:
    """Marks an object that is passed by reference instead of being pickled."""

    value: Any


def _constant_text(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return value.co_name
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _reduce_module(module: nn.Module) -> Any:
    if isinstance(module, _PARALLEL):
        return Serial, (module.module,)
    if isinstance(module, torch.jit.ScriptModule):
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(module, saved := io.BytesIO())
        return scripted, (saved.getvalue(),)
    if (inner := unwrapped(module)) is not module:
        return same, (inner,)
    if nn.utils.parametrize.is_parametrized(module):
        # torch forbids pickling it only because its class is created at run time.
        return object.__new__, (type(module),), vars(module)
    return NotImplemented


def _as_new_class(reduced: Any) -> Any:
    """Make cloudpickle create a new class on load, instead of overwriting the caller's class."""
    if reduced is NotImplemented or not reduced[0].__name__.startswith("_make_skeleton"):
        return reduced
    make, (*arguments, _tracker, extra), *rest = reduced
    return make, (*arguments, None, extra), *rest


class _Unpickler(pickle.Unpickler):
    def __init__(self, structure: Structure) -> None:
        super().__init__(io.BytesIO(structure.pickled))
        self._held = structure.held

    def persistent_load(self, place: int) -> Any:
        return self._held[place]
