"""Image galleries: the worst errors, those in a box or on the map, and those behind a link."""

from collections.abc import Mapping
from functools import partial

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import detector, gallery, links, pickers, selection, text
from app.components.pickers import pick_box
from app.screens import map as feature_map
from store.analysis import samples
from store.analysis.calibration import Mask, Verdicts
from store.analysis.operating_point import OperatingPoint
from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults
from store.analysis.samples import Order
from store.db.reader import Store
from store.errors import UserError, comma_list
from store.figures import joint
from store.records import ID

_TABS = {
    "alarms": "Worst false alarms",
    "misses": "Worst misses",
    "nearest": "Nearest the threshold",
    "box": "In a box",
    "map": "On the map",
    links.FILTER: "Selected images",
}


def show(store: Store) -> None:
    """Draw the page."""
    with (bar := pickers.toolbar()):
        run = pickers.pick_run(store)
    data = {
        "alarms": run.named("id", "shift", "calibration") or run.corrupted,
        "misses": run.named("ood"),
        "map": samples.has_map(run),
        links.FILTER: selection.get(links.FILTER),
    }
    view = selection.tabs("samples", _TABS, [tab for tab, has in data.items() if not has])
    others = {"box": _in_a_box, "map": feature_map.show, links.FILTER: _from_a_link}
    others.get(view, partial(_errors, view))(run, bar)


def _errors(view: str, run: RunResults, bar: DeltaGenerator) -> None:
    with bar:
        stored = detector.pick_score(run)
        series = stored.detection.series
        ood = pickers.pick_datasets(run.named("ood", having=[series]))
    accepted = run.named("id", "shift", "calibration", having=[series]) + list(run.corrupted)
    with pickers.toolbar():
        point = detector.pick_threshold(stored, ood)
        if view == "alarms" and len(accepted) > 1:
            accepted = [selection.one("Flagged in", "inliers", {name: name for name in accepted})]
    pickers.note_gaps(run, series)
    judged = point.verdicts({"alarms": accepted[:1], "misses": ood}.get(view, [ID, *ood]))
    if not judged:
        role = "ood" if view == "misses" else ID
        lack = f"has no {role.upper()} dataset with this score"
        raise UserError(missing_data_message(run, lack, role))
    among = {name: point.held_out(name) for name in judged}
    if view == "alarms":
        reading = f"Normal images at or above {point.title}, highest first."
        _gallery(point, judged, _with_verdict(judged, among, True), "highest", reading)
    elif view == "misses":
        reading = f"OOD images below {point.title}, lowest first."
        _gallery(point, judged, _with_verdict(judged, among, False), "lowest", reading)
    else:
        reading = f"ID and OOD images by their distance from {point.title}."
        _gallery(point, judged, among, "nearest", reading)


def _from_a_link(run: RunResults, bar: DeltaGenerator) -> None:
    wanted = links.chosen_filter()
    with bar:
        stored = detector.pick_score(run)
    among = {name: wanted.mask(run, name, stored.detection.member) for name in wanted.datasets}
    with (row := pickers.toolbar()):
        point = detector.pick_threshold(stored)
    judged = point.verdicts(among)
    if lacking := [name for name in among if name not in judged]:
        raise UserError(f"There is no such score for {comma_list(lacking)}. Choose another.")
    if wanted.held_out:
        among = {name: mask & point.held_out(name) for name, mask in among.items()}
    lists = {
        "all": among,
        "flagged": _with_verdict(judged, among, True),
        "accepted": _with_verdict(judged, among, False),
    }
    titles = {
        key: f"{key.capitalize()} ({sum(int(mask.sum()) for mask in masks.values()):,})"
        for key, masks in lists.items()
    }
    with row:
        verdict = selection.switch("Show", "verdict", titles)
    pickers.note_gaps(run)
    st.subheader(text.plain(wanted.describe(run)), anchor=False)
    order: Order = "lowest" if run.datasets[wanted.datasets[0]].role == "ood" else "highest"
    reading = f"The {order} scores first. Those at or above {point.title} are flagged."
    _gallery(point, judged, lists[verdict], order, reading)


def _with_verdict(
    judged: Mapping[str, Verdicts], among: Mapping[str, Mask], flagged: bool
) -> dict[str, Mask]:
    return {name: mask & (judged[name].flagged == flagged) for name, mask in among.items()}


def _gallery(
    point: OperatingPoint,
    judged: Mapping[str, Verdicts],
    among: Mapping[str, Mask],
    order: Order,
    reading: str,
) -> None:
    found = samples.ranked(judged, order, among)
    gallery.show(
        point.run,
        point.stored.detection.series,
        found,
        text.plain(reading),
        (reading, len(found), *judged),
        is_flagged=lambda hit: judged[hit.dataset].flags(hit.sample),
        members=point.stored.detection.members,
    )


def _in_a_box(run: RunResults, bar: DeltaGenerator) -> None:
    with bar:
        x, y = pickers.pick_pair(run)
        others = run.named("ood", "shift", "calibration", having=(x, y))
        others = pickers.pick_datasets(others, 3, "Other", also=run.corrupted)
    datasets = run.named("id", having=(x, y)) + others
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
