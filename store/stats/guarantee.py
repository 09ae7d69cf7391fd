"""The threshold's rank: the arithmetic of "at most α false alarms, with confidence γ".

It assumes only that the calibration samples and later ID samples are independent draws from one
distribution. Ties make it conservative, never wrong.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context

import numpy as np
from numpy.typing import NDArray

from store.errors import UserError, listed
from store.wording import option

EXCESS_LEVEL = 0.01
"""The p-value below which a batch has more flagged than the guarantee explains."""

_MOST_SAMPLES = 1 << 53


@dataclass(frozen=True)
class Promise:
    """At most `false_alarm` of ID is flagged, for `confidence` of all calibration sets."""

    false_alarm: float = 0.05
    confidence: float = 0.95

    def __post_init__(self) -> None:
        for name, value, example in (
            ("false_alarm", self.false_alarm, "0.05 for 5%"),
            ("confidence", self.confidence, "0.95 for 95%"),
        ):
            if not 0 < value < 1:
                raise UserError(
                    f"{option(name)} is above 0 and below 1, such as {example}; not {value:g}."
                )

    def __str__(self) -> str:
        return (
            f"at most {100 * self.false_alarm:.10g}% false alarms "
            f"with {100 * self.confidence:.10g}% confidence"
        )

    def rank(self, samples: int) -> int | None:
        """The least k with BinomialCDF(k − 1; n, 1 − α) ≥ γ; None if n is too small for any."""
        rank = bisect_left(range(1, samples + 1), True, key=lambda k: self._holds(k, samples)) + 1
        return rank if rank <= samples else None

    @property
    def samples_needed(self) -> int:
        """The fewest calibration samples that have a rank."""
        return bisect_left(range(1, _MOST_SAMPLES), True, key=lambda n: self._holds(n, n)) + 1

    def kept_by(self, samples: int) -> "Promise":
        """This promise, or with too few samples for it the confidence that their highest gives."""
        if self.rank(samples) is not None:
            return self
        # Rounded down to three digits, and clear of an exact tie that rounding could break.
        exact = -math.expm1(samples * math.log1p(-self.false_alarm)) * (1 - 1e-12)
        rounded = Context(prec=3, rounding=ROUND_DOWN).create_decimal(exact)
        return Promise(self.false_alarm, float(rounded))

    def _holds(self, rank: int, samples: int) -> bool:
        if rank == samples:
            return -math.expm1(samples * math.log1p(-self.false_alarm)) >= self.confidence
        from scipy.special import betainc

        return bool(betainc(samples - rank + 1, rank, self.false_alarm) >= self.confidence)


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
    """The correlation of each sample's rank with the next one's, beyond what classes explain."""
    ordered = np.sort(values)
    ranks = (ordered.searchsorted(values) + ordered.searchsorted(values, "right")) / 2
    groups = np.zeros(len(values), np.int32) if classes is None else classes
    _, group, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    ranks -= (np.bincount(group, ranks) / sizes)[group]
    spread = float(ranks @ ranks)
    return float(ranks[1:] @ ranks[:-1]) / spread if spread else 0.0
