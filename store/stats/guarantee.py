"""Thresholds and p-values from calibration scores, and checks of what a `Promise` assumes."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from store.errors import listed
from store.stats.promise import Promise

EXCESS_LEVEL = 0.01
"""The p-value below which a batch has more flagged than the guarantee explains."""


def just_above(values: NDArray[np.float64], rank: int) -> float:
    """The least threshold that accepts the rank-th smallest score, and all that tie with it."""
    return float(np.nextafter(np.partition(values, rank - 1)[rank - 1], np.inf))


def conformal_p_values(
    scores: NDArray[np.float64], calibration: NDArray[np.float64]
) -> NDArray[np.float64]:
    """(1 + the calibration scores at or above each score) / (1 + all). Those must be sorted.

    >>> conformal_p_values(np.array([0.0, 2.0, 9.0]), np.array([1.0, 2.0, 3.0])).tolist()
    [1.0, 0.75, 0.25]
    """
    at_or_above = len(calibration) - calibration.searchsorted(scores, "left")
    return (1 + at_or_above) / (1 + len(calibration))


def excess_p_value(flagged: int, images: int, false_alarm: float, rank: int, samples: int) -> float:
    """The chance of so many alarms or more in a batch that is all ID.

    The binomial tail at α alone would blame a large batch for an unlucky calibration set, so this
    is the larger of it and the beta-binomial tail, which averages over calibration sets.
    """
    from scipy.special import betainc, betaln

    if flagged == 0:
        return 1.0
    at_bound = betainc(flagged, images - flagged + 1, false_alarm)
    counts, above = np.arange(flagged, images + 1), samples - rank + 1
    log_ways = -np.log1p(images) - betaln(counts + 1, images - counts + 1)
    log_chances = betaln(counts + above, images - counts + rank) - betaln(above, rank)
    return min(1.0, max(float(at_bound), float(np.exp(log_ways + log_chances).sum())))


def per_class_terms(promise: Promise, own: int, sharing: Sequence[str]) -> str:
    """What is guaranteed where `own` classes have a threshold, and `sharing` the overall one."""
    needed = f"fewer than {promise.samples_needed:,} calibration images"
    if not own:
        return (
            f"Every class has {needed}, so all get the overall threshold: {listed(sharing, 20)}. "
            f"It gives {promise} over all classes together, and no bound for any one class."
        )
    text = (
        f"Each class with a threshold of its own ({own:,} of {own + len(sharing):,}) has, taken "
        f"alone, {promise} among the ID images that are predicted as that class."
    )
    total = "The total over all classes is not promised at that confidence: it is at most"
    if not sharing:
        return f"{text} {total} {100 * promise.false_alarm:.10g}% if every class's bound holds."
    return (
        f"{text} These have {needed}, and get the overall threshold and no bound of their own: "
        f"{listed(sharing, 20)}. {total} {min(100, 200 * promise.false_alarm):.10g}% if those "
        "bounds and the overall threshold's all hold."
    )


def neighbour_correlation(values: NDArray[np.float64], classes: NDArray[np.int32] | None) -> float:
    """The correlation of each sample's rank with the next one's, beyond what classes explain.

    It is 0 for values that were sorted, whose order says nothing of how they were drawn.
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
