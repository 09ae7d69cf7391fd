"""The pictures behind the numbers."""

import math

import streamlit as st

from app.components import gallery, output, pickers, selection
from app.components.threshold_picker import pick_threshold
from store.analysis import samples
from store.analysis.run_results import RunResults
from store.analysis.samples import Box
from store.db.reader import Store
from store.errors import UserError
from store.figures import joint
from store.figures.colours import colours_of
from store.records import ID, Series
from store.stats.histograms import Bins, clusters

_LISTS = {
    "alarms": "Worst false alarms",
    "misses": "Worst misses",
    "nearest": "Nearest the threshold",
    "box": "In a box",
}


def show(store: Store) -> None:
    """Draw the page."""
    bar = pickers.toolbar()
    view = selection.tabs("samples", _LISTS)
    with bar:
        run = pickers.pick_run(store)
    if view == "box":
        with bar:
            x, y = pickers.pick_pair(run)
            others = run.named("ood", "shift", "calibration", having=(x, y))
            datasets = run.named("id", having=(x, y)) + pickers.pick_datasets(others, 3, "Other")
        _in_a_box(run, x, y, datasets)
        return
    with bar:
        series = pickers.pick_series(run)
        outliers = pickers.pick_datasets(run.named("ood", having=[series]))
    accepted = run.named("id", "shift", "calibration", having=[series])
    values = run.values(series, run.datasets)
    with pickers.toolbar():
        threshold = pick_threshold(run, series, values, outliers)
        if view == "alarms" and len(accepted) > 1:
            accepted = [selection.one("Flagged in", "inliers", {name: name for name in accepted})]
    pickers.note_gaps(run, series)
    if view == "alarms":
        pool, role = {name: values[name] for name in accepted[:1]}, ID
        ranking = samples.highest_flagged(pool, threshold)
        reading = f"Images of known classes that score {threshold:.6g} or more, highest first."
    elif view == "misses":
        pool, role = {name: values[name] for name in outliers}, "ood"
        ranking = samples.lowest_accepted(pool, threshold)
        reading = f"OOD images that score below {threshold:.6g}, lowest first."
    else:
        pool, role = {name: values[name] for name in values if name in (ID, *outliers)}, ID
        ranking = samples.nearest(pool, threshold)
        reading = f"ID and OOD images by their distance from the threshold, {threshold:.6g}."
    if not pool:
        lack = f"has no {role.upper()} dataset with this score"
        raise UserError(pickers.next_step(run, f"--{role} SOURCE", lack))
    gallery.show(run, series, ranking, reading, (view, threshold, *pool))


def _in_a_box(run: RunResults, x: Series, y: Series, datasets: list[str]) -> None:
    pickers.note_gaps(run, x, y)
    if not datasets:
        raise UserError(pickers.next_step(run, "", "has no dataset with both of these scores"))
    xs, ys = run.values(x, datasets), run.values(y, datasets)
    titles = pickers.axis_title(run, x), pickers.axis_title(run, y)
    plane = joint.Plane(Bins.over(xs.values(), 48), Bins.over(ys.values(), 18), *titles)
    # Each dataset has its own grid, so that its dots don't hide those of the others.
    dots = {
        name: clusters(
            xs[name],
            ys[name],
            plane.x.shifted(place / len(datasets)),
            plane.y.shifted(place % 2 / 2),
        )
        for place, name in enumerate(datasets)
    }
    axes = [run.name, *(str(part or "ensemble") for part in (*x, *y))]
    box = _chosen_box() if selection.get("box_of") in ([], axes) else None

    def record() -> None:
        for drawn in st.session_state["chart-box"]["selection"]["box"][-1:]:
            selection.put("box", *sorted(drawn["x"]), *sorted(drawn["y"]))
            selection.put("box_of", *axes)

    output.section(
        "Drag a box",
        "A dot stands for all of a dataset's images near it, and is larger for more.",
        "box",
        ("dataset", *titles, "samples"),
        lambda: [
            (name, *dot)
            for name, found in dots.items()
            for dot in zip(*(column.tolist() for column in found), strict=True)
        ],
    )
    figure = joint.selectable(dots, plane, colours_of(run.store), box)
    output.chart(figure, "box", on_select=record, selection_mode="box")
    if box:
        reading = "Across from {:.4g} to {:.4g}, up from {:.4g} to {:.4g}; rightmost first."
        gallery.show(run, x, samples.inside(xs, ys, box), reading.format(*box), (box, *datasets))


def _chosen_box() -> Box | None:
    try:
        box = Box(*map(float, selection.get("box")))
    except (TypeError, ValueError):
        return None
    return box if all(map(math.isfinite, box)) else None
