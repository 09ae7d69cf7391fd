"""What a threshold does. A sample is flagged as OOD when its score is at or above it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.records import NO_LABEL
from store.stats.curves import spread_thresholds
from store.stats.groups import Groups
from store.stats.metrics import Z95, Sorted, Values
from store.stats.sampling import effective_size, effective_sizes

Classes = NDArray[np.int32]


class Share(NamedTuple):
    """Some samples out of at least one."""

    part: int
    whole: int
    effective_size: float | None = None
    """How many independent samples the interval counts. None is `whole`."""

    @classmethod
    def of(cls, hits: NDArray[np.bool_], groups: Groups) -> "Share":
        """The true values among some samples, whose groups count once in the interval."""
        size = effective_size(groups)
        return cls(int(np.count_nonzero(hits)), len(hits), None if size == len(hits) else size)

    @property
    def rate(self) -> float:
        return self.part / self.whole

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        z2, n, rate = Z95**2, self.effective_size or self.whole, self.rate
        centre = (rate * n + z2 / 2) / (n + z2)
        margin = Z95 * math.sqrt(rate * (1 - rate) * n + z2 / 4) / (n + z2)
        return max(0.0, centre - margin), min(1.0, centre + margin)


def _at_least(percent: float, count: int) -> int:
    # Through the decimal digits, since 0.95 * count can round upwards.
    return math.ceil(Fraction(str(percent)) * count / 100)


def accepting(id_scores: Values, percent: float) -> float:
    """The lowest threshold that accepts at least `percent` of the ID samples."""
    if (count := _at_least(percent, len(id_scores))) == 0:
        return float(id_scores.min())
    return float(np.nextafter(np.partition(id_scores, count - 1)[count - 1], np.inf))


def flagging(ood: Values, percent: float) -> float:
    """The highest threshold that flags at least `percent` of the OOD samples."""
    if (count := _at_least(percent, len(ood))) == 0:
        return float(np.nextafter(ood.max(), np.inf))
    return float(np.partition(ood, -count)[-count])


def flagged(values: Values, threshold: float | Values, groups: Groups) -> Share:
    """How many samples a threshold flags, which may be one for each sample."""
    return Share.of(values >= threshold, groups)


def pooled(shares: Iterable[Share]) -> Share | None:
    """Several datasets as one, so that larger ones weigh more; None for no dataset."""
    found = list(shares)
    return Share(sum(s.part for s in found), sum(s.whole for s in found)) if found else None


def shares_by_class(
    hits: NDArray[np.bool_], classes: NDArray[Any], groups: Groups
) -> dict[int, Share]:
    """The share of true values in each class, in the order of the classes."""
    found, inverse, totals = np.unique(classes, return_inverse=True, return_counts=True)
    parts, sizes = (
        np.bincount(inverse[hits], minlength=len(found)),
        effective_sizes(groups, inverse),
    )
    columns = (each.tolist() for each in (found, parts, totals, sizes))
    return {
        name: Share(part, whole, None if size == whole else size)
        for name, part, whole, size in zip(*columns, strict=True)
    }


def flagged_by_class(
    values: Values, classes: Classes, threshold: float | Values, groups: Groups
) -> dict[int, Share]:
    """How many of each class are flagged, the most flagged first. `NO_LABEL` counts as a class."""
    shares = shares_by_class(values >= threshold, classes, groups)
    return dict(sorted(shares.items(), key=lambda item: -item[1].rate))


def right_among(
    classes: Classes, predictions: Classes, among: NDArray[np.bool_], groups: Groups
) -> Share | None:
    """The right predictions among some samples that have a label; None if there are none."""
    counted = among & (classes != NO_LABEL)
    return Share.of((classes == predictions)[counted], groups[counted]) if counted.any() else None


def precision(recall: float, false_alarm: float, prevalence: float) -> float | None:
    """The share of flagged inputs that are OOD, if `prevalence` of all are; None if none is."""
    hits = prevalence * recall
    alarms = hits + (1 - prevalence) * false_alarm
    return hits / alarms if alarms else None


class RiskCoverage(NamedTuple):
    """At each threshold that accepts anything: the share accepted, and the error among those."""

    coverage: Values
    risk: Values
    threshold: Values


@dataclass(frozen=True)
class Selective:
    """A classifier that answers only for the labelled samples that a score accepts."""

    every: Sorted
    wrong: Values
    """The ascending scores of the misclassified samples."""

    @classmethod
    def of(cls, values: Values, classes: Classes, predictions: Classes) -> "Selective":
        known = classes != NO_LABEL
        return cls(Sorted(values[known]), np.sort(values[known & (classes != predictions)]))

    def right(self, threshold: float = math.inf) -> Share | None:
        """The right predictions among the accepted samples; None if none is accepted."""
        accepted = int(self.every.values.searchsorted(threshold))
        wrong = int(self.wrong.searchsorted(threshold))
        return Share(accepted - wrong, accepted) if accepted else None

    def curve(self, ood: Sorted | None = None, prevalence: float = 0.0) -> RiskCoverage:
        """The whole curve, thinned."""
        datasets = [self.every] if ood is None else [self.every, ood]
        return self.at(spread_thresholds(*datasets), ood, prevalence)

    def at(
        self, thresholds: Values, ood: Sorted | None = None, prevalence: float = 0.0
    ) -> RiskCoverage:
        """Points of the curve. With `ood` mixed in, each accepted one is an error."""
        coverage = self.every.values.searchsorted(thresholds) / len(self.every)
        errors = self.wrong.searchsorted(thresholds) / len(self.every)
        if ood is not None:
            missed = prevalence * ood.values.searchsorted(thresholds) / len(ood)
            coverage = (1 - prevalence) * coverage + missed
            errors = (1 - prevalence) * errors + missed
        some = coverage > 0
        return RiskCoverage(coverage[some], errors[some] / coverage[some], thresholds[some])
