"""Evaluating declared scores: each gets the inputs, settings and fitted state that it names.

The scoring job, tuning, export and the public `Scorer` all compute scores through these classes.
"""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from pipeline.device import CPU
from pipeline.scores.declaration import (
    INPUTS,
    Fitted,
    Forward,
    InapplicableError,
    Perturbation,
    Reduction,
    Score,
    Step,
)
from pipeline.scores.fit import Fit, Head
from pipeline.scores.patch_knn import patch_distances
from pipeline.scores.settings import ScoreSettings
from store.errors import unknown
from store.records import Member

_FLOOR = -1e30
_NO_IMAGES = "It needs the images and the network."


def prepared(logits: Tensor, temperature: float) -> Tensor:
    """Convert logits to float64, clamp −inf to a finite value, and divide by the temperature."""
    return logits.double().clamp(min=_FLOOR) / temperature


class Outliers(NamedTuple):
    """The features of confirmed OOD images in float64, and their patch distances if any."""

    features: Tensor
    patch_distances: Tensor | None = None


def with_patches(distances: Tensor | None) -> dict[Step, Tensor]:
    """Return the `known` argument of `OutputScorer.batch` for these patch distances."""
    return {} if distances is None else {patch_distances: distances}


class OutputScorer:
    """Turns one member's logits and features into scores, in float64 on a device.

    Fitted state is computed at its first use. Subclasses may load its inputs on demand.
    """

    def __init__(
        self,
        settings: ScoreSettings,
        member: Member,
        device: torch.device = CPU,
        fit: Fit | None = None,
        head: Head | None = None,
        outliers: Outliers | None = None,
    ) -> None:
        self.settings, self.member, self.device = settings, member, device
        self.scores = {
            name: score.for_member(member.has_logits, settings.has_patches)
            for name, score in settings.built_in.items()
            if score.level == "member"
        }
        self._given_fit, self._given_head, self._given_outliers = fit, head, outliers
        self._states: dict[Fitted, Any] = {}

    @property
    def fit(self) -> Fit:
        if self._given_fit is None:
            raise InapplicableError("They are fitted on the training images, and none were given.")
        return self._given_fit

    @property
    def head(self) -> Head:
        if self._given_head is None:
            raise InapplicableError("They need the last linear layer.")
        return self._given_head

    @property
    def confirmed(self) -> Outliers:
        if self._given_outliers is None:
            raise InapplicableError("It is fitted on confirmed outliers, and none were given.")
        return self._given_outliers

    @property
    def outliers(self) -> Tensor:
        return self.confirmed.features

    @property
    def fit_patches(self) -> Tensor:
        """The patch features of some fit images, shaped (images, rows, columns, width)."""
        raise InapplicableError(_NO_IMAGES)

    def with_outliers(self, outliers: Outliers) -> "OutputScorer":
        """Return a scorer that is fitted on other outliers, and shares all other fitted state."""
        head = self.head if self.member.has_logits else None
        other = OutputScorer(self.settings, self.member, self.device, self.fit, head, outliers)
        other._states = {s: state for s, state in self._states.items() if "outliers" not in s.needs}
        return other

    def on_outliers(self, score: Score) -> Tensor:
        """Return the values of a score of features on the confirmed outliers."""
        features, distances = self.confirmed
        return self.batch(None, features, with_patches(distances))(score)

    def on_fit_images(self, step: Perturbation) -> Tensor:
        """Return a perturbation's values on fit images. Raises unless a subclass provides them."""
        raise InapplicableError(_NO_IMAGES)

    def batch(
        self,
        logits: Tensor | None,
        features: Tensor | None,
        known: Mapping[Step, Tensor] | None = None,
    ) -> Callable[[Score], Tensor]:
        """Return a function that computes any score on this batch, and caches the results.

        `known` holds precomputed values, and must include those of any perturbation or reduction.
        All tensors are on the scorer's device.
        """
        inputs = {}
        if logits is not None:
            inputs["logits"] = prepared(logits, self.settings.temperature)
        if features is not None:
            inputs["features"] = features.double()
        found = dict(known or {})
        return lambda score: self._values(score, inputs, found)

    def state(self, step: Fitted) -> Any:
        if step not in self._states:
            self._states[step] = self._derive(step)
        return self._states[step]

    def detail(self, score: Score) -> str | None:
        """A value that fitting chose for a score, such as "k = 5", or None."""
        if score.detail is None:
            return None
        names = inspect.signature(score.detail).parameters
        return score.detail(**self._arguments(score, names, {}, {}))

    def _derive(self, step: Fitted) -> Any:
        return step(**self._arguments(step, step.parameters, {}, {}))

    def _values(
        self, score: Score, inputs: Mapping[str, Tensor], found: dict[Step, Tensor]
    ) -> Tensor:
        if score not in found:
            found[score] = score(**self._arguments(score, score.parameters, inputs, found))
        return found[score]

    def _arguments(
        self,
        step: Step,
        names: Iterable[str],
        inputs: Mapping[str, Tensor],
        found: dict[Step, Tensor],
    ) -> dict[str, Any]:
        arguments = _settings(step, self.settings, names)
        for name in names:
            used = step.uses.get(name)
            if isinstance(used, Fitted):
                arguments[name] = self.state(used)
            elif isinstance(used, Score) and isinstance(step, Fitted):
                arguments[name] = self.on_outliers(used)
            elif isinstance(used, Score):
                arguments[name] = self._values(used, inputs, found)
            elif isinstance(used, Perturbation) and isinstance(step, Fitted):
                arguments[name] = self.on_fit_images(used)
            elif isinstance(used, Perturbation | Reduction):
                if used not in found:
                    raise InapplicableError(_NO_IMAGES)
                arguments[name] = found[used]
            elif name in inputs:
                arguments[name] = inputs[name]
            elif name in (*INPUTS["fitted"], "settings", "member"):
                arguments[name] = getattr(self, name)
        return arguments


