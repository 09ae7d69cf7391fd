"""A live module without its weights, as bytes from which any process can build it again.

cloudpickle does the work. Code that is not installed goes in by value, so the file or notebook
that defined it is no longer needed. Nothing here runs or changes the module that it is given.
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

from pipeline.models.user_code import (
    files_read,
    is_installed,
    modules_imported,
)
from store.db.files import key, whole_file
from store.errors import listed

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_PROTOCOL = 4


class Serial(nn.Module):
    """Stands for a DataParallel inside a network. Stored structures name this class."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *arguments: Any, **options: Any) -> Any:
        return self.module(*arguments, **options)


def same(value: Any) -> Any:
    """Unpickles a wrapper as what it wraps. Stored structures name this function."""
    return value


def scripted(saved: bytes) -> Any:
    """Unpickles a TorchScript module. Stored structures name this function."""
    with warnings.catch_warnings(action="ignore"):
        return torch.jit.load(io.BytesIO(saved), map_location="cpu")


def unwrapped(module: nn.Module) -> nn.Module:
    """The network inside DataParallel, DistributedDataParallel and torch.compile."""
    if isinstance(module, _PARALLEL):
        return unwrapped(module.module)
    inner = module._modules.get("_orig_mod") if "_orig_mod" in module._modules else None
    return module if inner is None else unwrapped(inner)


@dataclass(frozen=True)
class Structure:
    """A pickled module."""

    pickled: bytes
    fingerprint: str = ""
    """A hash of its classes' names and its code, which is the same in every process."""
    held: tuple[Any, ...] = ()
    """What the pickle points at instead of holding, and so only this process has."""
    imports: frozenset[str] = frozenset()
    """The modules that it needs and that are not installed."""

    def build(self) -> nn.Module:
        """The module, with zeros for weights that were left out."""
        module: nn.Module = _Unpickler(self).load()
        # deepcopy fails on a lock, and leaves a lambda that uses `self` pointing at the original.
        vars(module)["__deepcopy__"] = partial(_deep_copy, module)
        return module


def copy_of(module: nn.Module, float32: bool = False) -> nn.Module:
    """An independent copy on the CPU, without gradients."""
    return _pickled(module, None, float32).build()


def structure_of(module: nn.Module) -> Structure:
    """A module without the values of its state dict."""
    state = module.state_dict(keep_vars=True).values()
    return _pickled(module, {id(each): each for each in state}, float32=False)


def _deep_copy(module: nn.Module, _memo: object) -> nn.Module:
    """A built module's `__deepcopy__`. Stored structures name this function."""
    return copy_of(module)


def _pickled(module: nn.Module, weights: Mapping[int, Any] | None, float32: bool) -> Structure:
    pickler = _Pickler(buffer := io.BytesIO(), weights, float32)
    with _own_code_by_value():
        pickler.dump(module)
    fingerprint = key([type(each).__name__ for each in module.modules()], sorted(pickler.code))
    return Structure(
        buffer.getvalue(), fingerprint, tuple(pickler.held), frozenset(pickler.imports)
    )


@contextmanager
def _own_code_by_value() -> Iterator[None]:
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
    """With `weights` None, all tensors are held. Else those are left out, and the rest pickled."""

    def __init__(self, file: io.BytesIO, weights: Mapping[int, Any] | None, float32: bool) -> None:
        super().__init__(file, _PROTOCOL)
        self._weights, self._float32 = weights, float32
        self.held: list[Any] = []
        self.imports: set[str] = set()
        self.code: set[str] = set()

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _Held:
            self.held.append(value.value)
            return len(self.held) - 1
        return None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._tensor(value)
        if isinstance(value, nn.Module):
            return _module(value)
        if isinstance(value, types.CodeType):
            return self._code(value)
        if isinstance(value, types.FunctionType) and hasattr(value, "_torchdynamo_orig_callable"):
            return same, (value._torchdynamo_orig_callable,)
        if isinstance(value, type | types.FunctionType):
            reduced = super().reducer_override(value)
            if isinstance(value, types.FunctionType) and reduced is not NotImplemented:
                # Bundles carry no paths. A function that reads these gets them with its state.
                _code, namespace, *_ = reduced[1]
                for name in ("__file__", "__path__"):
                    namespace.pop(name, None)
            return _untracked(reduced)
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
        except Exception:  # locks, open files, generators: each refuses in its own way
            return same, (_Held(value),)

    def _tensor(self, value: Tensor) -> Any:
        data = value.detach()
        dtype = torch.float32 if self._float32 and data.is_floating_point() else data.dtype
        if data.is_quantized or data.layout != torch.strided:
            return data.cpu().__reduce_ex__(_PROTOCOL)
        learns = value.requires_grad if isinstance(value, nn.Parameter) else None
        if self._weights is None:
            copy = data.to("cpu", dtype, copy=True, memory_format=torch.contiguous_format)
            return same, (_Held(copy if learns is None else nn.Parameter(copy, learns)),)
        values = None
        if id(value) not in self._weights:
            values = data.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return tensor, (tuple(data.shape), dtype, learns, values)

    def _code(self, code: types.CodeType) -> Any:
        steps = [
            (each.opname, _constant(each.argval))
            for each in dis.get_instructions(code)
            if each.opname != "NOP"
        ]
        self.code.add(key(code.co_name, steps))
        # A notebook's cells have another file name in every session.
        return self.dispatch_table[types.CodeType](code.replace(co_filename="<stored module>"))


