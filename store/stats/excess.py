"""The test of whether a batch has more alarms than the false-alarm guarantee explains.

Bundles carry a copy of this module, so it imports only NumPy.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

EXCESS_LEVEL = 0.01
"""Significance level of the test."""


def excess_p_value(flagged: int, images: int, false_alarm: float, rank: int, samples: int) -> float:
    """Return the probability of at least `flagged` alarms in a batch that is all ID.

    The binomial tail at α alone would blame a large batch for an unlucky calibration set, so this
    is the larger of it and the beta-binomial tail, which averages over calibration sets.
    """
    if flagged == 0:
        return 1.0
    log_factorial = np.log(np.arange(images + samples + 1).clip(min=1)).cumsum()
    alarms, above = np.arange(flagged, images + 1), samples - rank
    passes = images - alarms
    log_ways = log_factorial[images] - log_factorial[alarms] - log_factorial[passes]
    at_bound = alarms * np.log(false_alarm) + passes * np.log1p(-false_alarm)
    # log B(alarms + above + 1, passes + rank) − log B(above + 1, rank)
    averaged = log_factorial[alarms + above] + log_factorial[passes + rank - 1] - log_factorial[-1]
    averaged -= log_factorial[above] + log_factorial[rank - 1] - log_factorial[samples]
    tails = (float(np.exp(log_ways + each).sum()) for each in (at_bound, averaged))
    return min(1.0, max(tails))


RankedThreshold = tuple[float, int | None, int]
"""A threshold's value, its rank, and the number of calibration samples that it ranks among.

The rank is None for a class that has no threshold of its own.
"""


def batch_p_value(
    false_alarm: float,
    scores: NDArray[np.float64],
    overall: RankedThreshold,
    predictions: NDArray[Any] | None = None,
    per_class: Sequence[RankedThreshold] = (),
) -> float:
    """Test independent images for excess alarms: at the overall threshold, and at each class's."""
    by_class = [(scores[predictions == index], each) for index, each in enumerate(per_class)]
    tests = [(scores, overall), *(each for each in by_class if len(each[0]))]
    p_overall, *of_classes = (
        excess_p_value(int((values >= limit).sum()), len(values), false_alarm, rank, samples)
        for values, (limit, rank, samples) in tests
        if rank
    )
    if not of_classes:
        return p_overall
    # Bonferroni: half of the level for the overall threshold, and half for the classes'.
    return min(1.0, 2 * p_overall, 2 * len(of_classes) * min(of_classes))
