"""Where a detector and its classifier fail: on mistakes, by slice, and as images degrade."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import detector, output, pickers, selection, text
from app.screens import slices
from store.analysis import curves
from store.analysis.reliability import (
    by_severity,
    default_selective_scores,
    has_selective,
    require_corruptions,
    selective_curves,
    selective_datasets,
    selective_ranking,
)
from store.analysis.run_results import RunResults, score_title
from store.analysis.slices import usable_keys
from store.analysis.summary import Cell
from store.db.reader import Store
from store.display import SELECTIVE_METRICS
from store.figures.alarms import severity_curves
from store.figures.curves import risk_coverage_by_score

_TABS = {"mistakes": "Finding mistakes", "slices": "By slice", "corruptions": "As images degrade"}


def show(store: Store) -> None:
    """Draw the page."""
    with (bar := pickers.toolbar()):
        run = pickers.pick_run(store)
    data = {
        "mistakes": has_selective(run),
        "slices": usable_keys(run),
        "corruptions": run.corrupted,
    }
    view = selection.tabs("reliability", _TABS, [tab for tab in _TABS if not data[tab]])
    {"mistakes": _mistakes, "slices": slices.show, "corruptions": _corruptions}[view](run, bar)


def _mistakes(run: RunResults, bar: DeltaGenerator) -> None:
    pickers.note_gaps(run)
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
    pickers.note_gaps(run)
    require_corruptions(run)
    with bar:
        stored = detector.pick_score(run)
    with pickers.toolbar():
        point = detector.pick_threshold(stored)
    output.chart(severity_curves(point, by_severity(point)), "corruptions")
