"""A run as Table 1 of Xia & Bouganis, and an experiment as Table 1 of Wang & Aitchison."""

from collections.abc import Sequence

from pipeline.reports.grid import Grid, Number, Section, percent, plain
from pipeline.reports.reliability import corrupted_error_grids, selective_grids
from store.analysis.experiments import PARTS, TOTAL, Experiment
from store.analysis.summary import Cell, Column, Summary
from store.display import METRICS, SELECTIVE_METRICS
from store.errors import counted

_ACCURACY = {
    "error": "Error, %",
    "top5_error": "Top-5 error, %",
    "nll": "NLL",
    "brier": "Brier",
    "ece": "ECE, %",
}


def _title(metric: str) -> str:
    about = METRICS[metric]
    return (
        f"{about.label} ({metric}), %; {'higher' if about.higher_is_better else 'lower'} is better"
    )


def run_section(summary: Summary, metrics: Sequence[str]) -> Section:
    """Tables of the metrics, with scores as rows, and of error and calibration."""
    run, grids = summary.run, []
    for metric in [each for each in metrics if each in METRICS and summary.rows]:
        best = {column: summary.best(column, metric) for column in summary.columns}
        rows: list[list[str | Number | None]] = []
        for row in summary.rows:
            cells = [row.cells.get(column, {}).get(metric) for column in summary.columns]
            entries = [
                percent(cell.value, cell.spread, cell.value == best[column]) if cell else None
                for column, cell in zip(summary.columns, cells, strict=True)
            ]
            rows.append([_kind(row.single), row.score, *entries])
        header = ["Model", "Score", *(column.name for column in summary.columns)]
        grids.append(Grid(_title(metric), header, rows, METRICS[metric].meaning))
    grids += selective_grids(summary, [each for each in metrics if each in SELECTIVE_METRICS])
    if accuracy := summary.uncorrupted_accuracy:
        rows = [
            [
                _kind(each.single),
                each.dataset,
                *(_accuracy(n, each.cells.get(n)) for n in _ACCURACY),
            ]
            for each in accuracy
        ]
        grids.append(Grid("Error and calibration", ["Model", "Dataset", *_ACCURACY.values()], rows))
    grids += corrupted_error_grids(summary)
    notes = list(summary.notes)
    if grids and len(run.members) > 1:
        notes.insert(0, "Single: the mean ± 2 standard deviations over the members.")
    return Section(run_title(summary), grids, notes)


def run_title(summary: Summary) -> str:
    """A run's name, method and size."""
    run = summary.run
    return f"{run.run}: {run.method}, {counted(len(run.members), 'member')}"


def _kind(single: bool) -> str:
    return "Single" if single else "Ensemble"


def _accuracy(name: str, cell: Cell | None) -> Number | None:
    shown = percent if "%" in _ACCURACY[name] else plain
    return shown(cell.value, cell.spread) if cell else None


def experiment_section(
    experiment: Experiment, metrics: Sequence[str], scores: Sequence[str] = ()
) -> Section:
    """Tables with the methods as columns: of total uncertainty and its parts, or of `scores`."""
    arms, names = experiment.arms, [arm.name for arm in experiment.arms]

    def entries(score: str, column: Column, metric: str) -> list[Number | None]:
        best = experiment.best(score, column, metric)
        found = [arm.metrics.get((score, column, metric)) for arm in arms]
        return [percent(e.mean, e.error, e.mean == best) if e else None for e in found]

    def means(score: str, dataset: str) -> list[Number | None]:
        found = [arm.nats.get((score, dataset)) for arm in arms]
        return [plain(each.mean, each.error) if each else None for each in found]

    grids = [
        Grid(
            f"{PARTS.get(score, score)}: {_title(metric)}",
            ["Dataset", *names],
            [[column.name, *entries(score, column, metric)] for column in experiment.columns],
            METRICS[metric].meaning,
        )
        for score in scores or [TOTAL]
        for metric in metrics
    ]
    parts: list[list[str | Number | None]] = [
        [METRICS[metric].label, f"{label} ({score})", *entries(score, column, metric)]
        for metric in metrics
        for column in experiment.columns[:1]
        for score, label in PARTS.items()
    ]
    grids.append(Grid("Each part as a detector: OOD mean, %", ["Metric", "Part", *names], parts))
    nats: list[list[str | Number | None]] = [
        [dataset, label, *means(score, dataset)]
        for dataset in experiment.datasets
        for score, label in PARTS.items()
    ]
    grids.append(Grid("Mean uncertainty, nats", ["Dataset", "Part", *names], nats))
    accuracy = [percent(a.accuracy.mean, a.accuracy.error) if a.accuracy else None for a in arms]
    repeats = [Number(str(len(arm.runs))) for arm in arms]
    grids.append(Grid("Runs", ["", *names], [["Accuracy, %", *accuracy], ["Repeats", *repeats]]))
    notes = ["The mean ± standard error over the repeats. One network has no epistemic part."]
    return Section(f"Experiment {experiment.name}", grids, notes)
