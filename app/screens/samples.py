"""Image galleries: the worst false alarms and misses, and the images near the threshold."""

from functools import partial

import streamlit as st

from app.components import gallery, pickers, selection
from app.components.pickers import pick_box, pick_threshold
from store.analysis import samples
from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults
from store.db.reader import Store
from store.errors import UserError
from store.figures import joint
from store.records import ID, Series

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
            others = pickers.pick_datasets(others, 3, "Other", also=run.corrupted)
            datasets = run.named("id", having=(x, y)) + others
        _in_a_box(run, x, y, datasets)
        return
    with bar:
        series = pickers.pick_series(run)
        ood = pickers.pick_datasets(run.named("ood", having=[series]))
    accepted = run.named("id", "shift", "calibration", having=[series]) + list(run.corrupted)
    values = run.values(series, run.named() or run.corrupted)
    with pickers.toolbar():
        threshold = pick_threshold(run, series, values, ood)
        if view == "alarms" and len(accepted) > 1:
            accepted = [selection.one("Flagged in", "inliers", {name: name for name in accepted})]
    pickers.note_gaps(run, series)
    if view == "alarms":
        pool, role = run.values(series, accepted[:1]), ID
        found = samples.highest_flagged(pool, threshold)
        reading = f"Images of known classes that score {threshold!r} or more, highest first."
    elif view == "misses":
        pool, role = {name: values[name] for name in ood}, "ood"
        found = samples.lowest_accepted(pool, threshold)
        reading = f"OOD images that score below {threshold!r}, lowest first."
    else:
        pool, role = {name: values[name] for name in values if name in (ID, *ood)}, ID
        found = samples.nearest_threshold(pool, threshold)
        reading = f"ID and OOD images by their distance from the threshold, {threshold!r}."
    if not pool:
        lack = f"has no {role.upper()} dataset with this score"
        raise UserError(missing_data_message(run, lack, role))
    gallery.show(run, series, found, reading, (view, threshold, *pool))


def _in_a_box(run: RunResults, x: Series, y: Series, datasets: list[str]) -> None:
    pickers.note_gaps(run, x, y)
    pair = joint.ScorePair(run, x, y, datasets)
    axes = [run.name, *(str(part or "ensemble") for part in (*x, *y))]
    box = pick_box("box", axes, partial(joint.scatter, pair))
    if box is None:
        st.caption("Drag a box to see the images in it.")
        return
    reading = "Across from {:.4g} to {:.4g}, up from {:.4g} to {:.4g}; rightmost first."
    found = samples.in_score_box(pair.xs, pair.ys, box)
    gallery.show(run, x, found, reading.format(*box), (box, *datasets), also=y)
