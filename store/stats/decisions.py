"""What a threshold does. A sample is flagged as OOD when its score is at or above it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.records import NO_LABEL
from store.stats.curves import spread_thresholds
from store.stats.metrics import Z95, Sorted, Values

Classes = NDArray[np.int32]


class Share(NamedTuple):
    """Some samples out of at least one."""

    part: int
    whole: int

    @property
    def rate(self) -> float:
        return self.part / self.whole

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        z2, n = Z95**2, self.whole
        centre = (self.part + z2 / 2) / (n + z2)
        margin = Z95 * math.sqrt(self.part * (n - self.part) / n + z2 / 4) / (n + z2)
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


def flagged(values: Values, threshold: float | Values) -> Share:
    """How many samples a threshold flags, which may be one for each sample."""
    return Share(int(np.count_nonzero(values >= threshold)), len(values))


def pooled(shares: Iterable[Share]) -> Share | None:
    """Several datasets as one, so that larger ones weigh more; None for no dataset."""
    found = list(shares)
    return Share(sum(s.part for s in found), sum(s.whole for s in found)) if found else None


def flagged_by_class(
    values: Values, classes: Classes, threshold: float | Values
) -> dict[int, Share]:
    """How many of each class are flagged, the most flagged first. `NO_LABEL` counts as a class."""
    found, totals = np.unique(classes, return_counts=True)
    hits = np.bincount(found.searchsorted(classes[values >= threshold]), minlength=len(found))
    shares = zip(found.tolist(), map(Share, hits.tolist(), totals.tolist()), strict=True)
    return dict(sorted(shares, key=lambda item: -item[1].rate))


def right_among(classes: Classes, predictions: Classes, among: NDArray[np.bool_]) -> Share | None:
    """The right predictions among some samples that have a label; None if there are none."""
    counted = among & (classes != NO_LABEL)
    right = Share(int(np.count_nonzero(counted & (classes == predictions))), int(counted.sum()))
    return right if right.whole else None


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
