"""How the public methods get their arguments: from a request dataclass, as plain Python values."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import MISSING, dataclass, fields
from inspect import Parameter
from numbers import Integral
from typing import Any, Concatenate, ParamSpec, TypeVar, dataclass_transform, get_args

from pipeline.flags import Argument, Flag, Hyperparameter
from store.errors import UserError, unknown
from store.wording import option

PathLike = str | os.PathLike[str]
Names = str | Iterable[str] | None
Numbers = int | Iterable[int] | None
Members = Iterable[int] | str | None

_Fields = ParamSpec("_Fields")
_Owner = TypeVar("_Owner")
_Request = TypeVar("_Request")
_Result = TypeVar("_Result")

_SCALARS: dict[type, str] = {
    bool: "True or False",
    int: "a whole number",
    float: "a number",
    str: "a text",
}


@dataclass_transform(frozen_default=True, eq_default=False)
def request_class(cls: type[_Request]) -> type[_Request]:
    """Make a frozen dataclass of a command's arguments. Each field is annotated with a `Flag`."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)


def parameters_of(request: Any) -> list[tuple[Parameter, Flag]]:
    """Each field of a request class as a method's parameter, with its flag."""
    found = []
    for field in fields(request):
        annotation, flag = get_args(field.type)
        annotation = getattr(annotation, "__forward_arg__", annotation)
        default = Parameter.empty if field.default is MISSING else field.default
        kind: Any = Parameter.KEYWORD_ONLY if field.kw_only else Parameter.POSITIONAL_OR_KEYWORD
        if isinstance(flag, Hyperparameter):
            annotation, default = (scalar_type(annotation) or str) | None, None
        elif isinstance(flag, Argument) and flag.variadic:
            kind, default = Parameter.VAR_POSITIONAL, Parameter.empty
        found.append((Parameter(field.name, kind, default=default, annotation=annotation), flag))
    return sorted(found, key=lambda pair: pair[0].kind)


def takes(
    request: Callable[_Fields, _Request], *, suggest_keywords: bool = False
) -> Callable[
    [Callable[[_Owner, _Request], _Result]], Callable[Concatenate[_Owner, _Fields], _Result]
]:
    """Let callers pass a request's fields as the arguments of a method that receives the request.

    Type checkers, `inspect.signature` and `help` all see the fields, and the docstring gains an
    `Args` section. With `suggest_keywords`, an unknown keyword raises a `UserError` that names the
    closest match, instead of a `TypeError`.
    """
    declared = parameters_of(request)
    keywords = [parameter.name for parameter, _ in declared]

    def decorate(method: Callable[[_Owner, _Request], _Result]) -> Any:
        own = inspect.signature(method)
        signature = own.replace(parameters=[own.parameters["self"], *(p for p, _ in declared)])
        build: Callable[..., _Request] = request

        @functools.wraps(method)
        def call(self: _Owner, /, *arguments: Any, **given: Any) -> _Result:
            if suggest_keywords and (others := [name for name in given if name not in keywords]):
                raise unknown("keyword", others[0], keywords)
            try:
                bound = signature.bind(self, *arguments, **given)
            except TypeError as error:
                raise TypeError(f"{method.__qualname__}() {error}") from None
            bound.apply_defaults()
            return method(self, build(**{name: bound.arguments[name] for name in keywords}))

        call.__doc__ = _with_args_section(inspect.getdoc(method) or "", declared)
        call.__annotations__ = {parameter.name: parameter.annotation for parameter, _ in declared}
        call.__annotations__["return"] = own.return_annotation
        vars(call).update(__signature__=signature, request=request)
        return call

    return decorate


def _with_args_section(docstring: str, declared: list[tuple[Parameter, Flag]]) -> str:
    lines = ["Args:"]
    for parameter, flag in declared:
        star = "*" if parameter.kind is Parameter.VAR_POSITIONAL else ""
        lines.append(f"    {star}{parameter.name}: {flag.help} {flag.python}".rstrip())
    description, *sections = re.split(r"\n\n(?=Returns:|Example:)", docstring)
    return "\n\n".join([description, "\n".join(lines), *sections])


def plain_arguments(cls: type[_Owner]) -> type[_Owner]:
    """Convert the arguments of a class's public methods to the scalar types that they declare.

    So `batch_size=np.int64(8)`, `false_alarm="0.05"` and `device=torch.device("cpu")` all work,
    `overwrite="False"` is false, and None stands for the default.
    """
    for name, method in list(vars(cls).items()):
        if inspect.isfunction(method) and not name.startswith("_"):
            setattr(cls, name, _converting(method))
    return cls


def _converting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        parameters = inspect.signature(method).parameters
        positional = [each for each in parameters.values() if each.kind < each.VAR_POSITIONAL]
        given = [_convert(*pair) for pair in zip(positional, arguments, strict=False)]
        for name, value in keywords.items():
            known = parameters.get(name)
            keywords[name] = _convert(known, value) if known else _python_scalar(value)
        return method(*given, *arguments[len(given) :], **keywords)

    return call


def _convert(parameter: Parameter, value: Any) -> Any:
    if value is None and parameter.default is not parameter.empty:
        return parameter.default
    value = _python_scalar(value)
    kind = scalar_type(parameter.annotation)
    if kind is None or type(value) is kind:
        return value
    from pydantic import TypeAdapter, ValidationError

    wrong_type = UserError(f"{option(parameter.name)} takes {_SCALARS[kind]}, not {value!r}.")
    if isinstance(value, bool):
        raise wrong_type
    try:
        text = os.fspath(value) if isinstance(value, os.PathLike) else value
        return TypeAdapter(kind).validate_python(text)
    except ValidationError as error:
        raise wrong_type from error


def _python_scalar(value: Any) -> Any:
    """Turn a NumPy or torch scalar into a number, and a torch device or dtype into a string."""
    if getattr(value, "ndim", None) == 0 and not isinstance(value, type):
        return value.item()
    if type(value).__module__ == "torch" and type(value).__name__ in ("device", "dtype"):
        return str(value).removeprefix("torch.")
    return value


def scalar_type(annotation: Any) -> type | None:
    """Return bool, int, float or str if the annotation is that type, optional or not."""
    return next((each for each in _SCALARS if annotation in (each, each | None)), None)


def names(given: Names) -> list[str]:
    """Return one name or several as a list."""
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(each) for each in (given if several else [given])]


def member_numbers(given: Numbers) -> list[int]:
    """Return one member number or several as a list."""
    if given is None:
        return []
    given = given.tolist() if hasattr(given, "tolist") else given
    found = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for each in found:
        if not (isinstance(each, Integral) or str(each).isdecimal()):
            raise UserError(f"A member is named by its number, counted from 1, not by {each!r}.")
    return [int(each) for each in found]


def member_subset(given: Members) -> tuple[int, ...]:
    """Return member numbers from an iterable, or from a string such as `1,3`."""
    if not isinstance(given, str):
        return tuple(member_numbers(given))
    if not re.fullmatch(r" *[0-9]{1,9}( *, *[0-9]{1,9})* *", given):
        raise UserError(
            f"{option('members')} takes numbers with commas between, such as 1,3; not {given!r}."
        )
    return tuple(int(number) for number in given.split(","))
