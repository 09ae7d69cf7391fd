"""Computes the rows of the `metrics`, `ablation` and `selective` views from stored scores."""

import itertools
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.db.array_files import ColumnFile
from store.db.files import raise_as_damaged, read_json
from store.db.reader import Store
from store.records import ID, NO_LABEL, Dataset, Metrics, Series
from store.stats.groups import effective_size
from store.stats.metrics import Sorted, Values, detection_metrics, selective_metrics

Subset = tuple[int, ...]

_MAX_EXHAUSTIVE_MEMBERS = 5
_MOST_CHAINS = 16
_SUBSETS_PER_SIZE = 10
_FEW_VALUES = 1 << 18
"""Up to here, one query for all of a dataset's scores is faster than one for each series."""


Row = dict[str, Any]


def ablation_subsets(members: int, stated: Sequence[Subset] = ()) -> list[Subset]:
    """Choose the member subsets for the ensemble-size ablation, smallest first.

    Up to five members, these are all subsets; beyond that, a seeded sample of each size. The last
    is the whole ensemble. Each sampled subset extends a smaller one. A run's `stated` subsets
    are used instead, until it gets more members.
    """
    if stated and len(stated[-1]) == members:
        return list(stated)
    everyone, generator = range(1, members + 1), random.Random(0)
    # Only random() is promised to give the same stream in every Python release.
    chains = _chains(sorted(everyone, key=lambda _: generator.random()))
    chosen: list[Subset] = []
    for size in everyone:
        if (
            size == 1
            or members <= _MAX_EXHAUSTIVE_MEMBERS
            or math.comb(members, size) <= _SUBSETS_PER_SIZE
        ):
            chosen += itertools.combinations(everyone, size)
            continue
        chosen += sorted({tuple(sorted(chain[:size])) for chain in chains})
    return chosen


class SubsetScores:
    """A dataset's stored per-sample scores for member subsets, verified as they are read.

    `path` is a (rows, samples) array, and the JSON beside it lists each row's score and subset.
    """

    def __init__(self, path: Path, samples: int) -> None:
        self.columns = ColumnFile(path, samples)
        with raise_as_damaged(path.with_suffix(".json")):
            rows = enumerate(self.columns.names)
            self._places = {(score, tuple(subset)): row for row, (score, subset) in rows}

    def get(self, score: str, subset: Subset) -> Values | None:
        """Return a score's values for a subset, or None if that subset was not stored."""
        place = self._places.get((score, subset))
        return None if place is None else self.columns.values(place)


def rounding_path(subsets_path: Path) -> Path:
    """Return the path of a dataset's JSON list of [score, member, rounding error]."""
    return subsets_path.with_name("rounding.json")


def read_rounding(subsets_path: Path | None) -> dict[Series, float]:
    """Read how far floating-point noise alone can move each series. Imported scores have none."""
    if subsets_path is None:
        return {}
    with raise_as_damaged(path := rounding_path(subsets_path)):
        return {Series(score, member): error for score, member, error in read_json(path)}


def is_constant_range(low: float, high: float, rounding: float) -> bool:
    """Whether values from `low` to `high` differ only by rounding error, and so are ties."""
    # Allow at least 4 machine epsilons, since imported scores have no measured rounding error.
    single = all(abs(end) < 1e38 and float(np.float32(end)) == end for end in (low, high))
    digits = 4 * float(np.finfo(np.float32 if single else np.float64).eps) * max(-low, high)
    return high - low <= max(rounding, digits)


class _DatasetScores:
    """Loads the scores of a dataset's counted samples: one score at a time, if they are many."""

    def __init__(self, store: Store, run: str, dataset: Dataset) -> None:
        self._store, self._run, self.dataset = store, run, dataset
        self.key = store.dataset_id(run, dataset.dataset)
        self.series = store.series(run, dataset.dataset)
        self._averaged = {
            info.score: info.member_score
            for info in store.score_info(run)
            if info.level == "average"
        }
        path = store.files.root / dataset.subsets if dataset.subsets else None
        self.rounding = read_rounding(path)
        self._of_subsets = SubsetScores(path, dataset.samples) if path else None
        self._held: dict[Series, Values] = {}
        sampling = store.sampling(run, dataset.dataset)
        self._counted = sampling.counted if sampling.left_out else slice(None)
        self.effective_size = effective_size(sampling.groups[self._counted])
        if len(self.series) * dataset.samples <= _FEW_VALUES:
            every = store.all_scores(run, dataset.dataset)[:, self._counted]
            self._held = dict(zip(self.series, every, strict=True))

    def values(self, series: Series) -> Values:
        if series not in self._held:
            self._held = {at: v for at, v in self._held.items() if at.score == series.score}
            every = self._store.scores(self._run, self.dataset.dataset, *series)
            self._held[series] = every[self._counted]
        return self._held[series]

    def of_subset(self, score: str, subset: Subset) -> Values | None:
        """Return an ensemble score for a subset of the members, or None if it is unavailable."""
        averaged = self._averaged.get(score)
        parts = [Series(averaged, member) for member in subset] if averaged else []
        if not parts or not set(parts) <= set(self.series):
            every = self._of_subsets.get(score, subset) if self._of_subsets else None
            return None if every is None else every[self._counted]
        return average([self.values(part) for part in parts])


