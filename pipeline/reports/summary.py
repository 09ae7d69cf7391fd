"""The tables of `report`, for runs and for experiments: full, brief, and as records.

A run's full tables follow Table 1 of Xia & Bouganis, and an experiment's follow Table 1 of Wang &
Aitchison. Brief tables fit one screen. Records are for CSV and JSON: one per number, as fractions
at full precision.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipeline.reports.comparison import ranked_arms
from pipeline.reports.tables import (
    BRIEF_ROWS,
    Cells,
    Number,
    ReportTable,
    Section,
    more_rows_note,
    percent,
    plain,
)
from store.analysis.experiments import PARTS, TOTAL, Experiment
from store.analysis.summary import Cell, Column, Row, Summary
from store.corruptions import CORRUPTIONS, SEVERITIES, Corruption
from store.display import HEADLINE, METRICS, SELECTIVE_METRICS
from store.errors import plural
from store.records import ID
from store.wording import command

_ACCURACY_HEADINGS = {
    "error": "Error, %",
    "top5_error": "Top-5 error, %",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE, %",
}


_BRIEF_HEADINGS = ("AUROC", *HEADLINE[1:])
_MEANS_CAPTION = "Means over the OOD sets, in %. A higher AUROC is better, and a lower FPR."


Record = dict[str, Any]

RUN_COLUMNS = (
    "run", "model", "score", "dataset", "metric", "value", "two_std", "low", "high", "best",
)  # fmt: skip
EXPERIMENT_COLUMNS = (
    "experiment", "arm", "repeats", "score", "dataset", "metric", "value", "standard_error", "best",
)  # fmt: skip


def run_section(summary: Summary, metrics: Sequence[str]) -> Section:
    """Build a run's full tables: each metric by score and dataset, then error and calibration."""
    run, tables = summary.run, []
    for metric in [each for each in metrics if each in METRICS and summary.rows]:
        best = {column: summary.best(column, metric) for column in summary.columns}
        rows: list[Cells] = []
        for row in summary.rows:
            cells = [row.cells.get(column, {}).get(metric) for column in summary.columns]
            entries = [
                percent(cell.value, cell.spread, cell.value == best[column]) if cell else None
                for column, cell in zip(summary.columns, cells, strict=True)
            ]
            rows.append([_model_name(row.single), row.score, *entries])
        header = ["Model", "Score", *(column.name for column in summary.columns)]
        tables.append(ReportTable(_metric_title(metric), header, rows, METRICS[metric].meaning))
    tables += _selective_tables(summary, [each for each in metrics if each in SELECTIVE_METRICS])
    if accuracy := summary.uncorrupted_accuracy:
        rows = [
            [
                _model_name(each.single),
                each.dataset,
                *(_accuracy_cell(n, each.cells.get(n)) for n in _ACCURACY_HEADINGS),
            ]
            for each in accuracy
        ]
        tables.append(
            ReportTable(
                "Error and calibration", ["Model", "Dataset", *_ACCURACY_HEADINGS.values()], rows
            )
        )
    tables += _corrupted_error_tables(summary)
    notes = list(summary.notes)
    if tables and len(run.members) > 1:
        notes.insert(0, "Single: the mean ± 2 standard deviations over the members.")
    return Section(_run_title(summary), tables, notes)


