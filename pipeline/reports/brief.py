"""One sorted table that fits a screen: of a run's scores, of several runs, or of an experiment."""

from collections.abc import Sequence

from pipeline.reports.grid import Grid, Number, Section, percent
from pipeline.reports.sections import run_title
from pipeline.reports.verdicts import ranked_arms, rest
from store.analysis.experiments import TOTAL, Experiment
from store.analysis.summary import Row, Summary
from store.display import HEADLINE
from store.errors import counted
from store.records import ID
from store.wording import command

ROWS = 15

_HEADINGS = ("AUROC", *HEADLINE[1:])
_MEANS = "Means over the OOD sets, in %. A higher AUROC is better, and a lower FPR."

Cells = list[str | Number | None]


def _best_first(summary: Summary) -> list[Row]:
    rows = [row for row in summary.without_repeats().rows if summary.columns[0] in row.cells]
    return sorted(rows, key=lambda row: -row.cells[summary.columns[0]]["auroc"].value)


def _means(summary: Summary, row: Row) -> Cells:
    cells = row.cells[summary.columns[0]]
    return [percent(cells[metric].value, cells[metric].spread) for metric in HEADLINE]


def _error(summary: Summary) -> float | None:
    errors = (each for each in summary.accuracy if each.dataset == ID and not each.single)
    return next((each.cells["error"].value for each in errors), None)


def of_run(summary: Summary) -> Section:
    """A run's best scores, each with the dataset on which it is weakest."""
    ranked, rows = _best_first(summary), []
    for row in ranked[:ROWS]:
        aurocs = {c.name: cells["auroc"].value for c, cells in row.cells.items() if not c.is_mean}
        weakest = min(aurocs, key=aurocs.__getitem__)
        rows.append([row.score, *_means(summary, row), weakest, percent(aurocs[weakest])])
    notes = [] if (error := _error(summary)) is None else [f"The error on id is {error:.2%}."]
    if len(summary.run.members) > 1 and any(row.single for row in ranked[:ROWS]):
        notes.append("± is two standard deviations over single members.")
    notes = [" ".join([*notes, rest(len(rows), len(ranked), "score")]), *summary.notes]
    grid = Grid("", ["Score", *_HEADINGS, "Weakest on", "AUROC there"], rows, _MEANS)
    return Section(run_title(summary), [grid] if rows else [], notes)


def of_runs(summaries: Sequence[Summary], experiments: Sequence[str]) -> Section:
    """Each run's best score. Runs without metrics come last."""
    found: list[tuple[float, Cells]] = []
    for summary in summaries:
        error, members = _error(summary), Number(str(len(summary.run.members)))
        auroc = -1.0
        cells: Cells = ["–", None, None, None]
        if ranked := _best_first(summary):
            auroc = ranked[0].cells[summary.columns[0]]["auroc"].value
            cells = [ranked[0].score, *_means(summary, ranked[0])]
        found.append(
            (auroc, [summary.run.run, *cells, None if error is None else percent(error), members])
        )
    rows = [cells for _, cells in sorted(found, key=lambda each: -each[0])[:ROWS]]
    grid = Grid("", ["Run", "Best score", *_HEADINGS, "Error on id", "Members"], rows, _MEANS)
    notes = [
        f"{rest(len(rows), len(found), 'run')} One run's scores: {command('report', rows[0][0])}"
    ]
    notes += [
        f"Methods over seeds: {command('report', experiment=name)}" for name in experiments[:3]
    ]
    return Section(counted(len(found), "run"), [grid], notes)


def of_experiment(experiment: Experiment) -> Section:
    """An experiment's methods, by total uncertainty."""
    arms, rows = ranked_arms(experiment, TOTAL), []
    for arm, _ in arms[:ROWS]:
        estimates = [arm.metrics[TOTAL, experiment.columns[0], metric] for metric in HEADLINE]
        cells = [percent(e.mean, e.error) if e else None for e in (*estimates, arm.accuracy)]
        rows.append([arm.name, *cells, Number(str(len(arm.runs)))])
    caption = f"Total uncertainty. {_MEANS} ± is the standard error over the seeds."
    grid = Grid("", ["Method", *_HEADINGS, "Accuracy", "Seeds"], rows, caption)
    notes = [rest(len(rows), len(experiment.arms), "method")]
    return Section(f"Experiment {experiment.name}", [grid] if rows else [], notes)
