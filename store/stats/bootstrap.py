"""Percentile bootstrap intervals for FPR@95, drawn without resampling any array.

FPR@95 depends on a resample only through one order statistic and some counts. The k-th smallest
of n draws lies at a Beta(k, n − k + 1) share of the sorted scores, and the counts are binomial,
so each replicate has the bootstrap's exact distribution at a cost that doesn't grow with n.
"""

from collections.abc import Sequence

import numpy as np

from store.stats.delong import Ranked
from store.stats.metrics import Values

REPLICATES = 4000


def fpr_intervals(on_id: Ranked, on_ood: Sequence[Ranked]) -> dict[str, tuple[float, float]]:
    """The 95% interval of each FPR's mean over some OOD datasets."""
    rng = np.random.default_rng(0)
    replicates = {
        "fpr95_id_pos": id_positive(on_id, on_ood, rng),
        "fpr95_ood_pos": ood_positive(on_id, on_ood, rng),
    }
    return {
        metric: (float(low), float(high))
        for metric, values in replicates.items()
        for low, high in [np.quantile(values, [0.025, 0.975])]
    }


def id_positive(on_id: Ranked, on_ood: Sequence[Ranked], rng: np.random.Generator) -> Values:
    """Replicates of the mean `fpr95_id_pos`. One resample of ID sets the threshold for all."""
    thresholds = _at_95(on_id.values, _draws(on_id), rng)
    rates = [
        rng.binomial(_draws(each), each.values.searchsorted(thresholds, "right") / len(each.values))
        / _draws(each)
        for each in on_ood
    ]
    return np.asarray(np.mean(rates, 0))


def ood_positive(on_id: Ranked, on_ood: Sequence[Ranked], rng: np.random.Generator) -> Values:
    """Replicates of the mean `fpr95_ood_pos`. One resample of ID meets every set's threshold."""
    count, draws = len(on_id.values), _draws(on_id)
    thresholds = np.sort([_at_95(each.values[::-1], _draws(each), rng) for each in on_ood], 0).T
    between = np.diff(on_id.values.searchsorted(thresholds, "left"), prepend=0, append=count)
    accepted = rng.multinomial(draws, between / count).cumsum(1)[:, :-1]
    return np.asarray(1 - accepted.mean(1) / draws)


def _draws(dataset: Ranked) -> int:
    """The size of a resample."""
    return round(dataset.effective_size)


def _at_95(ordered: Values, draws: int, rng: np.random.Generator) -> Values:
    """In each resample, the first value by which 95% of it is reached."""
    rank = (95 * draws + 99) // 100
    places = len(ordered) * rng.beta(rank, draws - rank + 1, REPLICATES)
    return ordered.take(places.astype(np.int64), mode="clip")
