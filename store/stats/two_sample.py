"""Two-sample tests, for detecting drift. The permutation tests are seeded."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_PERMUTATIONS = 1999


class Outcome(NamedTuple):
    """A test statistic and its p-value."""

    statistic: float
    p_value: float


def ks_test(one: NDArray[np.float64], other: NDArray[np.float64]) -> Outcome:
    """Kolmogorov-Smirnov test of two samples of scalars."""
    from scipy.stats import ks_2samp

    found = ks_2samp(one, other)
    return Outcome(float(found.statistic), float(found.pvalue))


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


def _permutation_outcome(statistics: NDArray[Any]) -> Outcome:
    """Compute a permutation p-value. `statistics[0]` is the observed statistic."""
    seen = float(statistics[0])
    return Outcome(seen, float((statistics >= seen - 1e-6 * abs(seen)).mean()))
