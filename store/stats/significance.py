"""Confidence intervals and significance tests for comparing scores on the same samples.

AUROCs use DeLong's method (DeLong et al., 1988), with Holm's correction for multiple comparisons.
FPR@95 uses the percentile bootstrap.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from store.stats.groups import Groups, effective_sizes
from store.stats.metrics import Z95, Sorted, Values, auroc_interval, delong_covariance, mutual_ranks
from store.stats.two_sample import holm

LEVEL = 0.05
"""Family-wise significance level: the chance of calling any two equal scores different."""


_REPLICATES = 4000


class Ranked:
    """One dataset's sorted scores, with the permutation that sorted them.

    Tests treat them as `effective_size` independent samples, by default all of them.
    """

    def __init__(self, scores: Values, effective_size: float | None = None) -> None:
        self.effective_size = effective_size or len(scores)
        self.order = scores.argsort().astype(np.int32)
        self.values: Values = scores[self.order]

    def by_sample(self, of_values: Values) -> Values:
        """Put values that are in sorted order back into sample order."""
        found = np.empty(len(self.values))
        found[self.order] = of_values
        return found


def placements(one: Ranked, other: Ranked) -> tuple[Values, Values]:
    """Each dataset's `Ranks.placements` among the other, in the order of its samples."""
    of_one, of_other = mutual_ranks(one.values, other.values)
    return one.by_sample(of_one.placements), other.by_sample(of_other.placements)


@dataclass(frozen=True)
class Aurocs:
    """The AUROCs of several scores on the same samples, and the covariance of these estimates."""

    values: Values
    covariance: Values

    @property
    def best(self) -> int:
        """Index of the highest AUROC. The first wins ties, up to rounding error."""
        return int(self.values.round(12).argmax())

    def interval(self, index: int) -> tuple[float, float]:
        """One AUROC's 95% interval."""
        low, high = auroc_interval(self.values[index], self.covariance[index, index])
        return float(low), float(high)

    def difference(self, one: int, other: int) -> tuple[float, float, float]:
        """Return the difference of two AUROCs and its uncorrected 95% interval."""
        value, margin = float(self._differences[one, other]), Z95 * float(self._errors[one, other])
        return value, value - margin, value + margin

    @cached_property
    def _differences(self) -> Values:
        differences: Values = self.values[:, None] - self.values
        return np.where(abs(differences) < 1e-13, 0.0, differences)

    @cached_property
    def _errors(self) -> Values:
        variances = self.covariance.diagonal()
        errors: Values = np.sqrt((variances[:, None] + variances - 2 * self.covariance).clip(0))
        return errors

    @cached_property
    def p_values(self) -> Values:
        """Matrix of two-sided p-values for the hypothesis that two AUROCs are equal."""
        with np.errstate(divide="ignore", invalid="ignore"):
            z = np.where(self._differences == 0, 0.0, abs(self._differences) / self._errors)
        # Not SciPy's, whose import would take longer than all the rest of a report.
        return np.asarray(np.vectorize(math.erfc, otypes=[float])(z / math.sqrt(2)))

    @cached_property
    def corrected(self) -> Values:
        """The p-values after Holm's correction over all pairs.

        The best is picked from the same data, so any pair might have been the one to report.
        Correcting only for the comparisons with the winner finds winners among equals too often.
        """
        pairs = np.triu_indices(len(self.values), 1)
        corrected = np.ones_like(self.p_values)
        corrected[pairs] = corrected.T[pairs] = holm(self.p_values[pairs])
        return corrected

    def tied(self, index: int) -> bool:
        """Whether a score is not significantly worse than the best."""
        return bool(self.corrected[index, self.best] >= LEVEL)


def paired_aurocs(
    on_id: list[Ranked], on_ood: Iterable[list[Ranked]]
) -> tuple[Aurocs, list[Aurocs]]:
    """Return the AUROCs' unweighted mean over the OOD datasets, and the AUROCs on each.

    Each list has one entry a score. The datasets are independent, but all are measured against
    the same ID samples, so the ID placements are averaged before their covariance is taken.
    """
    each, from_on_ood, id_size = [], [], on_id[0].effective_size
    of_on_id = np.zeros((len(on_id), len(on_id[0].values)))
    for dataset in on_ood:
        pairs = [placements(ood, ids) for ids, ood in zip(on_id, dataset, strict=True)]
        # One minus `beating` is DeLong's ID placement, which has the same covariance.
        beaten, beating = (np.array(side) for side in zip(*pairs, strict=True))
        of_on_id += beating
        from_on_ood.append(delong_covariance(beaten, dataset[0].effective_size))
        each.append(Aurocs(beaten.mean(1), from_on_ood[-1] + delong_covariance(beating, id_size)))
    covariance = (np.sum(from_on_ood, 0) + delong_covariance(of_on_id, id_size)) / len(each) ** 2
    return Aurocs(np.mean([found.values for found in each], 0), covariance), each


