"""`SampleFilter`: the samples behind a table's row, or a chart's point, bin or cell."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from store.analysis.calibration import Mask
from store.analysis.run_results import RunResults, series_title
from store.analysis.slices import groupings
from store.errors import UserError, comma_list, unknown
from store.records import ID, NO_LABEL, Series
from store.stats.decisions import threshold_accepting
from store.stats.histograms import Bins
from store.stats.metrics import Values

Outcome = Literal["right", "wrong", "no label"]


class ScoreRange(NamedTuple):
    """The scores from `low` up to, but not including, `high`. None leaves that end open."""

    series: Series
    low: float | None
    high: float | None

    @classmethod
    def of_bin(cls, series: Series, bins: Bins, index: int) -> "ScoreRange":
        """Return the range of a histogram's bin. The end bins also hold all scores beyond them."""
        low, high = bins.edges[index : index + 2].tolist()
        return cls(series, low if index else None, high if index < bins.count - 1 else None)


class WrongMembers(NamedTuple):
    """Exactly `number` of these members get the sample wrong, when each accepts 95% of ID."""

    score: str
    members: tuple[int, ...]
    number: int


@dataclass(frozen=True)
class SampleFilter:
    """The samples of some datasets that meet all of the given conditions."""

    datasets: tuple[str, ...]
    slice: tuple[str, str] | None = None
    """A key of the metadata, and one of its slices."""
    class_index: int | None = None
    """The true class, or the predicted class in a dataset with no labels."""
    prediction: Outcome | None = None
    ranges: tuple[ScoreRange, ...] = ()
    wrong_members: WrongMembers | None = None
    held_out: bool = False
    """Whether to leave out the samples that the threshold was set on, as rates of alarms do."""

    def mask(self, run: RunResults, dataset: str, member: int | None) -> Mask:
        """Match a dataset's counted samples, by the predictions of a member or the ensemble.

        `held_out` is left to the caller, who knows the threshold.
        """
        if dataset not in run.datasets:
            raise unknown("dataset", dataset, run.datasets)
        found = np.ones(run.counts[dataset].counted, np.bool_)
        if self.slice:
            found &= _in_slice(run, dataset, *self.slice)
        if self.class_index is not None:
            labels = run.classes(dataset)
            classes = run.predictions(member, dataset) if labels is None else labels
            found &= classes == self.class_index
        if self.prediction:
            found &= _with_outcome(run, dataset, member, self.prediction)
        for series, low, high in self.ranges:
            values = _values(run, series, dataset)
            found &= values >= (-math.inf if low is None else low)
            found &= values < (math.inf if high is None else high)
        if self.wrong_members:
            found &= _wrong_for(run, dataset, self.wrong_members)
        return found

    def describe(self, run: RunResults) -> str:
        """Return the conditions in words. Call `mask` first, which checks them."""
        parts = [comma_list(self.datasets)]
        if self.slice:
            parts.append(": ".join(self.slice))
        if (index := self.class_index) is not None:
            kind = "class" if run.classes(self.datasets[0]) is not None else "predicted class"
            parts.append("no label" if index == NO_LABEL else f"{kind}: {run.class_name(index)}")
        if self.prediction:
            parts.append({"no label": "no label"}.get(self.prediction, f"{self.prediction} class"))
        for series, low, high in self.ranges:
            ends = [f"from {low:.5g}"] if low is not None else []
            ends += [f"below {high:.5g}"] if high is not None else []
            parts.append(f"{series_title(run, series)} {' to '.join(ends) or 'of any value'}")
        if self.wrong_members:
            score, members, number = self.wrong_members
            label = run.labels.get(score, score)
            parts.append(f"{label} is wrong for {number} of members {comma_list(members)}")
        return " · ".join(parts)


def slice_filter(key: str, dataset: str, value: str) -> SampleFilter:
    """Return the filter for the samples that a slice counts."""
    return SampleFilter((dataset,), (key, value), held_out=True)


def _values(run: RunResults, series: Series, dataset: str) -> Values:
    if not run.has(dataset, series):
        raise UserError(f"{dataset} of the run {run.name} has no score {series.score!r}.")
    return run.values(series, [dataset])[dataset]


def _in_slice(run: RunResults, dataset: str, key: str, value: str) -> Mask:
    names, of_sample = groupings(run, key).get(dataset, ([], np.empty(0)))
    if value not in names:
        raise unknown("slice", value, names)
    return np.isin(of_sample, [place for place, name in enumerate(names) if name == value])


def _with_outcome(run: RunResults, dataset: str, member: int | None, outcome: Outcome) -> Mask:
    labels, predictions = run.classes(dataset), run.predictions(member, dataset)
    if labels is None or predictions is None:
        raise UserError(f"{dataset} of the run {run.name} has no labels or no predictions.")
    known, right = labels != NO_LABEL, labels == predictions
    return np.asarray({"right": right, "wrong": known & ~right, "no label": ~known}[outcome])


def _wrong_for(run: RunResults, dataset: str, wanted: WrongMembers) -> Mask:
    wrong = np.zeros(run.counts[dataset].counted, np.int64)
    for series in (Series(wanted.score, member) for member in wanted.members):
        flagged = _values(run, series, dataset) >= threshold_accepting(_values(run, series, ID), 95)
        wrong += flagged != (run.datasets[dataset].role == "ood")
    return np.asarray(wrong == wanted.number)
