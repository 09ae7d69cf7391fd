"""How well a score finds a classifier's mistakes (Geifman et al., 2019)."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray


def selective_metrics(
    values: NDArray[np.float64], wrong: NDArray[np.bool_]
) -> tuple[float, float | None]:
    """The AURC, and the AUROC of wrong against right predictions, which needs some of each.

    The AURC is the mean over k = 1…n of the error rate among the k lowest scores. Tied samples
    count at their mean error, which is the mean over all their orders.
    """
    every, mistakes = np.sort(values), np.sort(values[wrong])
    count, errors = len(every), len(mistakes)
    # Each mistake is equally likely at any place from `below` + 1 to `up_to`.
    below, up_to = every.searchsorted(mistakes, "left"), every.searchsorted(mistakes, "right")
    costs = _summed_costs(count)
    aurc = min(1.0, float(((costs[up_to] - costs[below]) / (up_to - below)).sum()) / count)
    if errors in (0, count):
        return errors / count, None
    twice_wins = int((below + up_to).sum()) - errors**2
    return aurc, twice_wins / (2 * errors * (count - errors))


@lru_cache(maxsize=2)
def _summed_costs(count: int) -> NDArray[np.float64]:
    """A mistake at place p adds 1/k to the k-th error rate for each k ≥ p. Summed over p."""
    costs = np.cumsum(1 / np.arange(count, 0, -1))[::-1]
    return np.concatenate([[0.0], np.cumsum(costs)])
