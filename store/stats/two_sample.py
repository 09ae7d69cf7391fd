"""Two-sample tests, for detecting drift. The permutation tests are seeded.

Bundles get a copy of this file, so it imports nothing but NumPy.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

LEVEL = 0.01
"""The probability of a false drift alarm, for all tests together."""

_PERMUTATIONS = 1999
_MAX_EXACT = 4000
"""The most values, in both samples together, that get an exact Kolmogorov-Smirnov p-value."""


class Outcome(NamedTuple):
    """A test statistic and its p-value."""

    statistic: float
    p_value: float


class Column(NamedTuple):
    """One quantity that is tested for drift, on reference images and on new ones."""

    old: NDArray[Any]
    new: NDArray[Any]
    classes: Sequence[str] = ()
    """The class names if the values are predictions. Empty if they are scores."""

    def p_value(self) -> float:
        """Test whether both samples come from one distribution."""
        if self.classes:
            return chi_squared_test(*self._counts()).p_value
        return ks_test(self.old, self.new).p_value

    def describe(self) -> str:
        """Say what changed."""
        if self.classes:
            before, after = self.class_shares()
            most = np.argsort(-abs(after - before), kind="stable")[:2]
            changes = (f"{self.classes[k]} from {before[k]:.0%} to {after[k]:.0%}" for k in most)
            return f"the predicted classes changed: {', '.join(changes)}"
        above = [(self.new > np.quantile(self.old, share)).mean() for share in (0.5, 0.95)]
        return (
            f"the scores {'rose' if self.new.mean() > self.old.mean() else 'fell'}: {above[0]:.0%} "
            f"are above the old median, and {above[1]:.0%} above the old 95th percentile"
        )

    def class_shares(self) -> list[NDArray[np.float64]]:
        """Return each class's share of the old predictions, and of the new ones."""
        return [each / each.sum() for each in self._counts()]

    def _counts(self) -> list[NDArray[np.int64]]:
        return [np.bincount(each, minlength=len(self.classes)) for each in (self.old, self.new)]


def ks_test(one: NDArray[np.float64], other: NDArray[np.float64]) -> Outcome:
    """Kolmogorov-Smirnov test of two samples of scalars. Ties make it conservative."""
    one, other = sorted((np.sort(one), np.sort(other)), key=len)
    m, n, both = len(one), len(other), np.concatenate([one, other])
    # In units of 1 / (m n), so that the comparisons below are exact.
    gaps = n * one.searchsorted(both, "right") - m * other.searchsorted(both, "right")
    gap = int(abs(gaps).max())
    if m + n <= _MAX_EXACT:
        return Outcome(gap / (m * n), _exact_ks_p_value(m, n, gap))
    # Kolmogorov's limiting distribution. Near 0 it is 1, and its series converges slowly.
    squared = max(0.1, gap**2 / (m * n * (m + n)))
    series = sum((-1) ** (k - 1) * math.exp(-2 * k**2 * squared) for k in range(1, 20))
    return Outcome(gap / (m * n), min(1.0, 2 * series))


def _exact_ks_p_value(m: int, n: int, gap: int) -> float:
    """Return the share of the orderings of two samples that reach `gap` (Viehmann, 2021)."""
    taken = np.arange(m + 1)
    # Among the orderings of the first `step` values with `taken` from the first sample.
    reached = np.zeros(m + 1)
    for step in range(1, m + n + 1):
        reached[1:] += taken[1:] / step * (reached[:-1] - reached[1:])
        reached[abs(taken * n - (step - taken) * m) >= gap] = 1
    return float(reached[m])


def chi_squared_test(one: NDArray[np.int64], other: NDArray[np.int64]) -> Outcome:
    """Pearson's χ² test of two rows of counts. It permutes, so small counts are fine."""
    totals = (one + other)[one + other > 0]
    share = other.sum() / totals.sum()
    drawn = np.random.default_rng(0).multivariate_hypergeometric(totals, other.sum(), _PERMUTATIONS)
    rows = np.vstack([other[one + other > 0], drawn])
    return _permutation_outcome(
        ((rows - share * totals) ** 2 / (share * (1 - share) * totals)).sum(1)
    )


def mmd_test(one: NDArray[Any], other: NDArray[Any]) -> Outcome:
    """Permutation test of the squared maximum mean discrepancy (Gretton et al., 2012).

    The kernel is Gaussian, as wide as the median distance between the samples.
    """
    both = np.concatenate([one, other], dtype=np.float64)
    both -= both.mean(0)
    norms = (both**2).sum(1)
    distances = (norms[:, None] + norms - 2 * both @ both.T).clip(0)
    # A subsample of the rows is enough for the median heuristic.
    width = np.median(distances[:: max(1, len(both) // 200)]) or distances.max() or 1.0
    kernel = np.exp(-distances / width)
    weights = np.r_[np.full(len(one), 1 / len(one)), np.full(len(other), -1 / len(other))]
    shuffled = np.random.default_rng(0).permuted(np.tile(weights, (_PERMUTATIONS, 1)), axis=1)
    rows = np.vstack([weights, shuffled])
    # The weights sum to 0, so centring the kernel leaves the statistic unchanged, and reduces
    # float32 rounding error.
    rows, kernel = rows.astype(np.float32), (kernel - kernel.mean()).astype(np.float32)
    return _permutation_outcome(((rows @ kernel) * rows).sum(1, dtype=np.float64))


def holm(p_values: NDArray[np.float64]) -> NDArray[np.float64]:
    """Holm's step-down adjustment, which bounds the chance of any false rejection."""
    order = p_values.argsort()
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def _permutation_outcome(statistics: NDArray[Any]) -> Outcome:
    """Compute a permutation p-value. `statistics[0]` is the observed statistic."""
    seen = float(statistics[0])
    return Outcome(seen, float((statistics >= seen - 1e-6 * abs(seen)).mean()))
