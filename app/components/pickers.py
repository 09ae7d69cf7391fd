"""Widgets that pages share: pickers for runs, scores, datasets, metrics and boxes."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Literal

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import output, selection
from app.components.database import open_run
from app.components.text import plain, prose
from store.analysis.requirements import missing_score_note, require_scores, unscored_members_warning
from store.analysis.run_results import RunResults, score_title
from store.analysis.samples import Box
from store.analysis.thresholds import DetectionScore, thresholds_of
from store.db.reader import Store
from store.display import METRICS
from store.figures import joint
from store.figures.chart import Chart
from store.records import Series
from store.stats.histograms import can_log, prefers_log_axis
from store.stats.metrics import Values


def toolbar() -> DeltaGenerator:
    """A row for pickers, which wraps on a narrow screen."""
    return st.container(horizontal=True, vertical_alignment="bottom")


def pick_run(store: Store) -> RunResults:
    """Let the user pick a run. The default is the oldest."""
    names = {name: name for name in store.run_names()}
    return open_run(store, selection.one("Run", "run", names, pin=True, width=170))


def pick_runs(store: Store) -> list[RunResults]:
    """Let the user pick one or more runs. Other pages show the first of them."""
    names = {name: name for name in store.run_names()}
    chosen = selection.several("Runs", "run", names, list(names)[:1], pin=True, width=240)
    return [open_run(store, name) for name in chosen]


def score_options(run: RunResults, name: str = "score") -> dict[str, str]:
    """Return the labels of a run's scores, best first. Duplicates appear only if selected."""
    return {
        score: score_title(run, score)
        for score in run.ranked_scores
        if score not in run.repeats or score in selection.get(name)
    }


def pick_series(
    run: RunResults, label: str = "Score", name: str = "score", default: str | None = None
) -> Series:
    """Let the user pick a score, and a member if it is a member score."""
    return pick_detection(run, label, name, default).series


def pick_detection(
    run: RunResults,
    label: str = "Score",
    name: str = "score",
    default: str | None = None,
    *,
    subsets: bool = False,
) -> DetectionScore:
    """Let the user pick a score and its members. With `subsets`, saved subsets are offered too.

    The main score starts as the saved detector's, or else as `default`, or else as the best.
    """
    require_scores(run)
    saved = [each.detection for each in thresholds_of(run) if name == "score"]
    default = saved[-1].score if saved else default
    options = score_options(run, name)
    score = selection.one(label, name, options, default and run.shown_as(default), width=250)
    own = [each for each in saved if each.score == score]
    choices = [DetectionScore(score)] if run.of_ensemble(score) else []
    choices += [DetectionScore(score, member) for member in run.members(score)]
    choices += [each for each in own if each.members and subsets]
    owners = {owner_key(each): each for each in choices}
    key = "member" if name == "score" else f"{name}_member"
    if list(owners) == ["ensemble"]:
        selection.show(key, "ensemble")
        return choices[0]
    titles = {each: each.replace(",", ", ").capitalize() for each in owners}
    start = owner_key(own[-1]) if own else None
    return owners[selection.one("Member", key, titles, start, width=100)]


def owner_key(detection: DetectionScore) -> str:
    """Return a score's members as the URL has them: "2", "1,3" or "ensemble"."""
    return ",".join(map(str, detection.members or ())) or str(detection.member or "ensemble")


def pick_members(runs: Sequence[RunResults], scores: Sequence[str]) -> list[int]:
    """Let the user pick members, if these scores have any. The default is the saved one, or 1."""
    numbers = sorted({m for run in runs for score in scores for m in run.members(score)})
    if not numbers:
        return []
    names = {str(member): str(member) for member in numbers}
    saved = [each.detection for each in thresholds_of(runs[0])[-1:]]
    first = next((each.member for each in saved if each.member in numbers), numbers[0])
    return list(map(int, selection.several("Members", "member", names, [str(first)], width=180)))


def pick_pair(run: RunResults) -> tuple[Series, Series]:
    """Let the user pick two scores to plot. The default is Xia & Bouganis's Figure 2."""
    x = pick_series(run, "Across", "x", joint.FIGURE_2[0].score)
    return x, pick_series(run, "Up", "y", joint.default_y(run, x.score))


