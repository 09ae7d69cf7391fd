"""OOD detection and selective classification metrics. A higher score means more OOD."""

import math
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from store.records import Metrics

Values = NDArray[np.float64]

Z95 = 1.959963984540054


class Sorted:
    """One dataset's scores, sorted once so that they can be compared with many others.

    Intervals treat them as `effective_size` independent samples, by default all of them.
    """

    def __init__(self, scores: ArrayLike, effective_size: float | None = None) -> None:
        self.values: NDArray[np.float64] = np.sort(np.asarray(scores, dtype=np.float64))
        self.effective_size = effective_size or len(self.values)
        # NaN sorts last, so the two ends tell whether all are finite.
        if not len(self.values) or not np.isfinite(self.values[[0, -1]]).all():
            raise ValueError("Metrics need at least one score, and finite scores only.")

    def __len__(self) -> int:
        return len(self.values)

    @cached_property
    def _tied(self) -> bool:
        return bool((self.values[1:] == self.values[:-1]).any())

    @cached_property
    def at_or_below(self) -> NDArray[np.float64]:
        """For each value, how many are at or below it."""
        if self._tied:
            return np.searchsorted(self.values, self.values, "right").astype(np.float64)
        return np.arange(1.0, len(self) + 1)

    @cached_property
    def at_or_above(self) -> NDArray[np.float64]:
        """For each value, how many are at or above it."""
        if self._tied:
            return (len(self) - self.values.searchsorted(self.values, "left")).astype(np.float64)
        return np.arange(float(len(self)), 0, -1)

    @property
    def accept_95(self) -> float:
        """The least value with at least 95% of the scores at or below it."""
        return float(self.values[_count_95(len(self)) - 1])

    @property
    def flag_95(self) -> float:
        """The greatest value with at least 95% of the scores at or above it."""
        return float(self.values[len(self) - _count_95(len(self))])


class Ranks(NamedTuple):
    """For each of a dataset's sorted scores, how many scores of another dataset lie below it."""

    below: NDArray[np.int64]
    not_above: NDArray[np.int64]
    """With ties."""
    among: int
    """The size of the other dataset."""

    @property
    def placements(self) -> Values:
        """DeLong's placement values: the share of the other dataset below, with ties as half."""
        return (self.below + self.not_above) / (2 * self.among)


def mutual_ranks(one: Values, other: Values) -> tuple[Ranks, Ranks]:
    """Rank each of two sorted arrays among the other."""
    below, other_not_above = _merged(one, other)
    not_above, other_below = below, other_not_above
    if (other.take(below, mode="clip") == one).any():
        other_below, not_above = _merged(other, one)
    return Ranks(below, not_above, len(other)), Ranks(other_below, other_not_above, len(one))


def delong_covariance(placements: Values, effective_size: float) -> Values:
    """One dataset's part of the covariance of AUROCs, from a row of placements for each score.

    The ID and the OOD dataset's parts add up to the whole (DeLong et al., 1988).
    """
    centred = placements - placements.mean(axis=1, keepdims=True)
    return np.asarray(centred @ centred.T / (placements.shape[1] * (effective_size - 1)))


def auroc_interval(auroc: ArrayLike, variance: ArrayLike) -> tuple[Values, Values]:
    """The normal 95% interval of one AUROC or of an array of them, clipped to [0, 1]."""
    margin = Z95 * np.sqrt(np.maximum(variance, 0))
    return np.subtract(auroc, margin).clip(0, 1), np.add(auroc, margin).clip(0, 1)


def detection_metrics(on_id: Sorted, on_ood: Sorted) -> Metrics:
    """Compute AUROC with its DeLong interval, both FPR@95 conventions, and both AUPRs."""
    ids, oods = on_id.values, on_ood.values
    n, m = len(ids), len(oods)
    of_ood, of_id = mutual_ranks(oods, ids)
    auroc = int(of_ood.below.sum() + of_ood.not_above.sum()) / (2 * n * m)
    variance = math.inf
    if on_id.effective_size > 1 and on_ood.effective_size > 1:
        variance = (
            delong_covariance(of_ood.placements[None], on_ood.effective_size)
            + delong_covariance(of_id.placements[None], on_id.effective_size)
        ).item()
    low, high = auroc_interval(auroc, variance)

    accepted, flagged = on_id.at_or_below, on_ood.at_or_above
    return Metrics(
        auroc=auroc,
        auroc_low=float(low),
        auroc_high=float(high),
        fpr95_id_pos=int(oods.searchsorted(on_id.accept_95, "right")) / m,
        fpr95_ood_pos=(n - int(ids.searchsorted(on_ood.flag_95, "left"))) / n,
        aupr_in=float((accepted / (accepted + of_id.not_above)).sum()) / n,
        aupr_out=float((flagged / (flagged + (n - of_ood.below))).sum()) / m,
    )


def selective_metrics(
    values: NDArray[np.float64], wrong: NDArray[np.bool_]
) -> tuple[float, float | None]:
    """Return the AURC (Geifman et al., 2019) and the AUROC of wrong against right predictions.

    The AURC is the mean over k = 1…n of the error rate among the k lowest scores, averaged over all
    orders of tied samples. The AUROC is None if all predictions are right or all are wrong.
    """
    every, mistakes = np.sort(values), np.sort(values[wrong])
    count, errors = len(every), len(mistakes)
    # Average over tie orders: a mistake is equally likely at each rank in (`below`, `up_to`].
    below, up_to = every.searchsorted(mistakes, "left"), every.searchsorted(mistakes, "right")
    costs = _summed_costs(count)
    aurc = min(1.0, float(((costs[up_to] - costs[below]) / (up_to - below)).sum()) / count)
    if errors in (0, count):
        return errors / count, None
    twice_wins = int((below + up_to).sum()) - errors**2
    return aurc, twice_wins / (2 * errors * (count - errors))


def _count_95(count: int) -> int:
    return (95 * count + 99) // 100  # in integers, since 0.95 * count can round upwards


def _merged(
    first: NDArray[np.float64], second: NDArray[np.float64]
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """For each value of two sorted arrays, count the other's values before it.

    In a tie, the value from `first` comes first.
    """
    # A stable sort merges the two runs in one pass, which beats a search for each value.
    of_first = np.concatenate([first, second]).argsort(kind="stable") < len(first)
    return (
        np.flatnonzero(of_first) - np.arange(len(first)),
        np.flatnonzero(~of_first) - np.arange(len(second)),
    )


@lru_cache(maxsize=2)
def _summed_costs(count: int) -> NDArray[np.float64]:
    """Cumulative cost by rank: a mistake at rank p adds 1/k to the k-th error rate for k ≥ p."""
    costs = np.cumsum(1 / np.arange(count, 0, -1))[::-1]
    return np.concatenate([[0.0], np.cumsum(costs)])
