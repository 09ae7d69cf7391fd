"""How a score is declared. Flags, keywords, labels, bundles and the docs' table follow from it.

A score's function asks for its inputs by naming its parameters: those in `INPUTS`, the names of
its settings, and the keys of `uses`. It returns one float64 value a sample; higher means more OOD.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

Forward = Callable[["Tensor"], tuple["Tensor", "Tensor"]]
"""Maps network inputs to logits and features, without modifying them."""

INPUTS = {
    "member": ("logits", "features", "head", "fit", "settings", "member"),
    "ensemble": ("logits", "probabilities", "mean_probabilities"),
    "fitted": ("fit", "head"),
    "perturbation": ("images", "network", "std"),
}
"""What a function can ask for. An ensemble's logits and probabilities have the members first."""


class InapplicableError(Exception):
    """A score is not defined for a network or its fit data. The message says why."""


@dataclass(frozen=True)
class Setting:
    """A number that a user can set: a flag, a keyword and a TOML key."""

    name: str
    kind: type[int] | type[float]
    default: float | None
    """None where the score chooses the value from its fit data."""
    meaning: str
    bounds: Mapping[str, float] = field(default_factory=dict)
    """Any of gt, ge, lt and le."""
    candidates: Sequence[float] = ()
    """The values that tuning tries."""

    @property
    def help(self) -> str:
        return (
            self.meaning if self.default is None else f"{self.meaning} Default {self.default:,g}."
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A function, and where each of its arguments comes from."""

    name: str
    function: Callable[..., Any]
    version: int = 1
    """Raise it whenever the values change. Bundles key fitted state on the name and version."""
    settings: Sequence[Setting] = ()
    uses: Mapping[str, "Step"] = field(default_factory=dict)
    """The parameters that get fitted state, or another score's values."""
    constants: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def parameters(self) -> list[str]:
        return list(inspect.signature(self.function).parameters)

    @cached_property
    def steps(self) -> list["Step"]:
        """This step and all its dependencies."""
        return [self, *(step for used in self.uses.values() for step in used.steps)]

    @cached_property
    def needs(self) -> set[str]:
        """The inputs that it and its dependencies take."""
        inputs = {name for names in INPUTS.values() for name in names}
        named = {name for step in self.steps for name in step.parameters if name in inputs}
        if any(isinstance(step, Fitted) and step.perturbations for step in self.steps):
            named.add("fit")
        return named

    @cached_property
    def perturbations(self) -> list["Perturbation"]:
        """Those of its steps that run the network."""
        return list(dict.fromkeys(step for step in self.steps if isinstance(step, Perturbation)))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **self.constants, **keywords)


@dataclass(frozen=True, eq=False, kw_only=True)
class Perturbation(Step):
    """A value for each image that needs gradients through the network, and so the image itself.

    A score that uses it gets the current batch's values. Fitted state gets those of fit images.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted(Step):
    """State that is derived once from the fit data or the head, as a named tuple of tensors."""

    state: Callable[..., Any]
    stored: bool = True
    """Whether it is cached on disk. False for state that is large and quick to compute."""

    def given(self, **constants: Any) -> "Fitted":
        """A copy with some arguments fixed, like `functools.partial`."""
        return replace(self, constants={**self.constants, **constants})


@dataclass(frozen=True, eq=False, kw_only=True)
class Score(Step):
    """One version of a score, of a single member or of an ensemble."""

    level: Literal["member", "ensemble"]
    label: str
    definition: str = ""
    paper: str = ""
    position: float = math.inf
    """Its place in tables. Scores without one come last, by name."""
    optional: bool = False
    """A run has it only on request."""
    needs_raw_logits: bool = False
    """It is meaningless on log-probabilities."""
    works_on_logits: bool = False
    """It uses features only as `head(features)`, so `Scorer` also accepts logits alone."""
    labels_index_head: bool = False
    """It compares labels with predictions, so labels must be indices of the head's rows."""
    detail: Callable[..., str | None] | None = None
    """Describes a value that fitting chose, such as "k = 5". It takes arguments as a score does."""
    least_members: int = 1
    counterpart: str | None = None
    """The member score that an ensemble score is compared with."""

    def earlier(self, version: int, **differences: Any) -> "Score":
        """An earlier version, for the stored runs and bundles that were scored with it."""
        return replace(self, version=version, **differences)


def member_score(**declared: Any) -> Callable[[Callable[..., Any]], Score]:
    """Declare a score of one member, named after its function. `avg_NAME` comes with it."""
    return lambda f: Score(name=f.__name__, function=f, level="member", **declared)


def ensemble_score(**declared: Any) -> Callable[[Callable[..., Any]], Score]:
    """Declare a score of several members. It gets a member score as (members, samples)."""
    return lambda f: Score(name=f.__name__, function=f, level="ensemble", **declared)


def perturbation(**declared: Any) -> Callable[[Callable[..., Any]], Perturbation]:
    """Declare a step on normalised `images`. `std` is that of the normalisation, as (C, 1, 1)."""
    return lambda f: Perturbation(name=f.__name__, function=f, **declared)


def fitted(state: Callable[..., Any], **declared: Any) -> Callable[[Callable[..., Any]], Fitted]:
    """Declare the function that derives some fitted state, of the class `state`."""
    return lambda f: Fitted(name=f.__name__, function=f, state=state, **declared)
