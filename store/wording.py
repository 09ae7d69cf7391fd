"""Formatting of options and commands in messages, as CLI flags or as Python keywords.

The core writes `option("overwrite", True)`. A shell user reads `--overwrite`, and a Python user
`overwrite=True`. Call these when the message is made, never at import, and store none of it.
"""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

EXTRAS = {
    "timm": ["timm>=1.0.15"],
    "video": ["av>=17.1"],
    "figures": ["kaleido>=1.1"],
    "hf": ["transformers>=5.4"],
    "onnx": ["onnx>=1.17", "onnxruntime>=1.20", "onnxscript>=0.6"],
}
"""The optional dependencies, copied from pyproject.toml: a source tree has no metadata."""


class Placeholder(str):
    """A word that the user replaces, such as SOURCE. It is never quoted."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


SOURCE, FILE, NAME, RUN = map(Placeholder, ("SOURCE", "FILE", "NAME", "RUN"))


class Wording(Protocol):
    """How one front end spells options and commands. Names are Python's, such as `knn_k`."""

    def option(self, name: str, value: Any) -> str: ...

    def command(self, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> str: ...


class Keywords:
    """Python spelling: keywords and methods of `Project` and `Run`."""

    _RUN_METHODS = frozenset({
        "audit", "calibrate", "drift", "expand", "export", "gate", "map", "remove", "rescore",
        "score", "tune",
    })  # fmt: skip

    def option(self, name: str, value: Any) -> str:
        return f"{name}=" if value is None else f"{name}={self._value(value)}"

    def command(self, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> str:
        owner, values = "project", [self._value(each) for each in arguments]
        if name in self._RUN_METHODS:
            owner = f"project[{values.pop(0)}]" if values else "run"
        values += [self.option(*each) for each in options.items()]
        return f"{owner}.{name}({', '.join(values)})"

    def _value(self, value: Any) -> str:
        return repr(os.fspath(value) if isinstance(value, Path) else value)


@dataclass(frozen=True)
class Flags:
    """CLI spelling. Whole commands include `--db`, so that they work as printed."""

    database: Path | None = None

    def option(self, name: str, value: Any) -> str:
        flag = "--" + name.rstrip("_").replace("_", "-")
        if value is None or value is True:
            return flag
        if value is False:
            return f"--no-{flag[2:]}"
        if isinstance(value, Mapping):
            value = [self._pair(*each) for each in value.items()]
        values = value if isinstance(value, list) else [value]
        return " ".join(f"{flag} {self._value(each)}" for each in values)

    def command(self, name: str, arguments: Sequence[Any], options: Mapping[str, Any]) -> str:
        if self.database and name != "detect" and (arguments or options or name == "app"):
            options = {**options, "db": options.get("db", self.database)}
        flags = [self.option(*each) for each in options.items()]
        values = [self._value(each) for each in arguments]
        # An argument that starts with a dash would be read as an option.
        dashed = any(str(each).startswith("-") for each in arguments)
        words = [*flags, "--", *values] if dashed else [*values, *flags]
        return " ".join(["ood-pipeline", name.replace("_", "-"), *words])

    def _pair(self, name: Any, value: Any) -> str:
        return Placeholder(f"{self._value(name)}={self._value(value)}")

    def _value(self, value: Any) -> str:
        if isinstance(value, tuple):
            value = ",".join(map(str, value))
        return value if isinstance(value, Placeholder) else shlex.quote(str(value))


_ACTIVE_WORDING: ContextVar[Wording | None] = ContextVar("wording", default=None)


@contextmanager
def use_wording(wording: Wording) -> Iterator[None]:
    """Use `wording` for the messages built inside this block. The default is `Keywords`."""
    token = _ACTIVE_WORDING.set(wording)
    try:
        yield
    finally:
        _ACTIVE_WORDING.reset(token)


def option(name: str, value: Any = None) -> str:
    """Format an option as a flag or a keyword, with its value if one is given.

    In the shell a list repeats the flag, a tuple is joined by commas, and a dict gives NAME=VALUE.

    >>> option("split", "50%")
    "split='50%'"
    """
    return (_ACTIVE_WORDING.get() or Keywords()).option(name, value)


def command(name: str, /, *arguments: Any, **options: Any) -> str:
    """Format a command line or a method call. Options that are None are omitted.

    >>> command("score", "pets", id=SOURCE)
    "project['pets'].score(id=SOURCE)"
    """
    given = {key: value for key, value in options.items() if value is not None}
    return (_ACTIVE_WORDING.get() or Keywords()).command(name, arguments, given)


def install_line(extra: str) -> str:
    """Return the pip command for an extra. It names the libraries: this package is on no index.

    >>> install_line("hf")
    "pip install 'transformers>=5.4'"
    """
    return shlex.join(["pip", "install", *EXTRAS[extra]])
