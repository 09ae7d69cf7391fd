"""Histograms of one score, and Figure 2 of Xia & Bouganis for any two."""

import streamlit as st

from app.components import output, pickers, selection
from store.analysis.reliability import IdPredictions
from store.analysis.requirements import missing_data_message, require_detection
from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.errors import UserError
from store.figures import joint
from store.figures.distributions import DEFAULT_CLASS_COUNT, Histograms
from store.records import ID, Series
from store.stats.metrics import Values


def show(store: Store) -> None:
    """Draw the page."""
    bar = pickers.toolbar()
    view = selection.tabs("distributions", {"one": "One score", "two": "Two scores"})
    with bar:
        run = pickers.pick_run(store)
        chosen = [pickers.pick_series(run)] if view == "one" else list(pickers.pick_pair(run))
        others = run.named("ood", "shift", "calibration", having=chosen)
        others.sort(key=lambda name: run.datasets[name].role == "calibration")
        others = pickers.pick_datasets(others, 3, "Other", also=run.corrupted)
        datasets = run.named("id", having=chosen) + others
    pickers.note_gaps(run, *chosen)
    if not datasets:
        raise UserError(missing_data_message(run, "has no dataset with these scores"))
    if view == "one":
        _one_score(run, chosen[0], datasets)
    else:
        _two_scores(run, chosen[0], chosen[1], datasets)
    require_detection(run)


def _one_score(run: RunResults, series: Series, datasets: list[str]) -> None:
    with (bar := pickers.toolbar()):
        splits = {"none": "Nothing", "right": "Right and wrong", "class": "Class"}
        can_split = ID in datasets and run.record.has_classifier
        split = selection.switch("Split ID by", "split", splits) if can_split else "none"
        log_x = pickers.pick_log(run.values(series, datasets).values())
        found = Histograms(run, series, datasets, log_x)
        by_class = split == "class"
        log_y = selection.toggle("Log share axis", "log_share", found.spiked, disabled=by_class)
    try:
        if by_class:
            on_id = IdPredictions(run, series)
            with bar:
                chart = found.by_class(on_id, _pick_classes(on_id))
        else:
            parts = IdPredictions(run, series).right_and_wrong() if split == "right" else None
            chart = found.overlaid(log_y, parts)
    except UserError as error:
        pickers.advise(str(error))
        chart = found.overlaid(log_y)
    output.chart(chart, "histograms")


def _pick_classes(on_id: IdPredictions) -> dict[int, Values]:
    parts = on_id.by_class()
    names = {str(index): on_id.class_name(index) for index in parts}
    many = len(names) > DEFAULT_CLASS_COUNT
    hint = (
        f"The {DEFAULT_CLASS_COUNT} of {len(names)} with the highest mean score" if many else "All"
    )
    first = list(names)[:DEFAULT_CLASS_COUNT]
    chosen = selection.several("Classes", "class", names, first, placeholder=hint)
    return {index: parts[index] for index in map(int, chosen)}


def _two_scores(run: RunResults, x: Series, y: Series, datasets: list[str]) -> None:
    pair = joint.ScorePair(run, x, y, datasets)
    if pair.can_detect:
        output.chart(joint.conditional_auroc(pair), "conditional-auroc")
    output.chart(joint.conditional_histograms(pair), "conditional")
    output.chart(joint.joint_density(pair), "density")
    if not all(run.of_ensemble(series.score) for series in joint.FIGURE_2):
        st.caption("The paper's pair needs mutual information, and so two or more members.")
