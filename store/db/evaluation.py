"""The rows of the `metrics` and `ablation` views, computed from a store's scores."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.db import subsets
from store.db.reader import Store
from store.db.subsets import Subset
from store.display import AVERAGE
from store.records import ID, Dataset, Metrics, Series
from store.stats.metrics import Sorted, detection_metrics

Row = dict[str, Any]


class _Scored:
    """One dataset's scores. Only one score's members are held in memory at a time."""

    def __init__(self, store: Store, run: str, dataset: Dataset) -> None:
        self._store, self._run, self.dataset = store, run, dataset
        self.key = store.dataset_id(run, dataset.dataset)
        self.series = store.series(run, dataset.dataset)
        self._of_subsets = (
            subsets.read(store.files.root / dataset.subsets) if dataset.subsets else {}
        )
        self._held: dict[Series, NDArray[np.float64]] = {}

    def values(self, series: Series) -> NDArray[np.float64]:
        if series not in self._held:
            self._held = {at: v for at, v in self._held.items() if at.score == series.score}
            self._held[series] = self._store.scores(self._run, self.dataset.dataset, *series)
        return self._held[series]

    def of_subset(self, score: str, subset: Subset) -> NDArray[np.float64] | None:
        """An ensemble score over only some members, where that is known."""
        parts = [Series(score.removeprefix(AVERAGE), member) for member in subset]
        if not score.startswith(AVERAGE) or not set(parts) <= set(self.series):
            return self._of_subsets.get((score, subset))
        return average([self.values(part) for part in parts])


def average(members: Sequence[NDArray[np.float64]]) -> NDArray[np.float64]:
    """The mean of the members' scores, added in order."""
    total = members[0].copy()
    for values in members[1:]:
        total += values
    total /= len(members)
    return total


def evaluate(store: Store, run: str, outliers: Sequence[Dataset]) -> tuple[list[Row], list[Row]]:
    """The metric rows and the ablation rows of some OOD datasets against the run's `id`."""
    inliers = _Scored(store, run, store.dataset(run, ID))
    others = [_Scored(store, run, dataset) for dataset in outliers]
    chosen = subsets.choose(inliers.dataset.members)
    metrics: list[Row] = []
    ablation: list[Row] = []
    for series in inliers.series:
        sharing = [other for other in others if series in other.series]
        reference = Sorted(inliers.values(series))
        for other in sharing:
            found = detection_metrics(reference, Sorted(other.values(series)))
            metrics.append({"dataset_id": other.key, **series._asdict(), **vars(found)})
            if series.member is None:
                ablation += [
                    _ablation_row(other, series.score, each, found) for each in chosen[-1:]
                ]
        if series.member is None:
            ablation += _ablate(inliers, sharing, series.score, chosen[:-1])
    return metrics, ablation


def _ablate(
    inliers: _Scored, others: list[_Scored], score: str, chosen: list[Subset]
) -> Iterator[Row]:
    for subset in chosen:
        if (values := inliers.of_subset(score, subset)) is None:
            continue
        reference = Sorted(values)
        for other in others:
            if (values := other.of_subset(score, subset)) is not None:
                found = detection_metrics(reference, Sorted(values))
                yield _ablation_row(other, score, subset, found)


def _ablation_row(dataset: _Scored, score: str, subset: Subset, found: Metrics) -> Row:
    row = {"dataset_id": dataset.key, "score": score, "members": list(subset), **vars(found)}
    del row["auroc_low"], row["auroc_high"]
    return row
