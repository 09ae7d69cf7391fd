"""Histograms of one score, and paper 1's Figure 2 for any two."""

import streamlit as st

from app.components import output, pickers, selection
from store.analysis.run_results import RunResults, Values
from store.db.reader import Store
from store.errors import UserError
from store.figures import histograms, joint
from store.figures.colours import DASHES, colours_of
from store.figures.histograms import Group
from store.records import ID, NO_LABEL, Series
from store.stats.histograms import Bins, by_class, density, joint_counts, score_bins

_BINS, _CLASSES_AT_FIRST = 80, 12
_FIGURE_2 = Series("avg_entropy"), Series("mutual_information")


def show(store: Store) -> None:
    """Draw the page."""
    bar = pickers.toolbar()
    view = selection.tabs("distributions", {"one": "One score", "two": "Two scores"})
    with bar:
        run = pickers.pick_run(store)
        chosen = [pickers.pick_series(run)] if view == "one" else list(pickers.pick_pair(run))
        others = run.named("ood", "shift", "calibration", having=chosen)
        others.sort(key=lambda name: run.datasets[name].role == "calibration")
        datasets = run.named("id", having=chosen) + pickers.pick_datasets(others, 3, "Other")
    pickers.note_gaps(run, *chosen)
    if not datasets:
        raise UserError(pickers.next_step(run, "", "has no dataset with both of these scores"))
    if view == "one":
        _one_score(run, chosen[0], run.values(chosen[0], datasets))
    else:
        _two_scores(run, chosen[0], chosen[1], datasets)
    pickers.require_detection(run)


def _one_score(run: RunResults, series: Series, values: dict[str, Values]) -> None:
    with (bar := pickers.toolbar()):
        splits = {"none": "Nothing", "right": "Right and wrong", "class": "Class"}
        split = selection.switch("Split ID by", "split", splits) if ID in values else "none"
        log = pickers.pick_log(values.values())
    bins, colours = Bins.over(values.values(), _BINS, log), colours_of(run.store)
    whole = {n: Group(n, colours.dataset(n), bins.counts(v)) for n, v in values.items()}
    with bar:
        spiked = histograms.spiked(list(whole.values()))
        log_y = selection.toggle("Log share axis", "log_share", spiked, disabled=split == "class")
    parts = {}
    if split == "right":
        parts = _right_and_wrong(run, series, values[ID])
    elif split == "class":
        with bar:
            parts = _classes(run, series, values[ID])
    as_rows = split == "class" and bool(parts)
    groups = [
        Group(name, whole[ID].colour, bins.counts(part), DASHES[0 if as_rows else 2 * place])
        for place, (name, part) in enumerate(parts.items())
        if len(part)
    ]
    groups += [group for name, group in whole.items() if name != ID or not parts]
    reading = "The less ID and OOD overlap, the better the score. " + (
        "Each row is scaled to its own peak." if as_rows else "Each group's bins add up to 100%."
    )
    reading += histograms.overflow_note(bins, values.values())
    output.section(
        "Histograms",
        reading,
        "histograms",
        histograms.HEADER,
        lambda: histograms.rows(groups, bins),
    )
    title = pickers.axis_title(run, series)
    if as_rows:
        output.chart(histograms.ridges(groups, bins, title), "histograms")
    else:
        output.chart(histograms.overlaid(groups, bins, title, log_y=log_y), "histograms")


def _right_and_wrong(run: RunResults, series: Series, values: Values) -> dict[str, Values]:
    classes, predictions = run.classes(), run.predictions(series.member)
    if classes is None or predictions is None:
        lack = "lacks the ID labels or predictions that this split needs"
        pickers.advise(pickers.labels_step(run, lack))
        return {}
    known = classes != NO_LABEL
    masks = {
        "right": classes == predictions,
        "wrong": known & (classes != predictions),
        "no label": ~known,
    }
    return {f"id, {name} ({mask.sum():,})": values[mask] for name, mask in masks.items()}


def _classes(run: RunResults, series: Series, values: Values) -> dict[str, Values]:
    classes, kind = run.classes(), "id"
    if classes is None:
        classes, kind = run.predictions(series.member), "id predicted"
    if classes is None:
        pickers.advise(pickers.labels_step(run, "has no classes to split by"))
        return {}
    parts = by_class(values, classes)
    names = {str(c): "(no label)" if c == NO_LABEL else run.class_name(c) for c in parts}
    many = len(names) > _CLASSES_AT_FIRST
    hint = f"The {_CLASSES_AT_FIRST} of {len(names)} with the highest mean score" if many else "All"
    first = list(names)[:_CLASSES_AT_FIRST]
    chosen = selection.several("Classes", "class", names, first, placeholder=hint)
    label = selection.distinct(names)
    return {f"{kind}: {label(each)}": parts[int(each)] for each in chosen}


def _two_scores(run: RunResults, x: Series, y: Series, datasets: list[str]) -> None:
    xs, ys = run.values(x, datasets), run.values(y, datasets)

    def plane(across: int, up: int) -> joint.Plane:
        classes = len(run.record.class_names)
        return joint.Plane(
            score_bins(x.score, classes, list(xs.values()), across),
            score_bins(y.score, classes, list(ys.values()), up),
            pickers.axis_title(run, x),
            pickers.axis_title(run, y),
        )

    coarse, fine = plane(10, 20), plane(64, 48)
    counts = {name: joint_counts(xs[name], ys[name], coarse.x, coarse.y) for name in datasets}
    output.section(
        "Does the second score add anything to the first?",
        "Each column adds up to 100%, or is blank if it has no image. If a column looks the same "
        "for ID and OOD, the vertical score adds nothing there (Xia & Bouganis, Figure 2).",
        "conditional",
        coarse.header("samples"),
        lambda: coarse.rows(counts),
    )
    output.chart(joint.conditional_histograms(counts, coarse), "conditional")
    densities = {name: density(xs[name], ys[name], fine.x, fine.y) for name in datasets}
    sums = {x, y} == set(_FIGURE_2)
    masses = ", ".join(f"{mass:.0%}" for mass in reversed(joint.MASSES))
    output.section(
        "Joint density",
        f"The contours enclose {masses} of each dataset's smoothed density."
        + (" A threshold on ensemble entropy cuts along a dotted line." if sums else ""),
        "density",
        fine.header("share"),
        lambda: fine.rows(densities),
    )
    output.chart(joint.density_contours(densities, fine, colours_of(run.store), sums), "density")
    if not all(run.of_ensemble(series.score) for series in _FIGURE_2):
        st.caption("The paper's pair needs mutual information, and so two or more members.")
