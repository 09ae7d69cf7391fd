"""Ensemble analysis: the size ablation, and how members' errors overlap (Xia & Bouganis, 4.1)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults
from store.display import METRICS
from store.errors import UserError, unknown
from store.records import ID, Series
from store.stats.decisions import threshold_accepting
from store.stats.metrics import Values

MARGIN = 0.01
"""Eq. 5 maps scores onto [MARGIN, 1 − MARGIN], which keeps every log-likelihood finite."""


class Size(NamedTuple):
    """A metric's mean and range over the member subsets of one size."""

    size: int
    subsets: int
    mean: float
    low: float
    high: float
    change: float | None
    """The mean change from adding one member to a subset. None unless the subsets are nested."""


def metric_by_size(run: RunResults, datasets: Sequence[str], metric: str) -> dict[str, list[Size]]:
    """Return each ensemble score's metric by ensemble size, averaged over `datasets`."""
    if metric not in METRICS:
        raise unknown("metric", metric, METRICS)
    measured: dict[str, dict[int, dict[frozenset[int], float]]] = {}
    for score, members, value in run.store.rows(
        f"SELECT score, members, avg({metric}) FROM _store.ablation_data "
        f"WHERE {run.among(datasets)} GROUP BY ALL HAVING count(*) = {len(datasets)}"
    ):
        measured.setdefault(score, {}).setdefault(len(members), {})[frozenset(members)] = value
    return {score: _sizes(measured[score]) for score in run.ranked_scores if score in measured}


@dataclass(frozen=True)
class Overlap:
    """How much the members' false alarms, or their misses, fall on the same samples."""

    by_count: NDArray[np.int64]
    """How many samples exactly 0, 1, … M members get wrong."""
    if_independent: Values
    """The counts to expect if the members erred at their own rates, independently."""
    jaccard: Values
    """Jaccard index of each pair of members' errors. NaN if neither makes any."""
    member_rate: float
    """The mean of the members' error rates."""
    average_rate: float
    """The error rate of the averaged score."""

    @property
    def unanimous(self) -> float | None:
        """Of the samples that any member gets wrong, the share that all do."""
        wrong = int(self.by_count[1:].sum())
        return int(self.by_count[-1]) / wrong if wrong else None


def error_overlap(id_scores: Values, ood_scores: Values) -> tuple[Overlap, Overlap]:
    """Return the overlap of false alarms and of misses, with each detector accepting 95% of ID.

    The scores are shaped (members, samples).
    """
    own = np.array([threshold_accepting(member, 95) for member in id_scores])[:, None]
    id_average, ood_average = id_scores.mean(0), ood_scores.mean(0)
    shared = threshold_accepting(id_average, 95)
    return (
        _overlap(id_scores >= own, id_average >= shared),
        _overlap(ood_scores < own, ood_average < shared),
    )


class Jensen(NamedTuple):
    """The members' mean NLL and the ensemble's NLL, in nats (Xia & Bouganis, Eq. 6)."""

    members: float
    ensemble: float

    @property
    def gap(self) -> float:
        # Only rounding error could make it negative.
        return max(0.0, self.members - self.ensemble)


def jensen(id_scores: Values, ood_scores: Values) -> tuple[Jensen, Jensen]:
    """The detection NLL on ID and on OOD, with P(OOD) = aU + b for one a and b (Eq. 5).

    The scores are shaped (members, samples).
    """
    low, high = min(id_scores.min(), ood_scores.min()), max(id_scores.max(), ood_scores.max())
    slope = (1 - 2 * MARGIN) / (high - low) if high > low else 0.0
    middle = (low + high) / 2

    def sides(right: Values) -> Jensen:
        return Jensen(-float(np.log(right).mean()), -float(np.log(right.mean(0)).mean()))

    return sides(0.5 - slope * (id_scores - middle)), sides(0.5 + slope * (ood_scores - middle))


def comparable_member_scores(run: RunResults) -> dict[str, list[str]]:
    """Map each member score to the OOD datasets on which at least two members have it."""
    found = {
        score: datasets
        for score in run.labels
        if (datasets := [name for name in run.named("ood") if len(_members(run, score, name)) > 1])
    }
    if not found:
        lack = "has no score from two or more members on both ID and OOD data"
        raise UserError(missing_data_message(run, lack))
    return found


class MemberErrors:
    """The members' scores, shaped (members, samples), and how their errors overlap."""

    def __init__(self, run: RunResults, score: str, dataset: str) -> None:
        self.run, self.score, self.dataset = run, score, dataset
        self.members = _members(run, score, dataset)
        values = run.member_values(score, [ID, dataset])
        self.on_id = np.array([values[ID][member] for member in self.members])
        self.on_ood = np.array([values[dataset][member] for member in self.members])
        self.false_alarms, self.misses = error_overlap(self.on_id, self.on_ood)


def _sizes(measured: Mapping[int, Mapping[frozenset[int], float]]) -> list[Size]:
    sizes = []
    for size, values in sorted(measured.items()):
        # The choice of members matters more than their number, so each subset is compared only with
        # the smaller subsets that it contains.
        smaller = measured.get(size - 1, {})
        changes = [
            [value - smaller[part] for part in smaller if part < subset]
            for subset, value in values.items()
        ]
        change = fmean(map(fmean, changes)) if all(changes) else None
        own = values.values()
        sizes.append(Size(size, len(own), fmean(own), min(own), max(own), change))
    return sizes


def _overlap(wrong: NDArray[np.bool_], average_wrong: NDArray[np.bool_]) -> Overlap:
    members, samples = wrong.shape
    counts = wrong.sum(0)
    ones = wrong[:, counts > 0].astype(np.float64)
    both = ones @ ones.T
    each = both.diagonal()
    expected = np.array([float(samples)])
    for rate in each / samples:
        expected = np.convolve(expected, [1 - rate, rate])
    with np.errstate(invalid="ignore"):
        jaccard = both / (each[:, None] + each - both)
    by_count = np.bincount(counts, minlength=members + 1)
    return Overlap(by_count, expected, jaccard, float(wrong.mean()), float(average_wrong.mean()))


def _members(run: RunResults, score: str, dataset: str) -> list[int]:
    """The members that have a score both on ID and on a dataset."""
    own = {member: Series(score, member) for member in run.members(score)}
    return [m for m, series in own.items() if run.has(ID, series) and run.has(dataset, series)]