class FeatureScorer(OutputScorer):
    """The member scores, fitted on features that are in memory.

    Args:
        features: The training features, (samples, width).
        labels: Their classes, as rows of the head; or None.
        head: The last linear layer.
        settings: Default: the newest scores with their default settings.

    Example:
        ```python
        scorer = FeatureScorer(features, labels, Head(weight, bias))
        values = scorer("fused", new_features)
        ```
    """

    def __init__(
        self,
        features: Tensor,
        labels: Tensor | None,
        head: Head,
        settings: ScoreSettings | None = None,
    ) -> None:
        head = Head(head.weight.detach().double(), head.bias.detach().double())
        super().__init__(settings or ScoreSettings.newest(), Member(1), head=head)
        self._features, self._labels = features, labels

    @cached_property
    def fit(self) -> Fit:
        return Fit.of(self._features, self._labels, len(self.head.bias), self.settings.bank_size)

    def __call__(self, name: str, features: Tensor) -> Tensor:
        """Compute the named score from features. Raises InapplicableError if it is undefined."""
        if name not in self.scores:
            raise unknown("member score", name, self.scores)
        chunks = features.detach().double().split(256)
        return torch.cat([self.batch(self.head(h), h)(self.scores[name]) for h in chunks])


class EnsembleScorer:
    """Computes the ensemble scores of one batch, each at most once.

    Args:
        settings: The run's settings.
        inputs: Those of an ensemble's inputs that the scores ask for.
        of_members: The member scores that they use, each as (members, samples).
    """

    def __init__(
        self,
        settings: ScoreSettings,
        inputs: Mapping[str, Tensor],
        of_members: Mapping[str, Tensor],
    ) -> None:
        self._settings, self.inputs, self._of_members = settings, inputs, of_members
        self._found: dict[Score, Tensor] = {}

    @classmethod
    def of_logits(
        cls, settings: ScoreSettings, logits: Sequence[Tensor], of_members: Mapping[str, Tensor]
    ) -> Self:
        """Create a scorer from the raw logits of each member."""
        z = prepared(torch.stack(list(logits)), settings.temperature)
        p = z.softmax(-1)
        inputs = {"logits": z, "probabilities": p, "mean_probabilities": p.mean(0)}
        return cls(settings, inputs, of_members)

    def __call__(self, score: Score) -> Tensor:
        if score.level == "member":
            return self._of_members[score.name]
        if score not in self._found:
            arguments = _settings(score, self._settings, score.parameters)
            for name in score.parameters:
                if isinstance(used := score.uses.get(name), Score):
                    arguments[name] = self(used)
                elif name in INPUTS["ensemble"]:
                    arguments[name] = self.inputs[name]
            self._found[score] = score(**arguments)
        return self._found[score]


def perturbed(
    step: Perturbation, settings: ScoreSettings, images: Tensor, network: Forward, std: Tensor
) -> Tensor:
    """Run a perturbation on a batch of network inputs. The values stay on their device."""
    inputs = {"images": images, "network": network, "std": std}
    arguments = {name: inputs[name] for name in step.parameters if name in inputs}
    with torch.no_grad():
        values: Tensor = step(**arguments, **_settings(step, settings, step.parameters))
    return values


def members_used(score: Score) -> list[str]:
    """Return the names of the member scores that `score` is computed from.

    Dependencies on other ensemble scores are followed. A member score returns its own name.
    """
    if score.level == "member":
        return [score.name]
    used = [each for each in score.uses.values() if isinstance(each, Score)]
    return [name for each in used for name in members_used(each)]


def _settings(step: Step, settings: ScoreSettings, names: Iterable[str]) -> dict[str, Any]:
    return {each.name: getattr(settings, each.name) for each in step.settings if each.name in names}