@dataclass(frozen=True)
class _Held:
    value: Any


def tensor(
    shape: tuple[int, ...], dtype: torch.dtype, learns: bool | None, values: bytes | None
) -> Tensor:
    """Unpickles a tensor, or a parameter if `learns` is set. Stored structures name this."""
    data = torch.zeros(shape, dtype=dtype)
    if values:
        data = torch.frombuffer(bytearray(values), dtype=dtype).reshape(shape).clone()
    return data if learns is None else nn.Parameter(data, learns)


def _constant(value: Any) -> str:
    if isinstance(value, types.CodeType):
        return value.co_name
    return repr(sorted(map(repr, value)) if isinstance(value, frozenset) else value)


def _module(module: nn.Module) -> Any:
    if isinstance(module, _PARALLEL):
        return Serial, (module.module,)
    if isinstance(module, torch.jit.ScriptModule):
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(module, saved := io.BytesIO())
        return scripted, (saved.getvalue(),)
    if (inner := unwrapped(module)) is not module:
        return same, (inner,)
    if nn.utils.parametrize.is_parametrized(module):
        # It refuses to be pickled only because its class is made at run time.
        return object.__new__, (type(module),), vars(module)
    return NotImplemented


def _untracked(reduced: Any) -> Any:
    """cloudpickle would load a class into the caller's own class, replacing its methods."""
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


STRUCTURE_SUFFIX = ".module"
"""The suffix of a live module's file in a run's folder."""


MAX_STRUCTURE = 1 << 30
"""The bytes that a module may take besides its weights."""


_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"

_IN_THIS_PROCESS: dict[str, Structure] = {}
"""The structures that could not be stored, by their file's name."""


Trial = Callable[[nn.Module], object]


def structure_digest(structure: Structure) -> str:
    """Hash a pickled module. One with unpicklable parts gets a new hash every time."""
    # What is held is not in the bytes, and may be all that tells two modules apart.
    held = uuid.uuid4().hex if structure.held else None
    return key(hashlib.sha256(structure.pickled).hexdigest(), held)


def why_unstorable(structure: Structure, trial: Trial) -> str | None:
    """Why another process could not run a structure. `trial` runs a network once."""
    if structure.held:
        kinds = listed(sorted({type(each).__qualname__ for each in structure.held}))
        return f"it holds what cannot be pickled ({kinds})"
    if len(structure.pickled) > MAX_STRUCTURE:
        return f"it refers to over {MAX_STRUCTURE >> 30} GiB of data besides its weights"
    network = structure.build()
    with modules_imported() as imported, files_read() as read:
        trial(network)
    if needed := imported | structure.imports:
        return f"it imports {listed(sorted(needed))} while it runs, which is not installed"
    return f"it reads {listed(sorted(read))} while it runs" if read else None


def save_structure(structure: Structure, name: str, obstacle: str | None, path: Path) -> None:
    """Write a structure. With an obstacle, write that, and keep the structure in this process."""
    assert path.suffix == STRUCTURE_SUFFIX
    pickled = structure.pickled
    if obstacle:
        _IN_THIS_PROCESS[path.name], pickled = structure, b""
    facts = {
        "name": name,
        "obstacle": obstacle,
        # Bytecode belongs to one version of Python.
        "python": _PYTHON if b"CodeType" in pickled else None,
        "checksum": hashlib.sha256(pickled).hexdigest(),
    }
    with whole_file(path) as partial:
        partial.write_bytes(json.dumps(facts).encode() + b"\n" + pickled)


def is_structure_intact(path: Path) -> bool:
    """Check a stored module, which is a line of JSON and then a pickle, without loading it."""
    try:
        header, _, pickled = path.read_bytes().partition(b"\n")
        return bool(json.loads(header)["checksum"] == hashlib.sha256(pickled).hexdigest())
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return False