def average(members: Sequence[Values]) -> Values:
    """Return the mean of the members' scores, summed in order so that it is reproducible."""
    total = members[0].copy()
    for values in members[1:]:
        total += values
    total /= len(members)
    return total


class _IdReference:
    """One series of the ID dataset, sorted once for all the OOD datasets."""

    def __init__(self, dataset: _DatasetScores, series: Series, values: Values) -> None:
        self._series, self._sorted = series, Sorted(values, dataset.effective_size)
        self._rounding = dataset.rounding.get(series, 0)

    def metrics(self, dataset: _DatasetScores, values: Values) -> Metrics:
        both = self._sorted, Sorted(values, dataset.effective_size)
        low, high = min(each.values[0] for each in both), max(each.values[-1] for each in both)
        rounding = max(self._rounding, dataset.rounding.get(self._series, 0))
        if is_constant_range(float(low), float(high), rounding):
            ties = (Sorted(np.zeros(len(each))) for each in both)
            return replace(detection_metrics(*ties), auroc_low=0.5, auroc_high=0.5)
        return detection_metrics(*both)


def evaluate(store: Store, run: str, ood_sets: Sequence[Dataset]) -> tuple[list[Row], list[Row]]:
    """Compute the `metrics` and `ablation` rows of some OOD datasets against the run's `id`."""
    id_set = _DatasetScores(store, run, store.dataset(run, ID))
    others = [_DatasetScores(store, run, dataset) for dataset in ood_sets]
    chosen = ablation_subsets(id_set.dataset.members, store.run(run).scoring.subsets)
    metrics: list[Row] = []
    ablation: list[Row] = []
    for series in id_set.series:
        sharing = [other for other in others if series in other.series]
        reference = _IdReference(id_set, series, id_set.values(series))
        for other in sharing:
            found = reference.metrics(other, other.values(series))
            metrics.append({"dataset_id": other.key, **series._asdict(), **vars(found)})
            if series.member is None:
                ablation += [
                    _ablation_row(other, series.score, each, found) for each in chosen[-1:]
                ]
        if series.member is None:
            ablation += _ablate(id_set, sharing, series.score, chosen[:-1])
    return metrics, ablation


def selective_rows(
    key: int,
    labels: NDArray[Any],
    predictions: Mapping[int | None, NDArray[Any]],
    scores: Mapping[Series, Values],
    rounding: Mapping[Series, float],
) -> Iterator[Row]:
    """Compute a dataset's `selective` rows.

    A member's score is evaluated on that member's mistakes, and an ensemble score on the
    ensemble's.
    """
    known = labels != NO_LABEL
    if not known.any():
        return
    wrong = {owner: (found != labels)[known] for owner, found in predictions.items()}
    for series, every in scores.items():
        if series.member not in wrong:
            continue
        values = np.asarray(every if known.all() else every[known], np.float64)
        if is_constant_range(float(values.min()), float(values.max()), rounding.get(series, 0)):
            values = np.zeros(len(values))
        aurc, error_auroc = selective_metrics(values, wrong[series.member])
        yield {"dataset_id": key, **series._asdict(), "aurc": aurc, "error_auroc": error_auroc}


def _chains(order: list[int]) -> list[list[int]]:
    """Return orders in which to add members: rotations of `order`, so that none is favoured."""
    count = min(len(order), _MOST_CHAINS)
    starts = [turn * len(order) // count for turn in range(count)]
    return [order[start:] + order[:start] for start in starts]


def _ablate(
    id_set: _DatasetScores, others: list[_DatasetScores], score: str, chosen: list[Subset]
) -> Iterator[Row]:
    for subset in chosen:
        if (values := id_set.of_subset(score, subset)) is None:
            continue
        reference = _IdReference(id_set, Series(score), values)
        for other in others:
            if (values := other.of_subset(score, subset)) is not None:
                found = reference.metrics(other, values)
                yield _ablation_row(other, score, subset, found)


def _ablation_row(dataset: _DatasetScores, score: str, subset: Subset, found: Metrics) -> Row:
    row = {"dataset_id": dataset.key, "score": score, "members": list(subset), **vars(found)}
    del row["auroc_low"], row["auroc_high"]
    return row
