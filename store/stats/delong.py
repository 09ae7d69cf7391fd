"""Paired comparison of AUROCs on the same samples (DeLong et al., 1988), and Holm's correction."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from store.stats.metrics import Z95, Values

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
