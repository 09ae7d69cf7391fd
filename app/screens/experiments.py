"""Which training method wins: Table 1 of Wang & Aitchison, over an experiment's repeats."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import output, pickers, selection, text
from store.analysis.experiments import (
    TOTAL,
    Estimate,
    Experiment,
    experiment_names,
    summarise_experiment,
)
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.figures.chart import Chart
from store.figures.metrics import method_bars, score_titles, uncertainty_parts
from store.wording import Placeholder, command


def show(store: Store, bar: DeltaGenerator) -> None:
    """Draw this tab of the Compare page, with its pickers in `bar`."""
    names = {name: name for name in experiment_names(store)}
    if not names:
        raise UserError(
            f"This store has no experiment yet. Next: `{command('demo', db=store.files.database)}`"
            f", or `{command('experiment', Placeholder('FILE.toml'))}`."
        )
    with bar:
        experiment = summarise_experiment(
            store, selection.one("Experiment", "experiment", names, pin=True, width=200)
        )
        options = score_titles(store, experiment)
        score = selection.one("Score", "part", options, TOTAL, width=220)
        metric = pickers.pick_metric()
    bars = method_bars(experiment, score, metric, options[score])
    _table(experiment, score, options[score], metric, bars)
    output.chart(bars, "methods")
    output.chart(uncertainty_parts(experiment), "uncertainty")


def _shown(estimate: Estimate | None, best: float | None = None) -> str | None:
    if estimate is None:
        return None
    error = "" if estimate.error is None else f" ± {100 * estimate.error:.1f}"
    star = "★ " if estimate.mean == best else ""
    return f"{star}{100 * estimate.mean:.1f}{error}"


def _table(experiment: Experiment, score: str, label: str, metric: str, bars: Chart) -> None:
    name, higher, meaning = METRICS[metric]
    arms = experiment.arms
    found = {c: [arm.metrics.get((score, c, metric)) for arm in arms] for c in experiment.columns}
    output.section(
        text.plain(f"{label}: {name}, in percent; {'higher' if higher else 'lower'} is better"),
        "Table 1 of Wang & Aitchison: the mean ± standard error over repeats, ★ the best. "
        + meaning,
        "experiment",
        bars.header,
        bars.rows,
    )
    rows = [
        (column.name, *(_shown(each, experiment.best(score, column, metric)) for each in row))
        for column, row in found.items()
    ]
    rows.append(("ID accuracy", *(_shown(arm.accuracy) for arm in arms)))
    rows.append(("Repeats", *(str(len(arm.runs)) for arm in arms)))
    # A no-break space keeps the heading apart from a method of the same name.
    output.table("experiment", {"Dataset\xa0": None} | {arm.name: str for arm in arms}, rows)
    if all(len(arm.runs) == 1 for arm in arms):
        st.caption(
            "One repeat gives no standard error: list more `seeds` in the experiment's file."
        )