def experiment_section(
    experiment: Experiment, metrics: Sequence[str], scores: Sequence[str] = ()
) -> Section:
    """Build an experiment's full tables, with methods as columns. `scores` defaults to entropy."""
    arms, names = experiment.arms, [arm.name for arm in experiment.arms]

    def entries(score: str, column: Column, metric: str) -> list[Number | None]:
        best = experiment.best(score, column, metric)
        found = [arm.metrics.get((score, column, metric)) for arm in arms]
        return [percent(e.mean, e.error, e.mean == best) if e else None for e in found]

    def means(score: str, dataset: str) -> list[Number | None]:
        found = [arm.nats.get((score, dataset)) for arm in arms]
        return [plain(each.mean, each.error) if each else None for each in found]

    tables = [
        ReportTable(
            f"{PARTS.get(score, score)}: {_metric_title(metric)}",
            ["Dataset", *names],
            [[column.name, *entries(score, column, metric)] for column in experiment.columns],
            METRICS[metric].meaning,
        )
        for score in scores or [TOTAL]
        for metric in metrics
    ]
    parts: list[Cells] = [
        [METRICS[metric].label, f"{label} ({score})", *entries(score, column, metric)]
        for metric in metrics
        for column in experiment.columns[:1]
        for score, label in PARTS.items()
    ]
    title = "Each part of the uncertainty as a score: OOD mean, %"
    tables.append(ReportTable(title, ["Metric", "Part", *names], parts))
    nats: list[Cells] = [
        [dataset, label, *means(score, dataset)]
        for dataset in experiment.datasets
        for score, label in PARTS.items()
    ]
    tables.append(ReportTable("Mean uncertainty, nats", ["Dataset", "Part", *names], nats))
    accuracy = [percent(a.accuracy.mean, a.accuracy.error) if a.accuracy else None for a in arms]
    repeats = [Number(str(len(arm.runs))) for arm in arms]
    tables.append(
        ReportTable("Runs", ["", *names], [["Accuracy, %", *accuracy], ["Repeats", *repeats]])
    )
    notes = ["The mean ± standard error over the repeats. One network has no epistemic part."]
    return Section(f"Experiment {experiment.name}", tables, notes)


def brief_run_section(summary: Summary) -> Section:
    """Build a table of a run's best scores, each with the dataset on which it is weakest."""
    ranked, rows = _best_first(summary), []
    for row in ranked[:BRIEF_ROWS]:
        aurocs = {c.name: cells["auroc"].value for c, cells in row.cells.items() if not c.is_mean}
        weakest = min(aurocs, key=aurocs.__getitem__)
        rows.append([row.score, *_mean_cells(summary, row), weakest, percent(aurocs[weakest])])
    notes = [] if (error := _id_error(summary)) is None else [f"The error on id is {error:.2%}."]
    if len(summary.run.members) > 1 and any(row.single for row in ranked[:BRIEF_ROWS]):
        notes.append("± is two standard deviations over single members.")
    notes = [" ".join([*notes, more_rows_note(len(rows), len(ranked), "score")]), *summary.notes]
    table = ReportTable(
        "", ["Score", *_BRIEF_HEADINGS, "Weakest on", "AUROC there"], rows, _MEANS_CAPTION
    )
    return Section(_run_title(summary), [table] if rows else [], notes)


def brief_runs_section(summaries: Sequence[Summary], experiments: Sequence[str]) -> Section:
    """Build a table of each run's best score. Runs without metrics come last."""
    found: list[tuple[float, Cells]] = []
    for summary in summaries:
        error, members = _id_error(summary), Number(str(len(summary.run.members)))
        auroc = -1.0
        cells: Cells = ["–", None, None, None]
        if ranked := _best_first(summary):
            auroc = ranked[0].cells[summary.columns[0]]["auroc"].value
            cells = [ranked[0].score, *_mean_cells(summary, ranked[0])]
        found.append(
            (auroc, [summary.run.run, *cells, None if error is None else percent(error), members])
        )
    rows = [cells for _, cells in sorted(found, key=lambda each: -each[0])[:BRIEF_ROWS]]
    table = ReportTable(
        "", ["Run", "Best score", *_BRIEF_HEADINGS, "Error on id", "Members"], rows, _MEANS_CAPTION
    )
    notes = [
        f"{more_rows_note(len(rows), len(found), 'run')} One run's scores: "
        f"{command('report', rows[0][0])}"
    ]
    notes += [
        f"Methods over seeds: {command('report', experiment=name)}" for name in experiments[:3]
    ]
    return Section(plural(len(found), "run"), [table], notes)


def brief_experiment_section(experiment: Experiment) -> Section:
    """Build a table of an experiment's methods, ranked by the AUROC of total uncertainty."""
    arms, rows = ranked_arms(experiment, TOTAL), []
    for arm, _ in arms[:BRIEF_ROWS]:
        estimates = [arm.metrics[TOTAL, experiment.columns[0], metric] for metric in HEADLINE]
        cells = [percent(e.mean, e.error) if e else None for e in (*estimates, arm.accuracy)]
        rows.append([arm.name, *cells, Number(str(len(arm.runs)))])
    caption = f"Total uncertainty. {_MEANS_CAPTION} ± is the standard error over the seeds."
    table = ReportTable("", ["Method", *_BRIEF_HEADINGS, "Accuracy", "Seeds"], rows, caption)
    notes = [more_rows_note(len(rows), len(experiment.arms), "method")]
    return Section(f"Experiment {experiment.name}", [table] if rows else [], notes)


