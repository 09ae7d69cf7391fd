"""A hash of a live module's code and settings, to recognise it when it is registered again.

Settings are whatever determines its outputs besides the state dict: attributes such as a
temperature, non-persistent buffers, and the globals, closures and defaults of the user's code.
"""

import argparse
import dataclasses
import functools
import hashlib
import numbers
import os
import types
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.models.network import Network, probe_images
from pipeline.models.spec import NetworkSpec
from pipeline.models.user_code import is_installed
from store.db.files import key

_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_modules", "_buffers", "_parameters"}
_NAMESPACES = (argparse.Namespace, types.SimpleNamespace)


def fingerprint(code: str, body: nn.Module, spec: NetworkSpec) -> str:
    """Hash a module's `code` digest and its settings. This runs `body`, so pass a copy.

    State that changes between forward passes, such as a cached activation, is ignored.
    """
    states = []
    for images in probe_images(spec.preprocess, 4).split(2):
        with torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            Network(body, spec)(images)
        states.append(_Describer(body).describe(body))
    return key(code, _unchanged(*states))


def _unchanged(one: Any, other: Any) -> Any:
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        return {name: _unchanged(one[name], other[name]) for name in one}
    return one if one == other else None


class _Describer:
    """Converts an object graph to nested dicts of strings."""

    def __init__(self, body: nn.Module) -> None:
        weights = body.state_dict(keep_vars=True).values()
        # Kept alive, so that no later object takes the id of one.
        self._seen: dict[int, Any] = {id(each): each for each in weights}

    def describe(self, value: Any) -> Any:
        if isinstance(value, str):
            return None if os.sep in value else value  # ignore paths
        if isinstance(value, numbers.Number | np.generic | Enum | torch.dtype | slice | range):
            return str(value)
        if isinstance(value, tuple | set | frozenset):
            items = value if isinstance(value, tuple) else sorted(value, key=repr)
            return {str(place): self.describe(each) for place, each in enumerate(items)}
        if id(value) in self._seen:
            return None
        if isinstance(value, Tensor | np.ndarray):
            return _array_digest(value)
        if isinstance(value, type | types.FunctionType) and not _is_user_code(value):
            return value.__qualname__
        if isinstance(value, types.BuiltinFunctionType):
            return value.__name__
        if (parts := _children(value)) is None:
            return None
        self._seen[id(value)] = value
        return {name: self.describe(parts[name]) for name in sorted(parts)}


def _is_user_code(code: Any) -> bool:
    return not is_installed(code.__module__ or "__main__")


def _children(value: Any) -> dict[str, Any] | None:
    """Return a value's contents by name, or None for other libraries' objects, such as loggers."""
    if isinstance(value, list):
        return {str(place): each for place, each in enumerate(value)}
    if isinstance(value, dict):
        return {_key_text(name): each for name, each in value.items()}
    if isinstance(value, nn.Module):
        own = {name: each for name, each in vars(value).items() if name not in _MODULE_INTERNALS}
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        return own | {"__class__": type(value), "__hooks__": hooks}
    if isinstance(value, type):
        own = {n: each for n, each in vars(value).items() if n == "__call__" or n[:2] != "__"}
        return own | {"__bases__": value.__bases__}
    if isinstance(value, types.FunctionType):
        return _function_state(value)
    if isinstance(value, functools.partial):
        return {"function": value.func, "arguments": value.args, "keywords": value.keywords}
    if isinstance(value, types.MethodType | staticmethod | classmethod):
        return {"function": value.__func__, "self": getattr(value, "__self__", None)}
    if isinstance(value, property):
        return {"function": value.fget}
    kind = type(value)
    is_record = dataclasses.is_dataclass(value) or isinstance(value, _NAMESPACES)
    if is_record or kind.__name__.endswith("Config") or _is_user_code(kind):
        return {**getattr(value, "__dict__", {}), "__class__": kind}
    return None


def _key_text(name: Any) -> str:
    return str(name) if isinstance(name, str | numbers.Number | tuple) else type(name).__name__


def _function_state(function: types.FunctionType) -> dict[str, Any]:
    names = _names_used(function.__code__)
    found = {name: function.__globals__[name] for name in names & function.__globals__.keys()}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:  # not yet assigned
            continue
    for name, value in found.items():
        if isinstance(value, types.ModuleType) and not is_installed(value.__name__):
            found[name] = {each: vars(value)[each] for each in names & vars(value).keys()}
    return found | {"__defaults__": (function.__defaults__, function.__kwdefaults__)}


def _names_used(code: types.CodeType) -> set[str]:
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return set(code.co_names).union(*map(_names_used, inner))


def _array_digest(array: Any) -> str | None:
    if isinstance(array, Tensor):
        if array.is_quantized or array.layout != torch.strided or array.is_meta:
            return None
        array = (array.float() if array.is_floating_point() else array).numpy(force=True)
    if array.dtype.hasobject:
        return None
    return key(array.shape, hashlib.sha256(array.tobytes()).hexdigest())
