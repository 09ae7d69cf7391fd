"""Python's natural values as the plain ones that the core takes, converted once, at the edge."""

import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

from store.errors import UserError
from store.wording import option

_KINDS: dict[type, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a text",
}


class PlainArguments:
    """The public methods of a subclass get plain values, of the types that they are annotated with.

    So `batch_size=np.int64(8)`, `false_alarm="0.05"` and `device=torch.device("cpu")` all work,
    `overwrite="False"` is false, and None stands for the default.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name, method in list(vars(cls).items()):
            if inspect.isfunction(method) and not name.startswith("_"):
                setattr(cls, name, _converting(method))


def _converting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        parameters = inspect.signature(method).parameters
        places = [each for each in parameters.values() if each.kind < each.VAR_POSITIONAL]
        given = [_converted(*pair) for pair in zip(places, arguments, strict=False)]
        for name, value in keywords.items():
            known = parameters.get(name)
            keywords[name] = _converted(known, value) if known else _plain(value)
        return method(*given, *arguments[len(given) :], **keywords)

    return call


def _plain(value: Any) -> Any:
    """A scalar, a device or a number type of NumPy or torch as a number or a text."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, type):
        return value.item()
    if type(value).__module__ == "torch" and type(value).__name__ in ("device", "dtype"):
        return str(value).removeprefix("torch.")
    return value


def _converted(parameter: inspect.Parameter, value: Any) -> Any:
    if value is None and parameter.default is not parameter.empty:
        return parameter.default
    value = _plain(value)
    kind = next((each for each in _KINDS if parameter.annotation in (each, each | None)), None)
    if kind is None or type(value) is kind:
        return value
    from pydantic import TypeAdapter, ValidationError

    refusal = UserError(f"{option(parameter.name)} takes {_KINDS[kind]}, not {value!r}.")
    if isinstance(value, bool):
        raise refusal
    try:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        return TypeAdapter(kind).validate_python(text)
    except ValidationError as error:
        raise refusal from error
