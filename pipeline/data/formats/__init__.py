"""Source formats, one in each file of this package.

To add a format, write a module here with a `Source` that lists and decodes its samples, and a
module-level `Format` that declares it. Nothing else needs to change: `all_formats` finds it.
"""

import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from pipeline.data.options import Options
from pipeline.data.source import Source

_OF_ALL = ("classes", "exclude", "sample", "part", "seed", "group", "labels", "rows", "only")
_OF_FILES = ("range", "bits", "together", "cut-groups")


@dataclass(frozen=True)
class Format:
    """How a kind of source is recognised and opened.

    A location, as the functions take it, is an absolute `Path` or the name of a built-in set.
    """

    description: str
    """Its name in messages, such as "an .npy array"."""
    open: Callable[[Any, Options], Source]
    """Lists the samples at a location."""
    suffixes: tuple[str, ...] = ()
    """The extensions of its files, in lower case and with the dot."""
    name_pattern: str | None = None
    """A regular expression for lower-case file names, tried if no format has the suffix."""
    built_ins: tuple[str, ...] = ()
    """The names of its built-in sets, for a format that is chosen by name and not by path."""
    options: tuple[str, ...] = ()
    """The options that it takes in addition to the common ones."""
    check_options: Callable[[Any, Options], None] | None = None
    """Raises `UserError` for options that don't suit a location. It runs during parsing."""
    check_files: Callable[[Any, Options], object] | None = None
    """Raises `NotFoundError` if the images are absent although the location exists."""

    @property
    def all_options(self) -> tuple[str, ...]:
        """The names of all the options that it takes."""
        return _OF_ALL + (() if self.built_ins else _OF_FILES) + self.options


@cache
def all_formats() -> tuple[Format, ...]:
    """Every `Format` that a module of this package declares."""
    names = sorted(each.name for each in pkgutil.iter_modules(__path__))
    modules = [importlib.import_module(f"{__name__}.{name}") for name in names]
    found = [value for each in modules for value in vars(each).values() if type(value) is Format]
    return tuple(dict.fromkeys(found))