def pick_datasets(
    names: Sequence[str],
    most: int | None = None,
    label: str = "OOD",
    width: int | None = None,
    also: Iterable[str] = (),
) -> list[str]:
    """Let the user pick among `names` and `also`. The default is the first `most` of `names`."""
    default, names = names[:most], [*names, *also]
    if not names:
        return []
    hint = "All" if len(default) == len(names) else f"The first {len(default)} of {len(names)}"
    options = {name: name for name in names}
    hint = hint if default else "None"
    return selection.several(
        f"{label} datasets", "dataset", options, default, placeholder=hint, width=width
    )


def pick_positive() -> Literal["id", "ood"]:
    """Let the user pick the positive class, which decides the FPR@95 convention."""
    options = {"id": "ID positive", "ood": "OOD positive"}
    return "id" if selection.switch("FPR convention", "positive", options) == "id" else "ood"


def pick_fpr() -> str:
    """Let the user pick the FPR@95 convention, and return that metric's name."""
    return f"fpr95_{pick_positive()}_pos"


def pick_metric() -> str:
    """Let the user pick a metric and the FPR@95 convention, and return the metric's name."""
    options = {"auroc": "AUROC", "fpr95": "FPR@95", "aupr_in": "AUPR in", "aupr_out": "AUPR out"}
    metric, fpr = selection.switch("Metric", "metric", options), pick_fpr()
    return metric if metric in METRICS else fpr


def pick_log(values: Collection[Values]) -> bool:
    """Let the user toggle a log score axis. It starts on if a linear axis would be crowded."""
    possible = can_log(values)
    default = possible and prefers_log_axis(values)
    return selection.toggle("Log score axis", "log_score", default, disabled=not possible)


def note_gaps(run: RunResults, *series: Series) -> None:
    """Warn if the results shown cover fewer members, datasets or files than the run has."""
    if warning := unscored_members_warning(run):
        st.warning(prose(warning))
    if run.skipped_note:
        st.caption(prose(run.skipped_note))
    for each in dict.fromkeys(series):
        if note := missing_score_note(run, each, run.named()):
            st.caption(plain(note))


def advise(message: str) -> None:
    """Show an info box that explains why part of the page is missing."""
    st.info(prose(message), icon=":material/info:")


def pick_box(
    name: str, plane: Sequence[str], draw: Callable[[Box | None, Box | None], Chart]
) -> Box | None:
    """Draw a chart on which the user can drag a box, and return the box.

    `draw(box, view)` builds the chart. The box is cleared when `plane`, which identifies the axes,
    changes.
    """
    zoom, owner = f"{name}_zoom", f"{name}_of"
    if selection.get(owner) not in ([], list(plane)):
        for each in (name, zoom, owner):
            selection.keep(each)
    box, view = _selected_box(name), _selected_box(zoom)
    # Plotly keeps its own selection, and only a new widget key clears it.
    version = f"-{hash((box or (), view or ()))}"

    def record() -> None:
        for drawn in st.session_state[f"chart-{name}{version}"]["selection"]["box"][-1:]:
            selection.put(name, *sorted(drawn["x"]), *sorted(drawn["y"]))
            selection.put(owner, *plane)

    def zoom_in() -> None:
        selection.put(zoom, *selection.get(name))
        selection.put(name)

    options = {"on_select": record, "selection_mode": "box", "config": {"displayModeBar": False}}
    output.chart(_fixed(draw(box, view), view), name, version=version, **options)
    with toolbar():
        has_area = box is not None and box.left < box.right and box.bottom < box.top
        st.button("Clear the box", disabled=not box, on_click=selection.put, args=(name,))
        st.button("Zoom to the box", disabled=not has_area, on_click=zoom_in)
        st.button("Zoom out", disabled=not view, on_click=selection.put, args=(zoom,))
    return box


def _fixed(chart: Chart, view: Box | None) -> Chart:
    """Disable legend clicks and Plotly's zoom, since the server is not told about either."""
    layout = dict(chart.drawing["layout"])
    layout["legend"] = layout["legend"] | {"itemclick": False, "itemdoubleclick": False}
    for axis, ends in (("xaxis", slice(0, 2)), ("yaxis", slice(2, 4))):
        layout[axis] = layout[axis] | {"fixedrange": True} | ({"range": view[ends]} if view else {})
    return replace(chart, drawing=chart.drawing | {"layout": layout})


def _selected_box(name: str) -> Box | None:
    try:
        box = Box(*map(float, selection.get(name)))
    except (TypeError, ValueError):
        return None
    return box if all(map(math.isfinite, box)) else None
