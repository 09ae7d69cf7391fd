"""A run's results table (Xia & Bouganis, Table 1), which the report and the dashboard show."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from store.db.reader import Store
from store.display import (
    METRICS,
    NO_CLASSIFIER,
    NO_FIT_LABELS,
    SELECTIVE_METRICS,
    add_data_command,
    with_remedy,
)
from store.errors import comma_list, plural
from store.records import (
    Classification,
    Dataset,
    Metrics,
    RunRecord,
    ScoreInfo,
    Series,
    changed_since_tuning,
)

OOD_MEAN = "OOD mean"
_CLASSIFICATION_METRICS = ("error", "top5_error", "nll", "brier", "ece")


_NOISE = {f"builtin:{name}" for name in ("gaussian", "rademacher", "blobs", "noise")}


@dataclass(frozen=True)
class Cell:
    """A metric value. For a member score, the members' mean and 2 standard deviations."""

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
    """One score's metrics. `single` is True for a member score, and False for the ensemble's.

    A column is absent from `cells` if any of its datasets lacks the score.
    """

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
class SelectiveRow:
    """One score's misclassification detection metrics on one labelled dataset."""

    dataset: str
    score: str
    single: bool
    cells: dict[str, Cell]
    """`error_auroc` is absent if the predictions are all right or all wrong."""


@dataclass(frozen=True)
class Summary:
    """The tables and notes that a report shows for one run."""

    run: RunRecord
    datasets: list[Dataset]
    columns: list[Column]
    rows: list[Row]
    accuracy: list[Accuracy]
    notes: list[str]
    selective: list[SelectiveRow]
    repeats: Collection[str] = ()
    """In a one-member run, the ensemble scores that duplicate the member's."""

    def without_repeats(self) -> "Summary":
        """Return a copy without the duplicate rows of a one-member run."""
        if not self.repeats:
            return self
        return replace(
            self,
            rows=[row for row in self.rows if row.score not in self.repeats],
            selective=[row for row in self.selective if row.score not in self.repeats],
            accuracy=[row for row in self.accuracy if row.single],
        )

    @property
    def uncorrupted_accuracy(self) -> list[Accuracy]:
        """`accuracy` without the corrupted copies of `id`, which would swamp a table."""
        corrupted = {each.dataset for each in self.datasets if each.corruption}
        return [row for row in self.accuracy if row.dataset not in corrupted]

    def of_scores(self, scores: Sequence[str]) -> "Summary":
        """Return a copy with only the rows of these scores."""
        return replace(
            self,
            rows=[row for row in self.rows if row.score in scores],
            selective=[row for row in self.selective if row.score in scores],
            repeats=(),
        )

    def is_best(self, row: SelectiveRow, metric: str) -> bool:
        """Whether this row has the best value of a metric on its dataset."""
        return row.cells[metric].value == self._best_selective[row.dataset, metric]

    @cached_property
    def _best_selective(self) -> dict[tuple[str, str], float]:
        values: dict[tuple[str, str], list[float]] = {}
        for row in self.selective:
            for metric, cell in row.cells.items():
                values.setdefault((row.dataset, metric), []).append(cell.value)
        return {
            (dataset, metric): (max if SELECTIVE_METRICS[metric].higher_is_better else min)(found)
            for (dataset, metric), found in values.items()
        }

    def best(self, column: Column, metric: str) -> float | None:
        """The best value that any score has in a column."""
        values = [row.cells[column][metric].value for row in self.rows if column in row.cells]
        return (max if METRICS[metric].higher_is_better else min)(values, default=None)


def ood_columns(datasets: Sequence[Dataset]) -> list[Column]:
    """Return the table's columns: the OOD mean, each OOD group's mean, then each OOD dataset."""
    ood_sets = [each for each in datasets if each.role == "ood"]
    if not ood_sets:
        return []
    columns = [Column(OOD_MEAN, tuple(each.dataset for each in ood_sets), is_mean=True)]
    for group in dict.fromkeys(each.ood_group for each in ood_sets if each.ood_group):
        names = tuple(each.dataset for each in ood_sets if each.ood_group == group)
        columns.append(Column(f"{group} mean", names, is_mean=True))
    return columns + [Column(each.dataset, (each.dataset,)) for each in ood_sets]