def severity_tables(
    title: str, rates: Mapping[Corruption, float], clean: float | None
) -> list[ReportTable]:
    """Build a table of rates by corruption and severity, or none if there are no rates."""
    rows: list[Cells] = []
    for name, label in CORRUPTIONS.items():
        own = [rates.get(Corruption(name, severity)) for severity in SEVERITIES]
        if any(rate is not None for rate in own):
            rows.append(
                [label, *(None if rate is None else percent(rate) for rate in [clean, *own])]
            )
    header = ["Corruption", "Clean", *(f"Severity {severity}" for severity in SEVERITIES)]
    return [ReportTable(title, header, rows)] if rows else []


def run_records(summary: Summary, metrics: Sequence[str]) -> Iterator[Record]:
    """Yield one record for each number in a run's tables."""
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
    """Yield one record for each number in an experiment's tables. `scores` defaults to all."""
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


def _metric_title(metric: str) -> str:
    about = METRICS[metric]
    return (
        f"{about.label} ({metric}), %; {'higher' if about.higher_is_better else 'lower'} is better"
    )


def _run_title(summary: Summary) -> str:
    """A run's name, method and size."""
    run = summary.run
    return f"{run.run}: {run.method}, {plural(len(run.members), 'member')}"


def _model_name(single: bool) -> str:
    return "Single" if single else "Ensemble"


def _accuracy_cell(name: str, cell: Cell | None) -> Number | None:
    shown = percent if "%" in _ACCURACY_HEADINGS[name] else plain
    return shown(cell.value, cell.spread) if cell else None


def _best_first(summary: Summary) -> list[Row]:
    rows = [row for row in summary.without_repeats().rows if summary.columns[0] in row.cells]
    return sorted(rows, key=lambda row: -row.cells[summary.columns[0]]["auroc"].value)


def _mean_cells(summary: Summary, row: Row) -> Cells:
    cells = row.cells[summary.columns[0]]
    return [percent(cells[metric].value, cells[metric].spread) for metric in HEADLINE]


def _id_error(summary: Summary) -> float | None:
    errors = (each for each in summary.accuracy if each.dataset == ID and not each.single)
    return next((each.cells["error"].value for each in errors), None)


def _selective_tables(summary: Summary, metrics: Sequence[str]) -> list[ReportTable]:
    """Build the misclassification detection table for `id` and shift sets, if they have labels."""
    roles = {each.dataset: each.role for each in summary.datasets if not each.corruption}
    found = [row for row in summary.selective if roles.get(row.dataset) in (ID, "shift")]
    if not (found and metrics):
        return []
    columns = [(name, m) for name in dict.fromkeys(row.dataset for row in found) for m in metrics]
    entries: dict[tuple[bool, str], dict[tuple[str, str], Number]] = {}
    for row in found:
        entries.setdefault((row.single, row.score), {}).update(
            ((row.dataset, metric), percent(cell.value, cell.spread, summary.is_best(row, metric)))
            for metric, cell in row.cells.items()
        )
    rows: list[Cells] = [
        ["Single" if single else "Ensemble", score, *map(own.get, columns)]
        for (single, score), own in entries.items()
    ]
    header = [f"{SELECTIVE_METRICS[metric].label}, {name}" for name, metric in columns]
    caption = " ".join(SELECTIVE_METRICS[metric].meaning for metric in metrics)
    return [
        ReportTable(
            "Finding the classifier's mistakes, %", ["Model", "Score", *header], rows, caption
        )
    ]


def _corrupted_error_tables(summary: Summary) -> list[ReportTable]:
    """The ensemble's error on the corrupted copies of `id`, if there are any with labels."""
    errors = {row.dataset: row.cells["error"].value for row in summary.accuracy if not row.single}
    found = {
        each.corruption: errors[each.dataset]
        for each in summary.datasets
        if each.corruption and each.dataset in errors
    }
    return severity_tables("The ensemble's error on corrupted id, %", found, errors.get(ID))
