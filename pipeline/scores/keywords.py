"""The scores' settings as keywords of a function that ends in `**settings`."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from pipeline.scores.declaration import Setting
from pipeline.scores.registry import SETTINGS
from store.errors import unknown

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_settings(
    function: Callable[Arguments, Result], annotation: Callable[[Setting], Any]
) -> Callable[Arguments, Result]:
    """The function with each setting in its signature. It gets only those that are given."""
    signature = inspect.signature(function)
    own = [each for each in signature.parameters.values() if each.kind != each.VAR_KEYWORD]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation(setting)
        )
        for name, setting in SETTINGS.items()
    ]
    signature = signature.replace(parameters=[*own, *added])

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Result:
        for name in keywords:
            if name not in signature.parameters:
                raise unknown("keyword", name, [n for n in signature.parameters if n != "self"])
        given = {n: v for n, v in keywords.items() if n not in SETTINGS or v is not None}
        return function(*arguments, **given)

    call.__signature__ = signature  # type: ignore[attr-defined]
    call.__annotations__ = {
        each.name: each.annotation for each in (*own, *added) if each.annotation is not each.empty
    }
    return call


def with_score_keywords(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Give a method a keyword for each setting, and list them where its docstring has Args."""
    result = with_settings(method, lambda setting: setting.kind | None)
    lines = "".join(f"\n    {name}: {setting.help}" for name, setting in SETTINGS.items())
    text = re.sub(r"\n    \*\*settings:.*(\n        .*)*", "", inspect.getdoc(method) or "")
    result.__doc__ = re.sub(r"Args:(\n    .*)*", lambda found: found[0] + lines, text, count=1)
    return result
