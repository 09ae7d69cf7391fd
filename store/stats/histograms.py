"""Histograms and densities of scores, in one and two dimensions. Every sample is counted."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.stats.metrics import Values

Counts = NDArray[np.int64]

_ENTROPIES = ("entropy", "avg_entropy", "ens_entropy")
_MOST_DECADES = 12


@dataclass(frozen=True)
class Bins:
    """Equal-width bins on a linear or log axis. Values out of range go into the end bins."""

    low: float
    high: float
    count: int
    log: bool = False

    @classmethod
    def over(cls, vectors: Iterable[Values], count: int, log: bool = False) -> "Bins":
        """Return bins that span all values. `log` is honoured only if `can_log` allows it."""
        filled = [values for values in vectors if len(values)]
        low, high = min(float(v.min()) for v in filled), max(float(v.max()) for v in filled)
        if log and can_log(filled):
            least = low or min(float(v.min(where=v > 0, initial=high)) for v in filled)
            return cls(min(max(least, high / 10**_MOST_DECADES), high / 1.01), high, count, True)
        if high - low <= 1e-12 * abs(high):
            margin = abs(high) / 2 or 0.5
            low, high = low - margin, high + margin
        return cls(low, high, count)

    @cached_property
    def edges(self) -> Values:
        return (np.geomspace if self.log else np.linspace)(self.low, self.high, self.count + 1)

    @property
    def centres(self) -> Values:
        left, right = self.edges[:-1], self.edges[1:]
        return np.sqrt(left) * np.sqrt(right) if self.log else (left + right) / 2

    @property
    def width(self) -> float:
        """The width of a bin on a linear axis."""
        return (self.high - self.low) / self.count

    def shifted(self, fraction: float) -> "Bins":
        """Return linear bins of the same width, shifted left by `fraction` of a bin, plus one."""
        width = self.width
        return Bins(self.low - fraction * width, self.high + (1 - fraction) * width, self.count + 1)

    def index(self, values: Values) -> Counts:
        """Return each value's bin index. A bin includes its left edge."""
        if self.log:
            return self.edges[1:-1].searchsorted(values, "right")
        # Arithmetic is several times faster than a search, and is then corrected for rounding.
        scaled = (values - self.low) * (self.count / (self.high - self.low))
        index = scaled.clip(0, self.count - 1).astype(np.int64)
        index -= values < self.edges[index]
        index += values >= self.edges[index + 1]
        return index.clip(0, self.count - 1)

    def counts(self, values: Values) -> Counts:
        return np.bincount(self.index(values), minlength=self.count)


def can_log(vectors: Iterable[Values]) -> bool:
    """Whether a logarithmic axis can show these scores: none negative, and not all zero."""
    filled = [values for values in vectors if len(values)]
    return all(v.min() >= 0 for v in filled) and any(v.max() > 0 for v in filled)


def prefers_log_axis(vectors: Collection[Values]) -> bool:
    """Whether the scores spread out much better on a log axis than on a linear one."""

    def piling(bins: Bins) -> float:
        # This only picks an axis, so a few hundred samples of each dataset do.
        counts = [bins.counts(values[:: len(values) // 300 + 1]) for values in vectors]
        return sum(float(each.max() / each.sum()) for each in counts)

    return piling(Bins.over(vectors, 10, log=True)) < 0.7 * piling(Bins.over(vectors, 10))


def score_bins(score: str, classes: int, vectors: Sequence[Values], count: int) -> Bins:
    """Return bins over a score's values, or over [0, ln classes] for an entropy."""
    found = Bins.over(vectors, count)
    most = math.log(max(classes, 1))
    if score in _ENTROPIES and classes > 1 and found.low >= -1e-9 and found.high <= most + 1e-9:
        return Bins(0.0, most, count)
    return found


def joint_counts(x: Values, y: Values, x_bins: Bins, y_bins: Bins) -> Counts:
    """Return the 2D histogram, shaped (y bins, x bins)."""
    cells = y_bins.index(y) * x_bins.count + x_bins.index(x)
    counts = np.bincount(cells, minlength=x_bins.count * y_bins.count)
    return counts.reshape(y_bins.count, x_bins.count)


class Clusters(NamedTuple):
    """The mean position and the sample count of each non-empty grid cell."""

    x: Values
    y: Values
    samples: Counts


def clusters(x: Values, y: Values, x_bins: Bins, y_bins: Bins) -> Clusters:
    """Merge the points in each grid cell, to bound the size of a scatter plot."""
    cells = y_bins.index(y) * x_bins.count + x_bins.index(x)
    counts = np.bincount(cells)
    some = counts > 0
    x_mean, y_mean = (np.bincount(cells, values)[some] / counts[some] for values in (x, y))
    return Clusters(x_mean, y_mean, counts[some])


def conditional(counts: Counts) -> Values:
    """Normalise each column of a 2D histogram to sum to 1. Empty columns become NaN."""
    with np.errstate(invalid="ignore"):
        shares: Values = counts / counts.sum(0)
    return shares


def density(x: Values, y: Values, x_bins: Bins, y_bins: Bins) -> Values:
    """Gaussian kernel density estimate on a grid, with Scott's bandwidth and reflected borders."""
    from scipy.ndimage import gaussian_filter

    widths = [
        max(float(values.std()) * len(values) ** (-1 / 6) * bins.count / (bins.high - bins.low), 1)
        for values, bins in ((y, y_bins), (x, x_bins))
    ]
    smooth: Values = gaussian_filter(joint_counts(x, y, x_bins, y_bins) / len(x), widths)
    return smooth


def enclosing_levels(shares: Values, masses: Sequence[float]) -> list[float]:
    """Return the contour level that encloses each probability mass of a density."""
    falling = np.sort(shares, axis=None)[::-1]
    return [float(falling.take(i, mode="clip")) for i in falling.cumsum().searchsorted(masses)]


def by_class(values: Values, classes: NDArray[np.int32]) -> dict[int, Values]:
    """Split values by class, ordered by descending mean."""
    order = np.argsort(classes, kind="stable")
    found, starts = np.unique(classes[order], return_index=True)
    parts = dict(zip(found.tolist(), np.split(values[order], starts[1:]), strict=True))
    return dict(sorted(parts.items(), key=lambda item: -item[1].mean()))
