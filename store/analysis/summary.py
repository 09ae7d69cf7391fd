"""Xia & Bouganis's Table 1 as data: the source of the report's and the dashboard's numbers."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from store.analysis.generated_noise import noise_alone
from store.db.reader import Store
from store.display import METRICS, with_remedy
from store.errors import listed
from store.records import Classification, Dataset, Metrics, RunRecord, Series
from store.wording import FILE, SOURCE, command

OOD_MEAN = "OOD mean"
CLASSIFICATION_METRICS = ("error", "top5_error", "nll", "brier", "ece")


@dataclass(frozen=True)
class Cell:
    """A value. Over single members it is their mean, and `spread` two sample deviations."""

    value: float
    spread: float | None = None
    interval: tuple[float, float] | None = None
    """The 95% DeLong interval, for one detector's AUROC on one dataset."""


@dataclass(frozen=True)
class Column:
    """An OOD dataset, or the unweighted mean over several."""

    name: str
    datasets: tuple[str, ...]
    is_mean: bool = False


@dataclass(frozen=True)
class Row:
    """One score. A column is absent from `cells` if any of its datasets lacks the score."""

    score: str
    label: str
    single: bool
    cells: dict[Column, dict[str, Cell]]


@dataclass(frozen=True)
class Accuracy:
    """Error and calibration on one labelled dataset, of single members or of the ensemble."""

    dataset: str
    single: bool
    cells: dict[str, Cell]


@dataclass(frozen=True)
class Summary:
    """All that a report says of one run."""

    run: RunRecord
    datasets: list[Dataset]
    columns: list[Column]
    rows: list[Row]
    accuracy: list[Accuracy]
    notes: list[str]

    def best(self, column: Column, metric: str) -> float | None:
        """The best value that any score has in a column."""
        values = [row.cells[column][metric].value for row in self.rows if column in row.cells]
        return (max if METRICS[metric].higher_is_better else min)(values, default=None)


def over_members(values: Sequence[float]) -> Cell:
    """Mean ± 2 sample standard deviations; one value has no spread."""
    if len(values) == 1:
        return Cell(values[0])
    mean = statistics.fmean(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return Cell(mean, 2 * variance**0.5)


def ood_columns(datasets: Sequence[Dataset]) -> list[Column]:
    """The OOD mean, the mean of each group, then each OOD dataset."""
    ood_sets = [each for each in datasets if each.role == "ood"]
    if not ood_sets:
        return []
    columns = [Column(OOD_MEAN, tuple(each.dataset for each in ood_sets), is_mean=True)]
    for group in dict.fromkeys(each.ood_group for each in ood_sets if each.ood_group):
        names = tuple(each.dataset for each in ood_sets if each.ood_group == group)
        columns.append(Column(f"{group} mean", names, is_mean=True))
    return columns + [Column(each.dataset, (each.dataset,)) for each in ood_sets]


def summarise(store: Store, run: str) -> Summary:
    """Gather a run's stored metrics into the table."""
    record, datasets, metrics = store.run(run), store.datasets(run), store.metrics(run)
    columns = ood_columns(datasets) if metrics else []
    labels = store.score_labels(run)
    groups: dict[tuple[bool, str], list[Series]] = {}
    for series in store.series(run):
        groups.setdefault((series.member is not None, series.score), []).append(series)
    rows = []
    for (single, score), members in sorted(groups.items(), key=lambda item: not item[0][0]):
        cells = {
            column: _cells([[metrics[name, each] for name in column.datasets] for each in members])
            for column in columns
            if all((name, each) in metrics for name in column.datasets for each in members)
        }
        if cells:
            rows.append(Row(score, labels[score], single, cells))
    accuracy = [
        row
        for each in datasets
        for row in _accuracy(each.dataset, store.classification(run, each.dataset))
    ]
    notes = [*_notes(store, record, datasets), *noise_notes(record, metrics)]
    if rows:
        notes += noise_alone(datasets)
    return Summary(record, datasets, columns, rows, accuracy, notes)


def _cells(by_member: list[list[Metrics]]) -> dict[str, Cell]:
    cells = {
        metric: over_members(
            [statistics.fmean(getattr(each, metric) for each in member) for member in by_member]
        )
        for metric in METRICS
    }
    if len(by_member) == len(by_member[0]) == 1:
        only = by_member[0][0]
        cells["auroc"] = Cell(only.auroc, interval=(only.auroc_low, only.auroc_high))
    return cells


def _accuracy(dataset: str, found: list[Classification]) -> list[Accuracy]:
    rows = []
    for single in (True, False):
        if chosen := [each for each in found if (each.member is not None) == single]:
            values = {name: [getattr(c, name) for c in chosen] for name in CLASSIFICATION_METRICS}
            cells = {name: over_members(each) for name, each in values.items() if None not in each}
            rows.append(Accuracy(dataset, single, cells))
    return rows


def is_tie(auroc_low: float, auroc_high: float) -> bool:
    """Whether an AUROC's interval is that of a constant score, the only one with no width at ½."""
    return auroc_low == auroc_high == 0.5


def noise_notes(run: RunRecord, metrics: Mapping[tuple[str, Series], Metrics]) -> list[str]:
    """What to say of scores that vary by chance, or only by rounding."""
    notes = []
    if varying := next((each for each in run.members if each.network.get("varies")), None):
        cause = varying.network["varies"]
        notes.append(f"Member {varying.member} gives one image varying scores, since {cause}.")
    if tied := [at for at, each in metrics.items() if is_tie(each.auroc_low, each.auroc_high)]:
        scores = dict.fromkeys(series.score for _, series in tied)
        datasets = dict.fromkeys(dataset for dataset, _ in tied)
        notes.append(
            f"Constant up to rounding on id and {listed(datasets)}: {listed(scores, 40)}. Such "
            "values tell nothing apart, and count as ties (AUROC 50%)."
        )
    return notes


def _notes(store: Store, run: RunRecord, datasets: list[Dataset]) -> list[str]:
    notes = []
    roles = {each.role for each in datasets}
    if missing := [role for role in ("id", "ood") if role not in roles]:
        if run.method == "imported-logits":
            step = command("import_logits", run.run, **dict.fromkeys(missing, FILE))
        else:
            step = command("score", run.run, **dict.fromkeys(missing, SOURCE))
        notes.append(f"No detection metrics yet: run `{step}`.")
    if behind := [each.members for each in datasets if each.members < len(run.members)]:
        notes.append(
            f"These results are of the first {behind[0]} of {len(run.members)} members. "
            f"`{command('score', run.run)}` adds the others."
        )
    reasons: dict[str, list[str]] = {}
    for info in store.score_info(run.run):
        if info.left_out and info.level != "average":
            reasons.setdefault(info.left_out, []).append(info.score)
    return notes + [
        f"Left out: {', '.join(names)}. {with_remedy(why)}" for why, names in reasons.items()
    ]
