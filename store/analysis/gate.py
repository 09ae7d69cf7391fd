"""Pass/fail checks of a run's metrics against bounds. An impossible check raises an error."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from store.analysis.run_results import RunResults
from store.analysis.summary import OOD_MEAN
from store.analysis.thresholds import DetectionScore, check_scored
from store.display import METRICS, add_data_command
from store.errors import UserError, unknown
from store.records import ID
from store.wording import option

_HIGHER_IS_BETTER = {name: each.higher_is_better for name, each in METRICS.items()}
_HIGHER_IS_BETTER |= {"auroc_low": True, "error": False}


@dataclass(frozen=True)
class Bound:
    """A minimum or a maximum for one metric."""

    metric: str
    value: float
    is_minimum: bool

    def __post_init__(self) -> None:
        if self.metric not in _HIGHER_IS_BETTER:
            raise unknown("metric", self.metric, _HIGHER_IS_BETTER)
        if self.is_minimum != _HIGHER_IS_BETTER[self.metric]:
            better, side = ("Lower", "max") if self.is_minimum else ("Higher", "min")
            raise UserError(f"{better} is better for {self.metric}. Bound it with {option(side)}.")
        if not 0 <= self.value <= 1:
            raise UserError(
                f"A bound is a fraction, such as 0.9 for 90%; not {self.metric}={self.value:g}."
            )
        if self.value == (0 if self.is_minimum else 1):
            raise UserError(f"Every {self.metric} meets a bound of {self.value:g}. Tighten it.")


class BoundCheck(NamedTuple):
    """The result of checking one bound on one dataset."""

    dataset: str
    bound: Bound
    value: float

    @property
    def passed(self) -> bool:
        limit = self.bound.value
        return self.value >= limit if self.bound.is_minimum else self.value <= limit


def check_bounds(
    run: RunResults,
    detection: DetectionScore,
    bounds: Sequence[Bound],
    datasets: Sequence[str] = (),
    mean: bool = False,
) -> list[BoundCheck]:
    """Check each bound on each OOD dataset, or on their mean. `error` is checked on `id`."""
    if not bounds:
        least, most = option("min", {"auroc": 0.9}), option("max", {"fpr95_id_pos": 0.4})
        raise UserError(f"Give a bound, such as {least} or {most}.")
    stored, ood_sets = run.store.metrics(run.name), run.named("ood")
    if not stored:
        raise UserError(
            f"The run {run.name!r} has no metrics. They need an ID and an OOD dataset: "
            f"`{add_data_command(run.record, 'id', 'ood')}`."
        )
    names = list(dict.fromkeys(datasets or ood_sets))
    for name in names:
        if name not in ood_sets:
            raise unknown("OOD dataset", name, ood_sets)
        if (name, detection.series) not in stored:
            raise UserError(
                f"{name!r} has no metrics of {detection.score!r}. Add that score to it, or name "
                f"the datasets to check with {option('dataset')}."
            )
    for name in (ID, *names):
        check_scored(run, detection, name)
    checks = []
    for bound in bounds:
        if bound.metric == "error":
            checks.append(BoundCheck(ID, bound, _error(run, detection)))
            continue
        values = {name: getattr(stored[name, detection.series], bound.metric) for name in names}
        if mean:
            if bound.metric == "auroc_low":
                raise UserError(
                    "auroc_low cannot be averaged over datasets. Bound it without "
                    f"{option('mean', True)}."
                )
            values = {OOD_MEAN: statistics.fmean(values.values())}
        checks += [BoundCheck(name, bound, value) for name, value in values.items()]
    return checks


def _error(run: RunResults, detection: DetectionScore) -> float:
    for each in run.store.classification(run.name, ID):
        if each.member == detection.member:
            return each.error
    raise UserError(
        f"The run {run.name!r} has no classification error to check. Score an ID test set that "
        "has labels."
    )
