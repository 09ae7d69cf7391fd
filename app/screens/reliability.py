"""Whether a score finds the classifier's mistakes, and what both do as images degrade."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import output, pickers, selection, text
from app.components.pickers import pick_threshold
from store.analysis import curves
from store.analysis.reliability import (
    by_severity,
    default_selective_scores,
    require_corruptions,
    selective_curves,
    selective_datasets,
    selective_ranking,
)
from store.analysis.run_results import RunResults, score_title
from store.analysis.summary import Cell
from store.db.reader import Store
from store.display import SELECTIVE_METRICS
from store.figures.alarms import severity_curves
from store.figures.curves import risk_coverage_by_score
from store.records import ID


def show(store: Store) -> None:
    """Draw the page."""
    bar = pickers.toolbar()
    views = {"mistakes": "Finding mistakes", "corruptions": "As images degrade"}
    view = selection.tabs("reliability", views)
    with bar:
        run = pickers.pick_run(store)
    pickers.note_gaps(run)
    if view == "mistakes":
        _mistakes(run, bar)
    else:
        _corruptions(run, bar)


def _mistakes(run: RunResults, bar: DeltaGenerator) -> None:
    names = {name: name for name in selective_datasets(run)}
    with bar:
        dataset = selection.one("Labelled dataset", "labelled", names, width=180)
        rows = selective_ranking(run, dataset)
        options = {row.score: score_title(run, row.score) for row in rows}
        default = default_selective_scores(run, dataset)
        scores = selection.several("Scores", "curves_of", options, default)
        members = pickers.pick_members([run], scores)
    chosen = [series for _, series in curves.series_of([run], scores, members)]
    left, right = st.columns([4, 3], gap="large")
    with left:
        found = selective_curves(run, chosen, dataset)
        output.chart(risk_coverage_by_score(run, found, dataset), "selective")
    with right:
        output.section(
            "Every score, the best first",
            " ".join(metric.meaning for metric in SELECTIVE_METRICS.values()),
            "selective-metrics",
            ("score", "of", "metric", "value", "two_std"),
            lambda: [
                (row.score, "single" if row.single else "ensemble", name, cell.value, cell.spread)
                for row in rows
                for name, cell in row.cells.items()
            ],
        )
        output.table(
            "selective-metrics",
            {"Score": None} | {metric.label: _shown for metric in SELECTIVE_METRICS.values()},
            [
                (
                    run.labels[row.score] + (" (single)" if row.single else ""),
                    *map(row.cells.get, SELECTIVE_METRICS),
                )
                for row in rows
            ],
            height=440,
        )


def _shown(cell: Cell) -> str:
    return " ± ".join(text.percent(x) for x in (cell.value, cell.spread) if x is not None)


def _corruptions(run: RunResults, bar: DeltaGenerator) -> None:
    require_corruptions(run)
    with bar:
        series = pickers.pick_series(run)
    with pickers.toolbar():
        threshold = pick_threshold(run, series, run.values(series, [ID]), [])
    found = by_severity(run, series, threshold)
    output.chart(severity_curves(run, series, found, threshold), "corruptions")
    st.caption("The Samples page shows the corrupted images, under *Worst false alarms*.")
