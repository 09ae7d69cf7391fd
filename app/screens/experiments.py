"""Which training method wins: paper 2's Table 1, over an experiment's repeats."""

import streamlit as st

from app.components import output, pickers, selection, text
from store.analysis.experiments import (
    PARTS,
    TOTAL,
    Estimate,
    Experiment,
    experiment_names,
    summarise_experiment,
)
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.figures.experiments import method_bars, uncertainty_parts


def show(store: Store) -> None:
    """Draw the page."""
    names = {name: name for name in experiment_names(store)}
    if not names:
        raise UserError(
            "This store has no experiment yet. Next: `ood-pipeline demo`, or "
            "`ood-pipeline experiment FILE.toml`."
        )
    with pickers.toolbar():
        experiment = summarise_experiment(
            store, selection.one("Experiment", "experiment", names, pin=True, width=200)
        )
        labels = store.score_labels(experiment.arms[0].runs[0])
        scored = {score for arm in experiment.arms for score, _, _ in arm.metrics}
        options = {s: label for s, label in (PARTS | labels | PARTS).items() if s in scored}
        if not options:
            raise UserError("No run of it has metrics yet. Run `ood-pipeline experiment` again.")
        score = selection.one("Score", "part", options, TOTAL, width=220)
        metric = pickers.pick_metric()
    _table(experiment, score, options[score], metric)
    output.chart(method_bars(experiment, score, metric), "methods")
    output.section(
        "Total uncertainty, split into its parts",
        "The mean over each dataset. The aleatoric part is the members' average entropy, and the "
        "epistemic part their disagreement, which one network cannot have.",
        "uncertainty",
        ("method", "score", "dataset", "mean_nats", "standard_error"),
        lambda: [
            (arm.name, *where, each.mean, each.error)
            for arm in experiment.arms
            for where, each in arm.nats.items()
        ],
    )
    output.chart(uncertainty_parts(experiment), "uncertainty")


def _shown(estimate: Estimate | None, best: float | None = None) -> str | None:
    if estimate is None:
        return None
    error = "" if estimate.error is None else f" ± {100 * estimate.error:.1f}"
    return f"{'★ ' * (estimate.mean == best)}{100 * estimate.mean:.1f}{error}"


def _table(experiment: Experiment, score: str, label: str, metric: str) -> None:
    name, higher, meaning = METRICS[metric]
    arms = experiment.arms
    found = {c: [arm.metrics.get((score, c, metric)) for arm in arms] for c in experiment.columns}
    output.section(
        text.plain(f"{label}: {name}, in percent; {'higher' if higher else 'lower'} is better"),
        "Table 1 of Wang & Aitchison: the mean ± standard error over repeats, ★ the best. "
        + meaning,
        "experiment",
        ("method", "repeats", "dataset", metric, "standard_error"),
        lambda: [
            (arm.name, len(arm.runs), column.name, each.mean, each.error)
            for column, row in found.items()
            for arm, each in zip(arms, row, strict=True)
            if each
        ],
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