def summarise(store: Store, run: str) -> Summary:
    """Build a run's `Summary` from its stored metrics."""
    record, datasets, metrics = store.run(run), store.datasets(run), store.metrics(run)
    columns = ood_columns(datasets) if metrics else []
    labels = store.score_labels(run)
    groups: dict[tuple[bool, str], list[Series]] = {}
    for series in store.series(run):
        groups.setdefault((series.member is not None, series.score), []).append(series)
    rows = []
    groups = dict(sorted(groups.items(), key=lambda item: not item[0][0]))
    for (single, score), members in groups.items():
        cells = {
            column: _cells([[metrics[name, each] for name in column.datasets] for each in members])
            for column in columns
            if all((name, each) in metrics for name in column.datasets for each in members)
        }
        if cells:
            rows.append(Row(score, labels[score], single, cells))
    errors = store.classifications(run)
    accuracy = [
        row for each in datasets for row in _accuracy(each.dataset, errors.get(each.dataset, []))
    ]
    notes = [*_notes(store, record, datasets), *unstable_score_notes(record, metrics)]
    if rows:
        notes += only_noise_notes(datasets)
    selective = _selective(store, run, datasets, groups)
    repeats = repeated_scores(record, store.score_info(run), labels)
    return Summary(record, datasets, columns, rows, accuracy, notes, selective, repeats)


def repeated_scores(
    run: RunRecord, info: Iterable[ScoreInfo], present: Collection[str]
) -> dict[str, str]:
    """In a one-member run, map each ensemble score to the member score that it equals."""
    if len(run.members) != 1 or run.method == "imported-scores":
        return {}
    return {
        each.score: each.member_score
        for each in info
        if each.level != "member" and each.member_score and each.member_score in present
    }


def is_tie(auroc_low: float, auroc_high: float) -> bool:
    """Whether an AUROC interval marks a constant score, which is stored as exactly [0.5, 0.5]."""
    return auroc_low == auroc_high == 0.5


def unstable_score_notes(
    run: RunRecord, metrics: Mapping[tuple[str, Series], Metrics]
) -> list[str]:
    """Return notes on scores that are non-deterministic, or constant up to rounding."""
    notes = []
    if varying := next((each for each in run.members if each.network.get("varies")), None):
        cause = varying.network["varies"]
        notes.append(
            f"Member {varying.member} does not always give an image the same score, since {cause}."
        )
    if tied := [at for at, each in metrics.items() if is_tie(each.auroc_low, each.auroc_high)]:
        scores = dict.fromkeys(series.score for _, series in tied)
        datasets = dict.fromkeys(dataset for dataset, _ in tied)
        notes.append(
            f"Constant up to rounding on id and {comma_list(datasets)}: {comma_list(scores, 40)}. "
            "These scores cannot separate ID from OOD, and count as ties (AUROC 50%)."
        )
    return notes


def only_noise_notes(datasets: Iterable[Dataset]) -> list[str]:
    """Return a note if every OOD dataset is generated noise, and else an empty list."""
    sources = {each.dataset: each.source for each in datasets if each.role == "ood"}
    if not sources or any(text.partition("::")[0] not in _NOISE for text in sources.values()):
        return []
    return [
        f"The ranking of the scores rests on generated noise alone ({comma_list(sources)}), and "
        "the winner on noise is often poor on real images. Score real images of other classes "
        "before you choose. Until then, take avg_fused, or avg_energy where the run lacks that."
    ]


def _mean_over_members(values: Sequence[float]) -> Cell:
    """Return the mean ± 2 sample standard deviations. A single value has no spread."""
    if len(values) == 1:
        return Cell(values[0])
    mean = statistics.fmean(values)
    variance = sum((value - mean) ** 2 for value in values) / (len(values) - 1)
    return Cell(mean, 2 * variance**0.5)


