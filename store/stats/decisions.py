"""Thresholds and what follows from them: flag rates, risk and coverage, and p-values.

A sample is flagged as OOD when its score is at or above the threshold.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.records import NO_LABEL
from store.stats.curves import thinned_thresholds
from store.stats.groups import Groups, effective_size, effective_sizes
from store.stats.metrics import Z95, Sorted, Values

Classes = NDArray[np.int32]


class Proportion(NamedTuple):
    """A proportion: `part` out of `whole` samples, where `whole` is at least 1."""

    part: int
    whole: int
    effective_size: float | None = None
    """Effective sample size for the interval. None means `whole`."""

    @classmethod
    def of(cls, hits: NDArray[np.bool_], groups: Groups) -> "Proportion":
        """Count the true values in `hits`. Each group counts once in the interval."""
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


def threshold_accepting(id_scores: Values, percent: float) -> float:
    """Return the lowest threshold that accepts at least `percent` of the ID samples."""
    if (count := _count_for_percent(percent, len(id_scores))) == 0:
        return float(id_scores.min())
    return float(np.nextafter(np.partition(id_scores, count - 1)[count - 1], np.inf))


def threshold_flagging(ood: Values, percent: float) -> float:
    """Return the highest threshold that flags at least `percent` of the OOD samples."""
    if (count := _count_for_percent(percent, len(ood))) == 0:
        return float(np.nextafter(ood.max(), np.inf))
    return float(np.partition(ood, -count)[-count])


def flagged_share(values: Values, threshold: float | Values, groups: Groups) -> Proportion:
    """Return the share of samples flagged. `threshold` is a scalar or one value per sample."""
    return Proportion.of(values >= threshold, groups)


def pooled_share(shares: Iterable[Proportion]) -> Proportion | None:
    """Pool several shares, weighting each by its size. None if there are none."""
    found = list(shares)
    return Proportion(sum(s.part for s in found), sum(s.whole for s in found)) if found else None


def shares_by_class(
    hits: NDArray[np.bool_], classes: NDArray[Any], groups: Groups
) -> dict[int, Proportion]:
    """Return the share of true values in each class, in class order."""
    found, inverse, totals = np.unique(classes, return_inverse=True, return_counts=True)
    parts, sizes = (
        np.bincount(inverse[hits], minlength=len(found)),
        effective_sizes(groups, inverse),
    )
    columns = (each.tolist() for each in (found, parts, totals, sizes))
    return {
        name: Proportion(part, whole, None if size == whole else size)
        for name, part, whole, size in zip(*columns, strict=True)
    }


def flagged_by_class(
    values: Values, classes: Classes, threshold: float | Values, groups: Groups
) -> dict[int, Proportion]:
    """Return each class's flagged share, highest first. `NO_LABEL` counts as a class."""
    shares = shares_by_class(values >= threshold, classes, groups)
    return dict(sorted(shares.items(), key=lambda item: -item[1].rate))


def accuracy_among(
    classes: Classes, predictions: Classes, among: NDArray[np.bool_], groups: Groups
) -> Proportion | None:
    """Return the accuracy on the labelled samples in the mask `among`, or None if empty."""
    counted = among & (classes != NO_LABEL)
    return (
        Proportion.of((classes == predictions)[counted], groups[counted]) if counted.any() else None
    )


def precision(recall: float, false_alarm: float, prevalence: float) -> float | None:
    """Return the share of flagged inputs that are OOD, or None if nothing is flagged."""
    hits = prevalence * recall
    alarms = hits + (1 - prevalence) * false_alarm
    return hits / alarms if alarms else None


class RiskCoverage(NamedTuple):
    """A risk-coverage curve: the share accepted and its error rate at each threshold."""

    coverage: Values
    risk: Values
    threshold: Values


@dataclass(frozen=True)
class Selective:
    """A selective classifier, which predicts only for the samples below a threshold."""

    every: Sorted
    wrong: Values
    """The ascending scores of the misclassified samples."""

    @classmethod
    def of(cls, values: Values, classes: Classes, predictions: Classes) -> "Selective":
        known = classes != NO_LABEL
        return cls(Sorted(values[known]), np.sort(values[known & (classes != predictions)]))

    def right(self, threshold: float = math.inf) -> Proportion | None:
        """Return the accuracy on the accepted samples, or None if none is accepted."""
        accepted = int(self.every.values.searchsorted(threshold))
        wrong = int(self.wrong.searchsorted(threshold))
        return Proportion(accepted - wrong, accepted) if accepted else None

    def curve(self, ood: Sorted | None = None, prevalence: float = 0.0) -> RiskCoverage:
        """Return the risk-coverage curve, thinned for plotting."""
        datasets = [self.every] if ood is None else [self.every, ood]
        return self.at(thinned_thresholds(*datasets), ood, prevalence)

    def at(
        self, thresholds: Values, ood: Sorted | None = None, prevalence: float = 0.0
    ) -> RiskCoverage:
        """Evaluate the curve at some thresholds. Accepted `ood` samples count as errors."""
        coverage = self.every.values.searchsorted(thresholds) / len(self.every)
        errors = self.wrong.searchsorted(thresholds) / len(self.every)
        if ood is not None:
            missed = prevalence * ood.values.searchsorted(thresholds) / len(ood)
            coverage = (1 - prevalence) * coverage + missed
            errors = (1 - prevalence) * errors + missed
        some = coverage > 0
        return RiskCoverage(coverage[some], errors[some] / coverage[some], thresholds[some])


def threshold_above_rank(values: NDArray[np.float64], rank: int) -> float:
    """Return the lowest threshold that accepts the rank-th smallest score and its ties."""
    return float(np.nextafter(np.partition(values, rank - 1)[rank - 1], np.inf))


def neighbour_correlation(values: NDArray[np.float64], classes: NDArray[np.int32] | None) -> float:
    """Return the lag-1 autocorrelation of the scores' ranks, after removing class means.

    Sorted values give 0, since their order says nothing about how they were sampled.
    """
    if (np.diff(values) >= 0).all() or (np.diff(values) <= 0).all():
        return 0.0
    _, place, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (ties.cumsum() - ties / 2)[place]
    groups = np.zeros(len(values), np.int32) if classes is None else classes
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    ranks -= (np.bincount(group, ranks) / sizes)[group]
    spread = float(ranks @ ranks)
    return float(ranks[1:] @ ranks[:-1]) / spread if spread else 0.0


def _count_for_percent(percent: float, count: int) -> int:
    # Through the decimal digits, since 0.95 * count can round upwards.
    return math.ceil(Fraction(str(percent)) * count / 100)