class RankedScore(TypedDict):
    """One score's mean AUROC and its difference from the best, each as [value, low, high]."""

    index: int
    auroc: list[float]
    difference: list[float]
    p_value: float
    p_corrected: float
    tied: bool


class LeaveOneOut(TypedDict):
    """For one held-out OOD dataset: the best score on the others, and its own best score."""

    chosen: int
    auroc: float
    best: int
    best_auroc: float
    held: bool


class PairedTests(TypedDict):
    """The ranking, best first, and the leave-one-dataset-out check. It is stored as JSON."""

    places: list[RankedScore]
    left_out: list[LeaveOneOut]


def paired_tests(mean: Aurocs, by_dataset: list[Aurocs]) -> PairedTests:
    """Rank by the `mean` over the datasets, and test each score against the best."""
    places = [
        RankedScore(
            index=index,
            auroc=[float(mean.values[index]), *mean.interval(index)],
            difference=[*mean.difference(index, mean.best)],
            p_value=float(mean.p_values[index, mean.best]),
            p_corrected=float(mean.corrected[index, mean.best]),
            tied=mean.tied(index),
        )
        for index in (-mean.values.round(12)).argsort(kind="stable").tolist()
    ]
    return PairedTests(places=places, left_out=_leave_one_out(by_dataset))


def fpr_intervals(on_id: Ranked, on_ood: Sequence[Ranked]) -> dict[str, tuple[float, float]]:
    """Return the 95% bootstrap interval of each FPR@95, averaged over the OOD datasets.

    No array is resampled. FPR@95 depends on a resample only through one order statistic and some
    counts. The k-th smallest of n draws lies at a Beta(k, n − k + 1) quantile of the sorted scores,
    and the counts are binomial. So each replicate has the bootstrap's exact distribution, at a cost
    that does not grow with n.
    """
    rng = np.random.default_rng(0)
    replicates = {
        "fpr95_id_pos": bootstrap_id_positive(on_id, on_ood, rng),
        "fpr95_ood_pos": bootstrap_ood_positive(on_id, on_ood, rng),
    }
    return {
        metric: (float(low), float(high))
        for metric, values in replicates.items()
        for low, high in [np.quantile(values, [0.025, 0.975])]
    }


def bootstrap_id_positive(
    on_id: Ranked, on_ood: Sequence[Ranked], rng: np.random.Generator
) -> Values:
    """Draw replicates of the mean `fpr95_id_pos`. All OOD sets share each ID resample."""
    thresholds = _at_95(on_id.values, _resample_size(on_id), rng)
    rates = [
        rng.binomial(
            _resample_size(each), each.values.searchsorted(thresholds, "right") / len(each.values)
        )
        / _resample_size(each)
        for each in on_ood
    ]
    return np.asarray(np.mean(rates, 0))


def bootstrap_ood_positive(
    on_id: Ranked, on_ood: Sequence[Ranked], rng: np.random.Generator
) -> Values:
    """Draw replicates of the mean `fpr95_ood_pos`. All OOD sets share each ID resample."""
    count, draws = len(on_id.values), _resample_size(on_id)
    thresholds = np.sort(
        [_at_95(each.values[::-1], _resample_size(each), rng) for each in on_ood], 0
    ).T
    between = np.diff(on_id.values.searchsorted(thresholds, "left"), prepend=0, append=count)
    accepted = rng.multinomial(draws, between / count).cumsum(1)[:, :-1]
    return np.asarray(1 - accepted.mean(1) / draws)


class SliceAurocs(NamedTuple):
    """Each slice's AUROC and interval. The interval is NaN for a slice of one group."""

    auroc: Values
    low: Values
    high: Values


def slice_aurocs(
    values: Values,
    slices: NDArray[np.int64],
    groups: Groups,
    others: Sequence[Sorted],
    is_ood: bool,
) -> SliceAurocs:
    """Compute each slice's mean AUROC against `others`, with DeLong's interval.

    `slices` has each sample's slice index. Indices count from 0, and no slice is empty.
    The variances are those of `delong_covariance`, summed in closed form for all slices at once:
    ranking `others` among each of thousands of slices would be slow.
    """
    effective = effective_sizes(groups, slices)
    order = np.lexsort((values, slices))
    values, slices = values[order], slices[order]
    sizes = np.bincount(slices)

    def means(each: Values) -> Values:
        return np.asarray(np.bincount(slices, each) / sizes)

    # For each sample: how many of its own slice score below it, and how many tie with it.
    starts = np.r_[True, (values[1:] != values[:-1]) | (slices[1:] != slices[:-1])]
    tie = starts.cumsum() - 1
    below = np.flatnonzero(starts)[tie] - (sizes.cumsum() - sizes)[slices]
    tied = np.bincount(tie)[tie]
    # Searching for ascending values is several times faster.
    ascending = values.argsort()
    placements, of_others = np.zeros(len(values)), np.zeros(len(sizes))
    for other in others:
        ends = np.empty((2, len(values)))
        ends[0, ascending] = other.values.searchsorted(values[ascending], "left")
        ends[1, ascending] = other.values.searchsorted(values[ascending], "right")
        above, equal = 1 - ends[1] / len(other), (ends[1] - ends[0]) / len(other)
        placements += (above + equal / 2) / len(others)
        # The variance of the other set's placements, from its mean over the slice's pairs.
        squares = means((2 * below + tied) * above + (below + tied / 4) * equal) / sizes
        of_others += (squares - means(above + equal / 2) ** 2) / max(1, other.effective_size - 1)
    auroc = means(placements)
    own = means((placements - auroc[slices]) ** 2) / np.where(effective > 1, effective - 1, np.nan)
    auroc = 1 - auroc if is_ood else auroc
    return SliceAurocs(auroc, *auroc_interval(auroc, own + of_others / len(others) ** 2))


