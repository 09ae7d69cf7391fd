"""A Griffe extension that documents a method's arguments from its request class.

mkdocstrings reads source code, where such a method takes a single `request`. The signature and the
`Args` that callers see exist only at run time.
"""

import inspect
import re
from importlib import import_module
from typing import Any

import griffe


class RequestArguments(griffe.Extension):
    """Give each method that is decorated with `takes` its run-time parameters and docstring."""

    def on_function_instance(self, *, func: griffe.Function, **_: Any) -> None:
        if not any(each.callable_path.endswith(".takes") for each in func.decorators):
            return
        method = getattr(getattr(import_module(func.module.path), func.parent.name), func.name)
        func.docstring.value = inspect.getdoc(method)
        func.parameters = griffe.Parameters(
            *(
                griffe.Parameter(
                    each.name,
                    kind=griffe.ParameterKind[each.kind.name.lower()],
                    annotation=None if each.name == "self" else _type_name(each.annotation),
                    default=None if each.default is each.empty else repr(each.default),
                )
                for each in inspect.signature(method).parameters.values()
            )
        )


def _type_name(annotation: Any) -> str:
    text = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    return re.sub(r"\b(collections\.abc|typing|os|pipeline\.api\.run)\.", "", text)