def _selective(
    store: Store, run: str, datasets: list[Dataset], groups: Mapping[tuple[bool, str], list[Series]]
) -> list[SelectiveRow]:
    """Build the `SelectiveRow`s. A member score gets a row only if every member has it."""
    stored = {
        (dataset, score, member): values
        for dataset, score, member, *values in store.rows(
            f"SELECT dataset, score, member, {', '.join(SELECTIVE_METRICS)} "
            "FROM _store.selective_data JOIN _store.datasets_data USING (dataset_id) "
            f"WHERE run_id = {store.run_id(run)}"
        )
    }
    rows = []
    for dataset in (each.dataset for each in datasets):
        for (single, score), members in groups.items():
            if all((dataset, *each) in stored for each in members):
                columns = zip(*(stored[dataset, *each] for each in members), strict=True)
                named = zip(SELECTIVE_METRICS, columns, strict=True)
                cells = {name: _mean_over_members(each) for name, each in named if None not in each}
                rows.append(SelectiveRow(dataset, score, single, cells))
    return rows


def _cells(by_member: list[list[Metrics]]) -> dict[str, Cell]:
    cells = {
        metric: _mean_over_members(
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
            values = {name: [getattr(c, name) for c in chosen] for name in _CLASSIFICATION_METRICS}
            cells = {
                name: _mean_over_members(each) for name, each in values.items() if None not in each
            }
            rows.append(Accuracy(dataset, single, cells))
    return rows


def sampling_notes(store: Store, run: RunRecord, datasets: Sequence[Dataset]) -> list[str]:
    """Return notes on datasets with excluded or related samples."""
    counts, notes = store.sample_counts(run.run), []
    for each in datasets:
        # A corrupted copy has the groups and exclusions of `id`, so it needs no note.
        if each.corruption:
            continue
        counted, groups, left_out = counts[each.dataset]
        if not each.overlap_checked:
            notes.append(
                f"{each.dataset!r} shares images with another set, and these results still count "
                f"them. `{add_data_command(run)}` leaves them out."
            )
        if left_out:
            reasons = ", ".join(f"{count:,} {why}" for why, count in left_out.items())
            notes.append(
                f"No metric or threshold counts these images of {each.dataset!r}: {reasons}."
            )
        if groups < counted:
            notes.append(
                f"The {counted:,} images of {each.dataset!r} count as {groups:,} in intervals, "
                "tests and guarantees, since some are related."
            )
    return notes


def skipped_note(store: Store, run: str) -> str | None:
    """Return a note on the unreadable files that were skipped, if there are any."""
    rows = store.rows(
        "SELECT dataset, count(*), min(s.source) FROM _store.skipped_data s "
        f"JOIN _store.datasets_data d USING (dataset_id) WHERE run_id = {store.run_id(run)} "
        "AND NOT starts_with(d.source, 'corrupt:') GROUP BY dataset_id, dataset ORDER BY dataset_id"
    )
    if not rows:
        return None
    counts = comma_list(f"{plural(count, 'file')} of {name!r}" for name, count, _ in rows)
    return (
        f"Skipped as unreadable, and in no result: {counts}, such as {rows[0][2]}. The SQL view "
        "`skipped` lists them."
    )


def _notes(store: Store, run: RunRecord, datasets: list[Dataset]) -> list[str]:
    notes = []
    roles = {each.role for each in datasets}
    if missing := [role for role in ("id", "ood") if role not in roles]:
        notes.append(f"No detection metrics yet: run `{add_data_command(run, *missing)}`.")
    if behind := [each.members for each in datasets if each.members < len(run.members)]:
        notes.append(
            f"These results are of the first {behind[0]} of {len(run.members)} members. "
            f"`{add_data_command(run)}` adds the others."
        )
    notes += sampling_notes(store, run, datasets)
    if skipped := skipped_note(store, run.run):
        notes.append(skipped)
    if tuned_on := [each.dataset for each in datasets if each.role == "validation"]:
        notes.append(f"Tuning used {comma_list(tuned_on)}, which the test results leave out.")
    if changed := changed_since_tuning(run):
        notes.append(f"These settings have changed since tuning: {comma_list(changed, 20)}.")
    reasons: dict[str, list[str]] = {}
    expected = () if run.has_classifier else (NO_CLASSIFIER, NO_FIT_LABELS)
    for info in store.score_info(run.run):
        if info.left_out and not info.left_out.endswith(expected) and info.level != "average":
            reasons.setdefault(info.left_out, []).append(info.score)
    return notes + [
        f"Left out: {', '.join(names)}. {with_remedy(why)}" for why, names in reasons.items()
    ]