class ConditionalAurocs(NamedTuple):
    """The AUROCs of two scores, x and y, within bins of x that hold equally many samples.

    After the bins comes one more entry, for all measured bins together: the chance that an OOD
    sample scores above an ID sample of its own bin. A bin with too few samples has NaN.
    """

    edges: Values
    """The least x of each bin but the first."""
    counts: NDArray[np.int64]
    """The ID and the OOD samples of each bin, shaped (2, bins + 1)."""
    of_x: Values
    of_y: Values
    low: Values
    """With `high`, DeLong's 95% interval of `of_y`."""
    high: Values


def conditional_aurocs(
    xs: Sequence[Ranked], ys: Sequence[Values], bins: int, least: int
) -> ConditionalAurocs:
    """Measure what y adds to x. `xs` and `ys` are of ID, then of OOD.

    Tied values of x share a bin, so there may be fewer than `bins`. A bin is measured if it has
    `least` samples of both datasets. Its interval takes its share of the effective sizes.
    """
    pool = np.sort(np.concatenate([x.values for x in xs]), kind="stable")
    edges = np.unique(pool[np.arange(1, bins) * len(pool) // bins])
    edges = edges[edges > pool[0]]
    cuts = [x.values.searchsorted(edges) for x in xs]
    x_parts = [np.split(x.values, cut) for x, cut in zip(xs, cuts, strict=True)]
    y_parts = [np.split(y[x.order], cut) for x, y, cut in zip(xs, ys, cuts, strict=True)]
    counts = np.array([[len(part) for part in parts] for parts in x_parts])
    sizes = counts * np.array([[x.effective_size / len(x.values)] for x in xs])
    measured = (counts >= least).all(0) & (sizes > 1).all(0)
    of_x, of_y, variance = np.full((3, len(edges) + 2), np.nan)
    for at in np.flatnonzero(measured):
        of_x[at] = mutual_ranks(x_parts[0][at], x_parts[1][at])[1].placements.mean()
        ranks = mutual_ranks(np.sort(y_parts[0][at]), np.sort(y_parts[1][at]))
        on_id, on_ood = (each.placements for each in ranks)
        of_y[at] = on_ood.mean()
        variance[at] = on_id.var() / (sizes[0, at] - 1) + on_ood.var() / (sizes[1, at] - 1)
    if measured.any():
        pairs = counts.prod(0)[measured]
        weights = pairs / pairs.sum()
        of_x[-1], of_y[-1] = (each[:-1][measured] @ weights for each in (of_x, of_y))
        variance[-1] = variance[:-1][measured] @ weights**2
    counts = np.column_stack([counts, counts[:, measured].sum(1)])
    return ConditionalAurocs(edges, counts, of_x, of_y, *auroc_interval(of_y, variance))


def _leave_one_out(by_dataset: list[Aurocs]) -> list[LeaveOneOut]:
    rows = []
    for own in by_dataset:
        if others := [each.values for each in by_dataset if each is not own]:
            chosen = int(np.mean(others, 0).round(12).argmax())
            rows.append(
                LeaveOneOut(
                    chosen=chosen,
                    auroc=float(own.values[chosen]),
                    best=own.best,
                    best_auroc=float(own.values[own.best]),
                    held=own.tied(chosen),
                )
            )
    return rows


def _resample_size(dataset: Ranked) -> int:
    """Return the size of a bootstrap resample: the effective sample size, rounded."""
    return round(dataset.effective_size)


def _at_95(ordered: Values, draws: int, rng: np.random.Generator) -> Values:
    """Draw the 95th percentile of each bootstrap resample of `ordered`."""
    rank = (95 * draws + 99) // 100
    places = len(ordered) * rng.beta(rank, draws - rank + 1, _REPLICATES)
    return ordered.take(places.astype(np.int64), mode="clip")
