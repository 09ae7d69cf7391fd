"""Reports for programs: one record a number, as fractions at full precision."""

from collections.abc import Iterator, Sequence
from typing import Any

from store.analysis.experiments import Experiment
from store.analysis.summary import Summary
from store.display import METRICS
from store.records import ID

Record = dict[str, Any]

RUN_COLUMNS = (
    "run", "model", "score", "dataset", "metric", "value", "two_std", "low", "high", "best",
)  # fmt: skip
EXPERIMENT_COLUMNS = (
    "experiment", "arm", "repeats", "score", "dataset", "metric", "value", "standard_error", "best",
)  # fmt: skip


def run_records(summary: Summary, metrics: Sequence[str]) -> Iterator[Record]:
    """The numbers of a run's tables."""
    of_ood = [name for name in metrics if name in METRICS]
    best = {(c, metric): summary.best(c, metric) for c in summary.columns for metric in of_ood}
    rows: list[tuple[Any, ...]] = [
        (row.single, row.score, column.name, metric, cell, cell.value == best[column, metric])
        for row in summary.rows
        for column, cells in row.cells.items()
        for metric, cell in ((name, cells[name]) for name in of_ood)
    ]
    rows += [
        (row.single, row.score, row.dataset, metric, cell, summary.is_best(row, metric))
        for row in summary.selective
        for metric, cell in row.cells.items()
        if metric in metrics
    ]
    rows += [
        (each.single, None, each.dataset, metric, cell, None)
        for each in summary.accuracy
        for metric, cell in each.cells.items()
    ]
    for single, *where, cell, is_best in rows:
        numbers = (cell.value, cell.spread, *(cell.interval or (None, None)))
        values = (summary.run.run, "single" if single else "ensemble", *where, *numbers, is_best)
        yield dict(zip(RUN_COLUMNS, values, strict=True))


def experiment_records(
    experiment: Experiment, metrics: Sequence[str], scores: Sequence[str]
) -> Iterator[Record]:
    """The numbers of an experiment's tables, for every ensemble score unless some are named."""
    for arm in experiment.arms:
        rows: list[tuple[Any, ...]] = [
            (score, column.name, metric, each, each.mean == experiment.best(score, column, metric))
            for (score, column, metric), each in arm.metrics.items()
            if metric in metrics and (score in scores or not scores)
        ]
        rows += [(*where, "mean_nats", each, None) for where, each in sorted(arm.nats.items())]
        rows += [(None, ID, "accuracy", arm.accuracy, None)] if arm.accuracy else []
        for *where, each, best in rows:
            values = (experiment.name, arm.name, len(arm.runs), *where, each.mean, each.error, best)
            yield dict(zip(EXPERIMENT_COLUMNS, values, strict=True))
