"""Classes and decorators for declaring a score.

Command-line flags, keyword arguments, labels, bundles and the table in the docs are generated from
the declarations.

A score function receives its inputs by parameter name: those in `INPUTS`, the names of its
settings, and the keys of `uses`. It returns one float64 value per sample; higher means more OOD.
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
    "fitted": ("fit", "head", "outliers", "fit_patches"),
    "reduction": ("patches",),
    "perturbation": ("images", "network", "std"),
}
"""The inputs available to each kind of function. Ensemble tensors have the member axis first."""

_FROM_CLASSIFIER = frozenset({"head", "network", *INPUTS["ensemble"]})
"""The inputs that a member with no head lacks. `network` serves for gradients of its logits."""


class InapplicableError(Exception):
    """A score is not defined for a network or its fit data. The message says why."""


@dataclass(frozen=True)
class Setting:
    """A score's hyperparameter, exposed as a flag, a keyword argument and a TOML key."""

    name: str
    kind: type[int] | type[float] | type[bool]
    default: float | None
    """None where the score chooses the value from its fit data."""
    meaning: str
    bounds: Mapping[str, float] = field(default_factory=dict)
    """Limits on the value, as keywords of pydantic's `Field`: gt, ge, lt and le."""
    candidates: Sequence[float] = ()
    """The values that tuning tries."""

    @property
    def help(self) -> str:
        if self.default is None or self.kind is bool:
            return self.meaning
        return f"{self.meaning} Default {self.default:,g}."


@dataclass(frozen=True, eq=False, kw_only=True)
class Step:
    """A node in a score's dependency graph: a function and the sources of its arguments."""

    name: str
    function: Callable[..., Any]
    version: int = 1
    """Increment it when the results change. Bundles key fitted state on the name and version."""
    settings: Sequence[Setting] = ()
    uses: Mapping[str, "Step"] = field(default_factory=dict)
    """Maps a parameter's name to the step whose result is passed as that argument."""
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
        """The names in `INPUTS` that this step or any of its dependencies requires."""
        inputs = {name for names in INPUTS.values() for name in names}
        named = {name for step in self.steps for name in step.parameters if name in inputs}
        fitted = [step for step in self.steps if isinstance(step, Fitted)]
        if "fit_patches" in named or any(step.perturbations for step in fitted):
            named.add("fit")
        return named

    @cached_property
    def perturbations(self) -> list["Perturbation"]:
        """The `Perturbation` steps among this step and its dependencies."""
        return list(dict.fromkeys(step for step in self.steps if isinstance(step, Perturbation)))

    @cached_property
    def image_steps(self) -> list["Step"]:
        """The steps whose settings change what is computed from the images."""
        reductions = [step for step in self.steps if isinstance(step, Reduction)]
        return [*self.perturbations, *(step for each in reductions for step in each.steps)]

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self.function(*arguments, **self.constants, **keywords)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduction(Step):
    """A step that reduces a batch of patch features, which are too large to store.

    It runs with the network, and a score that uses it receives the stored result.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class Perturbation(Step):
    """A step that computes a value per image from input gradients, as ODIN does.

    A score that uses it receives the values for the current batch. A `Fitted` step receives the
    values for a sample of the fit images.
    """


@dataclass(frozen=True, eq=False, kw_only=True)
class Fitted(Step):
    """State that is derived once from the fit data or the head, as a named tuple of tensors.

    If it uses a score, it receives that score's values on the confirmed outliers.
    """

    state: Callable[..., Any]
    stored: bool = True
    """Whether it is cached on disk. False for state that is large and quick to compute."""

    def given(self, **constants: Any) -> "Fitted":
        """A copy with some arguments fixed, like `functools.partial`."""
        return replace(self, constants={**self.constants, **constants})


@dataclass(frozen=True, eq=False, kw_only=True)
class Score(Step):
    """A score, of a single member or of an ensemble."""

    level: Literal["member", "ensemble"]
    label: str
    definition: str = ""
    paper: str = ""
    position: float = math.inf
    """The sort key for tables. Scores without one come last, by name."""
    optional: bool = False
    """Whether the score is computed only when the user asks for it."""
    needs_raw_logits: bool = False
    """Whether the score needs raw logits, and is meaningless on log-probabilities."""
    works_on_logits: bool = False
    """It uses features only as `head(features)`, so `Scorer` also accepts logits alone."""
    labels_index_head: bool = False
    """It compares labels with predictions, so labels must be indices of the head's rows."""
    detail: Callable[..., str | None] | None = None
    """Describes a value that fitting chose, such as "k = 5". It takes arguments as a score does."""
    least_members: int = 1
    counterpart: str | None = None
    """The member score that an ensemble score is compared with."""
    fallback: "Score | None" = None
    """The form that the score takes, under the same name, where this one lacks an input."""

    @property
    def needs_classifier(self) -> bool:
        """Whether it needs logits or the head that gives them, and not features alone."""
        return bool(self.needs & _FROM_CLASSIFIER)

    def for_member(self, has_logits: bool, has_patches: bool = False) -> "Score":
        """Return the first form of the score that such a member can have, or else the last."""
        lacks = (self.needs_classifier and not has_logits) or (
            "patches" in self.needs and not has_patches
        )
        return (
            self.fallback.for_member(has_logits, has_patches) if lacks and self.fallback else self
        )


def member_score(**declared: Any) -> Callable[[Callable[..., Any]], Score]:
    """Decorator that declares a per-member score. Its ensemble mean is added as `avg_NAME`."""
    return lambda f: Score(name=f.__name__, function=f, level="member", **declared)


def ensemble_score(**declared: Any) -> Callable[[Callable[..., Any]], Score]:
    """Decorator that declares an ensemble score. Member scores arrive as (members, samples)."""
    return lambda f: Score(name=f.__name__, function=f, level="ensemble", **declared)


def perturbation(**declared: Any) -> Callable[[Callable[..., Any]], Perturbation]:
    """Decorator that declares a `Perturbation`.

    The function can take the normalised `images`, the `network`, and the normalisation's `std`,
    shaped (C, 1, 1).
    """
    return lambda f: Perturbation(name=f.__name__, function=f, **declared)


def fitted(state: Callable[..., Any], **declared: Any) -> Callable[[Callable[..., Any]], Fitted]:
    """Decorator that declares a `Fitted` step. The function returns an instance of `state`."""
    return lambda f: Fitted(name=f.__name__, function=f, state=state, **declared)
