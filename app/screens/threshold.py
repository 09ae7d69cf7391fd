"""What a threshold does: to each dataset, to each class, and to the classifier's accuracy."""

from collections.abc import Mapping, Sequence

import numpy as np
import streamlit as st

from app.components import calibration, output, pickers, selection, text
from app.components.threshold_picker import pick_threshold
from store.analysis.run_results import RunResults, Values
from store.db.reader import Store
from store.figures import histograms
from store.figures.colours import BLUE, colours_of, nth
from store.figures.curves import risk_coverage
from store.records import ID, NO_LABEL, Series
from store.stats import decisions
from store.stats.decisions import Classes, Selective, Share
from store.stats.histograms import Bins
from store.stats.metrics import Sorted

_COUNTS: dict[str, output.Format | None] = {
    "Images": text.count,
    "Flagged": text.count,
    "Share": text.percent,
    "95% from": text.percent,
    "95% to": text.percent,
}


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        run = pickers.pick_run(store)
        series = pickers.pick_series(run)
        outliers = pickers.pick_datasets(run.named("ood", having=[series]))
        prevalence = _pick_prevalence()
    values = run.values(series, run.datasets)
    with pickers.toolbar():
        threshold = pick_threshold(run, series, values, outliers)
        log = pickers.pick_log(values.values())
    pickers.note_gaps(run, series)

    flagged = {name: decisions.flagged(each, threshold) for name, each in values.items()}
    classes = run.classes() if ID in values else None
    predictions = run.predictions(series.member) if ID in values else None
    selective = None
    if classes is not None and predictions is not None:
        selective = Selective.of(values[ID], classes, predictions)
    _headlines(threshold, flagged, outliers, prevalence, selective)
    for role, present in ((ID, ID in values), ("ood", bool(outliers))):
        if not present:
            lack = f"has no {role.upper()} dataset with this score"
            pickers.advise(pickers.next_step(run, f"--{role} SOURCE", lack))

    left, right = st.columns(2, gap="large")
    with left:
        shown = [name for name in values if name == ID or name in outliers] or list(values)
        _histogram(run, series, {name: values[name] for name in shown}, threshold, log)
    with right:
        output.titled_table(
            "By dataset",
            "Only OOD images should be flagged. The interval is Wilson's.",
            "by-dataset",
            {"Dataset": None, "Role": None} | _COUNTS,
            [(name, run.datasets[name].role, *_counts(each)) for name, each in flagged.items()],
        )
    if ID in values:
        left, right = st.columns(2, gap="large")
        with left:
            pool = [values[name] for name in outliers]
            _risk(run, selective, pool, threshold, prevalence)
        with right:
            _by_class(run, values[ID], classes, predictions, threshold)
    st.caption(
        f"The exact threshold is `{threshold!r}`. A threshold tuned on these images flatters them: "
        "`ood-pipeline calibrate` sets one that holds on new data."
    )
    calibration.show(run, series)


def _pick_prevalence() -> float:
    share = selection.number("prevalence", 10.0, 0, 100)
    st.number_input(
        "OOD prevalence, %",
        0.0,
        100.0,
        step=1.0,
        format="%g",
        width=160,
        help="The share of inputs that you expect to be OOD in use.",
        **selection.bound("prevalence", share),
    )
    return share / 100


def _counts(share: Share) -> tuple[int, int, float, float, float]:
    return share.whole, share.part, share.rate, *share.interval


def _headlines(
    threshold: float,
    flagged: Mapping[str, Share],
    outliers: Sequence[str],
    prevalence: float,
    selective: Selective | None,
) -> None:
    tiles = [("Threshold", f"{threshold:.6g}", "Scores at or above it are flagged")]
    alarms, caught = flagged.get(ID), decisions.pooled(flagged[name] for name in outliers)
    if alarms:
        note = f"{alarms.part:,} false alarms in {alarms.whole:,}"
        tiles.append(("ID accepted", text.percent(1 - alarms.rate), note))
    if caught:
        note = f"{caught.whole - caught.part:,} misses in {caught.whole:,}"
        note += f", {len(outliers)} datasets pooled" if len(outliers) > 1 else ""
        tiles.append(("OOD flagged", text.percent(caught.rate), note))
    if alarms and caught:
        precision = decisions.precision(caught.rate, alarms.rate, prevalence)
        note = f"of alarms are OOD, at {100 * prevalence:g}% prevalence"
        tiles.append(("Precision", text.percent(precision), note))
    if selective and (overall := selective.right()):
        right = selective.right(threshold)
        note = f"{text.percent(overall.rate)} with no threshold"
        tiles.append(("Accuracy on accepted ID", text.percent(right.rate if right else None), note))
    output.tiles(*tiles)


def _histogram(
    run: RunResults, series: Series, values: Mapping[str, Values], threshold: float, log: bool
) -> None:
    bins, colours = Bins.over(values.values(), 60, log), colours_of(run.store)
    groups = [histograms.Group(n, colours.dataset(n), bins.counts(v)) for n, v in values.items()]
    output.section(
        "Where it cuts",
        "ID to the right of the line is a false alarm; OOD to its left is a miss."
        + histograms.overflow_note(bins, values.values()),
        "histogram",
        histograms.HEADER,
        lambda: histograms.rows(groups, bins),
    )
    title = pickers.axis_title(run, series)
    figure = histograms.overlaid(
        groups, bins, title, log_y=histograms.spiked(groups), threshold=threshold, height=320
    )
    output.chart(figure, "histogram")


def _risk(
    run: RunResults,
    selective: Selective | None,
    outliers: Sequence[Values],
    threshold: float,
    prevalence: float,
) -> None:
    if selective is None:
        lack = "lacks the ID labels or predictions that accuracy and risk need"
        pickers.advise(pickers.labels_step(run, lack))
        return
    chosen = np.array([threshold])
    lines = [("ID only", BLUE, selective.curve(), selective.at(chosen))]
    if outliers and prevalence:
        mix = Sorted(np.concatenate(outliers)), prevalence
        name = f"With {100 * prevalence:g}% OOD"
        lines.append((name, nth(4), selective.curve(*mix), selective.at(chosen, *mix)))
    output.section(
        "Risk and coverage",
        "Lower is better. An accepted OOD image is an error; dots mark the threshold.",
        "risk",
        ("inputs", "coverage", "risk", "threshold"),
        lambda: [
            (name, *point) for name, _, curve, _ in lines for point in np.array(curve).T.tolist()
        ],
    )
    output.chart(risk_coverage(lines), "risk")


def _by_class(
    run: RunResults,
    values: Values,
    classes: Classes | None,
    predictions: Classes | None,
    threshold: float,
) -> None:
    groups = predictions if classes is None else classes
    if groups is None:
        return
    output.titled_table(
        f"False alarms by {'predicted ' * (classes is None)}ID class",
        "The classes that pay most for this threshold come first.",
        "by-class",
        {"Class": None} | _COUNTS,
        [
            ("(no label)" if index == NO_LABEL else run.class_name(index), *_counts(share))
            for index, share in decisions.flagged_by_class(values, groups, threshold).items()
        ],
        height=345,
    )
