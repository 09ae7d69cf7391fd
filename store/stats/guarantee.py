"""The arithmetic of "at most α false alarms, with confidence γ".

It assumes only that the calibration samples and later ID samples are independent draws from one
distribution. Ties make it conservative, never wrong.
"""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from store.errors import UserError

EXCESS_LEVEL = 0.01
"""The p-value below which a batch has more flagged than the guarantee explains."""

_MOST_SAMPLES = 1 << 53


@dataclass(frozen=True)
class Promise:
    """At most `false_alarm` of ID is flagged, for `confidence` of all calibration sets."""

    false_alarm: float = 0.05
    confidence: float = 0.95

    def __post_init__(self) -> None:
        for flag, value, example in (
            ("--false-alarm", self.false_alarm, "0.05 for 5%"),
            ("--confidence", self.confidence, "0.95 for 95%"),
        ):
            if not 0 < value < 1:
                raise UserError(f"{flag} is above 0 and below 1, such as {example}; not {value:g}.")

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

    def _holds(self, rank: int, samples: int) -> bool:
        from scipy.special import betainc

        return bool(betainc(samples - rank + 1, rank, self.false_alarm) >= self.confidence)


def just_above(values: NDArray[np.float64], rank: int) -> float:
    """The least threshold that accepts the rank-th smallest score, and all that tie with it."""
    return float(np.nextafter(np.partition(values, rank - 1)[rank - 1], np.inf))


def excess_p_value(flagged: int, images: int, false_alarm: float, rank: int, samples: int) -> float:
    """The chance of so many alarms or more in a batch that is all ID.

    The binomial tail at α alone would blame a large batch for an unlucky calibration set, so this
    is the larger of it and the beta-binomial tail, which averages over calibration sets.
    """
    from scipy.special import betainc, betaln, logsumexp

    if flagged == 0:
        return 1.0
    at_bound = betainc(flagged, images - flagged + 1, false_alarm)
    counts, above = np.arange(flagged, images + 1), samples - rank + 1
    log_ways = -np.log1p(images) - betaln(counts + 1, images - counts + 1)
    log_chances = betaln(counts + above, images - counts + rank) - betaln(above, rank)
    return min(1.0, max(float(at_bound), float(np.exp(logsumexp(log_ways + log_chances)))))
