"""Paired comparison of AUROCs on the same samples (DeLong et al., 1988), and Holm's correction."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from store.stats.groups import Groups, effective_sizes
from store.stats.metrics import Z95, Sorted, Values

LEVEL = 0.05
"""The chance that a comparison calls any two equally good scores different."""


class Ranked:
    """One dataset's scores in ascending order, and the sample that each belongs to.

    Tests count them as `effective_size` independent samples. The default is all of them.
    """

    def __init__(self, scores: Values, effective_size: float | None = None) -> None:
        self.effective_size = effective_size or len(scores)
        self.order = scores.argsort().astype(np.int32)
        self.values: Values = scores[self.order]

    def by_sample(self, of_values: Values) -> Values:
        """Numbers that belong to the sorted values, in the samples' order."""
        found = np.empty(len(self.values))
        found[self.order] = of_values
        return found


def placements(one: Ranked, other: Ranked) -> tuple[Values, Values]:
    """For each sample of two datasets, the share of the other that scores below it.

    Ties count half. Searching takes most of the time, so one search serves both datasets.
    """
    below = other.values.searchsorted(one.values)
    not_above = below.copy()
    tied = other.values.take(below, mode="clip") == one.values
    not_above[tied] = other.values.searchsorted(one.values[tied], "right")
    # The other's value in place j is above those of ours that have at most j not above them.
    size = len(other.values)
    passed = np.bincount(np.concatenate([below, not_above]), minlength=size)[:size].cumsum()
    return (
        one.by_sample((below + not_above) / (2 * size)),
        other.by_sample(passed / (2 * len(one.values))),
    )


@dataclass(frozen=True)
class Aurocs:
    """The AUROCs of several scores on the same samples, and the covariance of these estimates."""

    values: Values
    covariance: Values

    @property
    def best(self) -> int:
        """The first of the highest. Equal AUROCs may differ in their last bits."""
        return int(self.values.round(12).argmax())

    def interval(self, index: int) -> tuple[float, float]:
        """One AUROC's 95% interval."""
        value, margin = float(self.values[index]), Z95 * self.covariance[index, index] ** 0.5
        return max(0.0, value - float(margin)), min(1.0, value + float(margin))

    def difference(self, one: int, other: int) -> tuple[float, float, float]:
        """One AUROC less another, and the ends of its 95% interval, without any correction."""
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
        """For every two scores, the two-sided p-value of their AUROCs being equal."""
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
        """Whether these samples fail to show a score worse than the best."""
        return bool(self.corrected[index, self.best] >= LEVEL)


def holm(p_values: Values) -> Values:
    """Holm's step-down adjustment, which bounds the chance of any false rejection."""
    order = p_values.argsort()
    adjusted = np.empty_like(p_values)
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def paired_aurocs(
    on_id: list[Ranked], on_ood: Iterable[list[Ranked]]
) -> tuple[Aurocs, list[Aurocs]]:
    """The AUROCs' unweighted mean over some OOD datasets, and the AUROCs on each.

    Each list has one entry a score. The datasets are independent, but all are measured against
    the same ID samples, so the ID placements are averaged before their covariance is taken.
    """
    each, from_on_ood = [], []
    of_on_id = np.zeros((len(on_id), len(on_id[0].values)))
    for dataset in on_ood:
        pairs = [placements(ood, ids) for ids, ood in zip(on_id, dataset, strict=True)]
        # One minus `beating` is DeLong's ID placement, which has the same covariance.
        beaten, beating = (np.array(side) for side in zip(*pairs, strict=True))
        of_on_id += beating
        from_on_ood.append(_covariance_of_mean(beaten, dataset[0]))
        each.append(
            Aurocs(beaten.mean(1), from_on_ood[-1] + _covariance_of_mean(beating, on_id[0]))
        )
    covariance = (np.sum(from_on_ood, 0) + _covariance_of_mean(of_on_id, on_id[0])) / len(each) ** 2
    return Aurocs(np.mean([found.values for found in each], 0), covariance), each


def _covariance_of_mean(placements: Values, dataset: Ranked) -> Values:
    return np.atleast_2d(np.cov(placements, bias=True)) / (dataset.effective_size - 1)


class RankedScore(TypedDict):
    """One score's mean AUROC and its difference from the best, each with its interval's ends."""

    index: int
    auroc: list[float]
    difference: list[float]
    p_value: float
    p_corrected: float
    tied: bool


class LeaveOneOut(TypedDict):
    """On one dataset: the score that is best on the others, and the dataset's own best."""

    chosen: int
    auroc: float
    best: int
    best_auroc: float
    held: bool


class PairedTests(TypedDict):
    """The scores, best first, and each dataset in turn left out, if there are several."""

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
    thresholds = _at_95(on_id.values, _resample_size(on_id), rng)
    rates = [
        rng.binomial(
            _resample_size(each), each.values.searchsorted(thresholds, "right") / len(each.values)
        )
        / _resample_size(each)
        for each in on_ood
    ]
    return np.asarray(np.mean(rates, 0))


def ood_positive(on_id: Ranked, on_ood: Sequence[Ranked], rng: np.random.Generator) -> Values:
    """Replicates of the mean `fpr95_ood_pos`. One resample of ID meets every set's threshold."""
    count, draws = len(on_id.values), _resample_size(on_id)
    thresholds = np.sort(
        [_at_95(each.values[::-1], _resample_size(each), rng) for each in on_ood], 0
    ).T
    between = np.diff(on_id.values.searchsorted(thresholds, "left"), prepend=0, append=count)
    accepted = rng.multinomial(draws, between / count).cumsum(1)[:, :-1]
    return np.asarray(1 - accepted.mean(1) / draws)


def _resample_size(dataset: Ranked) -> int:
    """The size of a resample."""
    return round(dataset.effective_size)


def _at_95(ordered: Values, draws: int, rng: np.random.Generator) -> Values:
    """In each resample, the first value by which 95% of it is reached."""
    rank = (95 * draws + 99) // 100
    places = len(ordered) * rng.beta(rank, draws - rank + 1, REPLICATES)
    return ordered.take(places.astype(np.int64), mode="clip")


class SliceAurocs(NamedTuple):
    """One entry a slice. A slice of one sample or group has NaN for its interval."""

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
    """Each slice's mean AUROC against the `others`. Slices count from 0, and none is empty."""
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
    margin = Z95 * np.sqrt((own + of_others / len(others) ** 2).clip(0))
    auroc = 1 - auroc if is_ood else auroc
    return SliceAurocs(auroc, (auroc - margin).clip(0, 1), (auroc + margin).clip(0, 1))
