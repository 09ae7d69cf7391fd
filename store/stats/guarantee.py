"""The false-alarm guarantee, "at most α false alarms with confidence γ", and its rank rule.

It assumes only that the calibration samples and later ID samples are independent draws from one
distribution. Ties make it conservative, never wrong.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Context

from store.errors import UserError, comma_list
from store.wording import option

_MOST_SAMPLES = 1 << 53


@dataclass(frozen=True)
class FalseAlarmBound:
    """A guarantee that at most `false_alarm` of ID is flagged, with probability `confidence`.

    The probability is over the draw of the calibration set.
    """

    false_alarm: float = 0.05
    confidence: float = 0.95

    def __post_init__(self) -> None:
        for name, value, example in (
            ("false_alarm", self.false_alarm, "0.05 for 5%"),
            ("confidence", self.confidence, "0.95 for 95%"),
        ):
            if not 0 < value < 1:
                raise UserError(
                    f"{option(name)} must be above 0 and below 1, such as {example}; not {value:g}."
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
        """The minimum number of calibration samples for this guarantee."""
        return bisect_left(range(1, _MOST_SAMPLES), True, key=lambda n: self._holds(n, n)) + 1

    def efficient_size(self, most: int) -> int:
        """Return the calibration size, up to `most`, whose threshold flags the most images.

        The threshold passes over one more calibration sample at certain sizes (59, 93, 124, ...
        by default), and gets stricter between them. Too few for the guarantee are all used.
        """
        if (rank := self.rank(most)) is None:
            return most
        sizes = range(most - rank + 1, most + 1)
        return sizes[bisect_left(sizes, True, key=lambda n: self._holds(n - (most - rank), n))]

    def kept_by(self, samples: int) -> "FalseAlarmBound":
        """Return this guarantee, with its confidence lowered if `samples` is too few for it."""
        if self.rank(samples) is not None:
            return self
        # Round down to three digits. The factor just below 1 avoids landing exactly on the limit,
        # where floating-point error could make the guarantee fail.
        exact = -math.expm1(samples * math.log1p(-self.false_alarm)) * (1 - 1e-12)
        rounded = Context(prec=3, rounding=ROUND_DOWN).create_decimal(exact)
        return FalseAlarmBound(self.false_alarm, float(rounded))

    def _holds(self, rank: int, samples: int) -> bool:
        if rank == samples:
            return -math.expm1(samples * math.log1p(-self.false_alarm)) >= self.confidence
        from scipy.special import betainc

        return bool(betainc(samples - rank + 1, rank, self.false_alarm) >= self.confidence)


def per_class_guarantee_text(alarm_bound: FalseAlarmBound, own: int, sharing: Sequence[str]) -> str:
    """Describe the guarantee of per-class thresholds.

    `own` classes have their own threshold, and the classes in `sharing` use the overall one.
    """
    needed = f"fewer than {alarm_bound.samples_needed:,} calibration images"
    if not own:
        return (
            f"Every class has {needed}, so all get the overall threshold: "
            f"{comma_list(sharing, 20)}. It gives {alarm_bound} over all classes together, and no "
            "bound for any one class."
        )
    text = (
        f"Each class with a threshold of its own ({own:,} of {own + len(sharing):,}) has, taken "
        f"alone, {alarm_bound} among the ID images that are predicted as that class."
    )
    total = "The total over all classes is not guaranteed at that confidence: it is at most"
    if not sharing:
        return f"{text} {total} {100 * alarm_bound.false_alarm:.10g}% if every class's bound holds."
    return (
        f"{text} These have {needed}, and get the overall threshold and no bound of their own: "
        f"{comma_list(sharing, 20)}. {total} {min(100, 200 * alarm_bound.false_alarm):.10g}% if "
        "those bounds and the overall threshold's all hold."
    )
