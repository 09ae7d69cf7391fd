"""ROC and precision-recall curves, computed from all samples and thinned for plotting."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.stats.metrics import Sorted, Values

Positive = Literal["id", "ood"]
Kind = Literal["roc", "pr"]

_EVEN, _IN_EACH_TAIL = 80, 20


class Points(NamedTuple):
    """Points of a curve from left to right, and the threshold that gives each."""

    x: Values
    y: Values
    threshold: Values


class Band(NamedTuple):
    """The pointwise minimum and maximum of several curves."""

    x: Values
    low: Values
    high: Values


def thinned_thresholds(*datasets: Sorted) -> Values:
    """Pick ascending thresholds that trace a curve. The last one flags nothing."""
    picked = np.concatenate([each.values[_thinned_ranks(len(each))] for each in datasets])
    picked.sort()
    # Both ends of a tie are kept, since the curve crosses it in one straight jump.
    tied = np.append(picked[1:] == picked[:-1], True)
    return np.unique(np.concatenate([picked, np.nextafter(picked[tied], np.inf)]))


@dataclass(frozen=True)
class SortedPair:
    """One score's sorted values on the ID dataset and on one OOD dataset."""

    on_id: Sorted
    on_ood: Sorted

    @property
    def thresholds_95(self) -> Values:
        """The thresholds behind `fpr95_id_pos` and `fpr95_ood_pos`, in that order."""
        return np.array([np.nextafter(self.on_id.accept_95, np.inf), self.on_ood.flag_95])

    def curve(self, kind: Kind, positive: Positive) -> Points:
        """Return the thinned ROC or precision-recall curve."""
        spread = thinned_thresholds(self.on_id, self.on_ood)
        thresholds = np.union1d(spread, self.thresholds_95)
        points = self.at(thresholds[::-1] if positive == "ood" else thresholds, kind, positive)
        defined = ~np.isnan(points.y)
        return Points(*(column[defined] for column in points))

    def at(self, thresholds: Values, kind: Kind, positive: Positive) -> Points:
        """Return (FPR, TPR) or (recall, precision) at each threshold. Precision may be NaN."""
        ids, oods = len(self.on_id), len(self.on_ood)
        ids_accepted = self.on_id.values.searchsorted(thresholds)
        oods_accepted = self.on_ood.values.searchsorted(thresholds)
        if positive == "id":
            true, positives, false, negatives = ids_accepted, ids, oods_accepted, oods
        else:
            true, positives, false, negatives = oods - oods_accepted, oods, ids - ids_accepted, ids
        if kind == "roc":
            return Points(false / negatives, true / positives, thresholds)
        with np.errstate(invalid="ignore"):
            return Points(true / positives, true / (true + false), thresholds)


def band(curves: Sequence[Points]) -> Band:
    """Return the pointwise range of several curves, interpolating linearly."""
    every_x = np.unique(np.concatenate([curve.x for curve in curves]))
    x = every_x[_thinned_ranks(len(every_x))]
    heights = np.array([np.interp(x, curve.x, curve.y) for curve in curves])
    return Band(x, heights.min(0), heights.max(0))


@lru_cache(maxsize=64)
def _thinned_ranks(count: int) -> NDArray[np.int64]:
    """Pick indices into `count` sorted values: evenly spaced, and denser in both tails."""
    if count <= _EVEN + 2 * _IN_EACH_TAIL:
        return np.arange(count)
    tail = np.geomspace(1, count / 10, _IN_EACH_TAIL)
    ranks = np.concatenate([np.linspace(0, count - 1, _EVEN), tail, count - 1 - tail])
    return np.unique(ranks.round().astype(np.int64))
