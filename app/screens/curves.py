"""ROC and precision-recall curves for any runs, scores, members and datasets."""

from collections.abc import Sequence

import streamlit as st

from app.components import output, pickers, selection, text
from store.analysis import curves
from store.analysis.requirements import missing_data_message, require_detection
from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.figures.curves import CURVE_TITLES, detection_curve_chart
from store.stats.curves import Kind

_MOST_LINES = 120


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        runs = pickers.pick_runs(store)
        ready = [run for run in runs if run.named("id") and run.named("ood")]
        scores = _pick_scores(ready) if ready else []
        members = pickers.pick_members(ready, scores)
        names = dict.fromkeys(name for run in ready for name in run.named("ood"))
        datasets = pickers.pick_datasets(list(names), 3, width=340)
    for run in runs:
        if not ready:
            require_detection(run)
        pickers.note_gaps(run)
    with pickers.toolbar():
        kind: Kind = "roc" if selection.switch("Curve", "curve", CURVE_TITLES) == "roc" else "pr"
        positive = pickers.pick_positive()
        log = selection.toggle("Log x axis", "log_rate")
        with_band = selection.toggle("Members' range", "band", True)
    chosen = curves.series_of(ready, scores, members)
    if len(chosen) * len(datasets) > _MOST_LINES:
        raise UserError(f"That is more than {_MOST_LINES} curves. Choose fewer scores or datasets.")

    if note := curves.missing_curves(runs, scores, members, datasets):
        st.caption(text.plain(note))
    found = curves.detection_curves(chosen, datasets, kind, positive, with_band)
    if not found:
        raise UserError(missing_data_message(ready[0], "lacks these scores on these datasets"))
    output.chart(detection_curve_chart(found, kind, positive, log), "curves")
    auroc, *others = (metric.label for metric in METRICS.values())
    rates = dict.fromkeys((auroc, "95% from", "95% to", *others), text.percent)
    output.titled_table(
        "Metrics of these curves",
        "From all samples. The interval is DeLong's, for the AUROC.",
        "curve-metrics",
        {"Dataset": None, "Detector": None} | rates,
        [(each.dataset, each.name, *vars(each.metrics()).values()) for each in found],
    )


def _pick_scores(runs: Sequence[RunResults]) -> list[str]:
    options = {k: v for run in runs for k, v in pickers.score_options(run).items()}
    return selection.several("Scores", "score", options, curves.default_scores(runs))
