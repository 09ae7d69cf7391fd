"""Annotations that declare a command's arguments once, for both the CLI and the Python API.

A field of a request dataclass, such as

    false_alarm: Annotated[float, Flag("Maximum false-alarm rate.")] = 0.05

becomes a command-line flag and a keyword of that name, and the help of both. This module
imports neither Typer nor pydantic, so that declarations cost nothing at start-up.
"""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal


@dataclass(frozen=True, eq=False)
class Flag:
    """A command-line flag, and the keyword of the same name."""

    help: str
    """Shown in the command's help and in the docstring. It must make sense on its own."""
    _: KW_ONLY
    python: str = ""
    """More help for the docstring only, such as the Python objects that are accepted."""
    metavar: str | None = None
    panel: str | None = None
    """The heading under which the command's help lists it."""
    cli: Any = None
    """Its command-line type, if not the field's own bool, int or float, nor a string.

    A list type makes the flag repeatable.
    """
    min: int | None = None
    max: int | None = None
    """Bounds that the command line checks while parsing."""
    negatable: bool = False
    """Add a negated form to a switch that is off by default. All other switches have it."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Argument(Flag):
    """A positional command-line argument."""

    variadic: bool = False
    """Whether the method takes it as `*args`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Hyperparameter(Flag):
    """A flag of `train` that is also a TOML key, and is validated and stored with the run.

    Its flag and keyword default to None, meaning "not given". The field's own default applies only
    if no config file, preset, stored run or training method supplies a value.
    """

    gt: float | None = None
    ge: float | None = None
    lt: float | None = None
    le: float | None = None
    group: Literal["steps", "sgd", "momentum", "outliers", "sampler", "curation"] | None = None
    """The part of training that uses it. A run without that part ignores it and doesn't store it.

    `steps` is any training that isn't `frozen`, `sgd` any optimiser that isn't a sampler,
    `momentum` SGD proper, and `curation` the likelihood of `bayes-oe`. None means every run.
    """
