"""ROC and precision-recall curves for any runs, scores, members and datasets."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import streamlit as st

from app.components import output, pickers, selection, text
from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.figures.colours import DASHES, colours_of
from store.figures.curves import AXES, Line, detection_curves
from store.records import ID, Series
from store.stats.curves import Band, Kind, Positive, Separation, band
from store.stats.metrics import Sorted, detection_metrics

_MOST_LINES = 120


class _Choice(NamedTuple):
    run: RunResults
    series: Series
    name: str
    dash: str


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        runs = pickers.pick_runs(store)
        ready = [run for run in runs if run.named("id") and run.named("ood")]
        choices = _pick_choices(ready) if ready else []
        names = dict.fromkeys(name for run in ready for name in run.named("ood"))
        datasets = pickers.pick_datasets(list(names), 3, width=340)
    for run in runs:
        if not ready:
            pickers.require_detection(run)
        pickers.note_gaps(run)
    with pickers.toolbar():
        kinds = {"roc": "ROC", "pr": "Precision-recall"}
        kind: Kind = "roc" if selection.switch("Curve", "curve", kinds) == "roc" else "pr"
        positive = pickers.pick_positive()
        log = selection.toggle("Log x axis", "log_rate")
        with_band = selection.toggle("Members' range", "band", True)
    if len(choices) * len(datasets) > _MOST_LINES:
        raise UserError(f"That is more than {_MOST_LINES} curves. Choose fewer scores or datasets.")

    lines, table, absent = [], [], []
    for choice in choices:
        run, series = choice.run, choice.series
        shared = [d for d in run.named("ood", having=[series]) if run.has(ID, series)]
        wanted = [name for name in datasets if name in shared]
        absent += [f"{choice.name} on {name}" for name in datasets if name not in shared]
        values = run.values(series, [ID, *wanted]) if wanted else {}
        ordered = {name: Sorted(each) for name, each in values.items()}
        bands = _bands(run, series, wanted, kind, positive) if with_band and wanted else {}
        colour = colours_of(store).score(series.score)
        for name in wanted:
            detector = Separation(ordered[ID], ordered[name])
            points = detector.curve(kind, positive)
            marks = detector.at(detector.thresholds_95, kind, positive)
            lines.append(
                Line(choice.name, name, colour, choice.dash, points, marks, bands.get(name))
            )
            found = detection_metrics(ordered[ID], ordered[name])
            table.append((name, choice.name, *vars(found).values()))
    if absent:
        st.caption(text.plain(f"Not scored, so not drawn: {'; '.join(absent)}."))
    if not lines:
        raise UserError(pickers.next_step(ready[0], "", "lacks these scores on these datasets"))
    lines.sort(key=lambda line: datasets.index(line.dataset))
    output.section(
        kinds[kind],
        f"Nearer the top {'left' if kind == 'roc' else 'right'} is better; hover for the threshold."
        + (" A band spans the single members." if any(line.members for line in lines) else "")
        + (" Precision depends on the datasets' sizes." if kind == "pr" else ""),
        "curves",
        ("dataset", "detector", "threshold", *AXES[kind, positive]),
        lambda: _rows(lines),
    )
    output.chart(detection_curves(lines, kind, positive, log), "curves")
    auroc, *others = (metric.label for metric in METRICS.values())
    rates = dict.fromkeys((auroc, "95% from", "95% to", *others), text.percent)
    output.titled_table(
        "Metrics of these curves",
        "From all samples. The interval is DeLong's, for the AUROC.",
        "curve-metrics",
        {"Dataset": None, "Detector": None} | rates,
        sorted(table, key=lambda row: datasets.index(row[0])),
    )


def _pick_choices(runs: Sequence[RunResults]) -> list[_Choice]:
    options = {k: v for run in runs for k, v in pickers.score_options(run).items()}
    first = list(options)[:1]
    default = list(dict.fromkeys([*first, "ens_entropy", "mutual_information"]))
    scores = selection.several("Scores", "score", options, default, pin=True)
    numbers = sorted({m for run in runs for score in scores for m in run.members(score)})
    members: list[int] = []
    if numbers:
        names = {str(member): str(member) for member in numbers}
        chosen = selection.several("Members", "member", names, list(names)[:1], width=180)
        members = list(map(int, chosen))
    choices = []
    for score in scores:
        # The lines of one colour, a score's and its average's, differ by their dashes.
        variants = [
            (run, Series(score, member))
            for run in runs
            for member in [None] * run.of_ensemble(score) + members
            if member is None or member in run.members(score)
        ]
        skip = len(runs) * (f"avg_{score}" in scores)
        for place, (run, series) in enumerate(variants, skip):
            name = pickers.series_title(run, series)
            name = f"{run.name}: {name}" if len(runs) > 1 else name
            choices.append(_Choice(run, series, name, DASHES[place % len(DASHES)]))
    return choices


def _bands(
    run: RunResults, series: Series, datasets: Sequence[str], kind: Kind, positive: Positive
) -> dict[str, Band]:
    score = run.member_score(series.score)
    if series.member is not None or score is None or len(run.members(score)) < 2:
        return {}
    values = run.member_values(score, [ID, *datasets])
    inliers = {member: Sorted(each) for member, each in values[ID].items()}
    curves = {
        name: [
            Separation(inliers[member], Sorted(each)).curve(kind, positive)
            for member, each in values[name].items()
            if member in inliers
        ]
        for name in datasets
    }
    return {name: band(found) for name, found in curves.items() if len(found) > 1}


def _rows(lines: Sequence[Line]) -> Iterator[Sequence[object]]:
    for line in lines:
        for x, y, threshold in zip(*(column.tolist() for column in line.points), strict=True):
            yield line.dataset, line.name, threshold, x, y
        if line.members:
            for x, low, high in zip(*(column.tolist() for column in line.members), strict=True):
                yield line.dataset, f"{line.name}: lowest member", None, x, low
                yield line.dataset, f"{line.name}: highest member", None, x, high
