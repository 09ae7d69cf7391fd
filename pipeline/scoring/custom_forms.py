"""A user's score as a function, a class or an object: its settings, and its fitting step."""

import copy
import inspect
import json
import math
import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.scores.declaration import INPUTS
from pipeline.scores.fit import Fit, Head
from pipeline.scores.settings import Value
from pipeline.scoring.custom_code import Function, signature_of
from store.errors import UserError, unknown

FIT_INPUTS = ("features", "labels", "head")
"""What a `fit` method can ask for."""


def _is_function(code: Function) -> bool:
    return inspect.isroutine(code) or isinstance(code, partial)


def _method_signature(code: Function, name: str) -> inspect.Signature:
    method = getattr(code, name)
    signature = signature_of(method)
    if inspect.isclass(code) and inspect.isfunction(inspect.getattr_static(code, name, None)):
        return signature.replace(parameters=list(signature.parameters.values())[1:])
    return signature


def call_signature(code: Function) -> inspect.Signature:
    """The parameters with which a function, an object or a class's objects are called."""
    if not inspect.isclass(code):
        return signature_of(code)
    return _method_signature(code, "forward" if issubclass(code, nn.Module) else "__call__")


def required(signature: inspect.Signature) -> set[str]:
    """The parameters that have no default."""
    return {
        each.name
        for each in signature.parameters.values()
        if each.default is each.empty and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }


def has_fit(code: Function) -> bool:
    """Whether it has a method of that name, whatever its parameters."""
    return not _is_function(code) and callable(getattr(code, "fit", None))


def fit_inputs(code: Function) -> list[str]:
    """What its `fit` method asks for. Empty if it has none that can be called."""
    if not has_fit(code):
        return []
    signature = _method_signature(code, "fit")
    if required(signature) - set(FIT_INPUTS) or "features" not in signature.parameters:
        return []
    return [name for name in signature.parameters if name in FIT_INPUTS]


def defaults_of(code: Function) -> dict[str, Value]:
    """Its settings: the defaults of a function or a class, or the attributes of an object."""
    if _is_function(code) or inspect.isclass(code):
        signature = inspect.signature(code) if inspect.isclass(code) else signature_of(code)
        found = {name: each.default for name, each in signature.parameters.items()}
    else:
        found = {**vars(type(code)), **getattr(code, "__dict__", {})}
    hidden = (*INPUTS["member"], "training")
    return {
        name: value
        for name, value in found.items()
        if isinstance(value, Value) and name not in hidden and not name.startswith("_")
    }


def setting_value(score: str, code: Function, name: str, given: Any) -> Value:
    """A value for one of a score's settings, of the kind of its default. Text is read as that."""
    defaults = defaults_of(code)
    if name not in defaults:
        remedy = "" if defaults else "It has none: a setting is a parameter with a default."
        raise unknown(f"setting of {score!r}", name, defaults, remedy)
    value = given.item() if isinstance(given, np.generic) else given
    if isinstance(value, str) and not isinstance(defaults[name], str):
        with suppress(ValueError):
            value = json.loads(value.lower()) if value.isalpha() else _number(value)
    finite = not isinstance(value, float) or math.isfinite(value)
    if not (isinstance(value, Value) and finite and _kind(value) == _kind(defaults[name])):
        kind = _kind(defaults[name])
        raise UserError(f"The setting {name!r} of {score!r} is {kind}, not {given!r}.")
    return value


def _number(text: str) -> int | float:
    return int(text) if text.strip().lstrip("+-").isdigit() else float(text)


def _kind(value: object) -> str | None:
    if isinstance(value, bool):
        return "true or false"
    if isinstance(value, int | float):
        return "a number"
    return "text" if isinstance(value, str) else None


def candidates_of(score: str, code: Function) -> dict[str, list[Value]]:
    """The values that tuning tries, from its attribute `candidates`."""
    given = getattr(code, "candidates", {})
    listing = (list, tuple, range, np.ndarray)
    if not isinstance(given, Mapping) or not all(isinstance(v, listing) for v in given.values()):
        raise UserError(f"The candidates of {score!r} must be like {{'power': [1, 2, 4]}}.")
    return {
        name: [setting_value(score, code, name, each) for each in values]
        for name, values in given.items()
    }


def configured(code: Function, values: Mapping[str, Value], fresh: bool) -> Function:
    """What to call, with these settings. With `fresh`, it may be changed without harm."""
    if inspect.isclass(code):
        return cast(Function, code(**values))
    if _is_function(code):
        return partial(code, **values)
    if not (values or fresh):
        return code
    made = copy.deepcopy(code)
    for name, value in values.items():
        setattr(made, name, value)
    return made


@dataclass(frozen=True)
class FittedObject:
    """A user's object after its `fit`. A bundle keeps its tensors and numbers."""

    score: Function

    def _asdict(self) -> dict[str, Any]:
        own = getattr(self.score, "__dict__", {})
        return {name: v for name, v in own.items() if isinstance(v, Tensor | int | float)}


def fit_arguments(wanted: list[str], fit: Fit, head: Head | None) -> dict[str, Any]:
    """The inputs of a `fit` method, as copies."""
    fit = fit.labelled if "labels" in wanted else fit
    arguments: dict[str, Any] = {"features": fit.bank.double()}
    if "labels" in wanted:
        arguments["labels"] = fit.bank_classes.long().clone()
    if head is not None:
        arguments["head"] = Head(head.weight.clone(), head.bias.clone())
    return arguments


@contextmanager
def repeatably() -> Iterator[None]:
    """Seed the global generators for a block, which may take gradients, and put them back."""
    states = random.getstate(), np.random.get_state()  # noqa: NPY002 (the user's code may use it)
    with torch.random.fork_rng([]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        random.seed(0)
        np.random.seed(0)  # noqa: NPY002
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])  # noqa: NPY002
