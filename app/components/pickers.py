"""Widgets that pages share: pickers for runs, scores, datasets, metrics, thresholds and boxes."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import output, selection
from app.components.database import open_run
from app.components.text import plain, prose
from store.analysis.requirements import missing_score_note, require_scores, unscored_members_warning
from store.analysis.run_results import RunResults, score_title
from store.analysis.samples import Box
from store.db.reader import Store
from store.display import METRICS
from store.figures import joint
from store.figures.chart import Chart
from store.records import ID, Series
from store.stats import decisions
from store.stats.histograms import can_log, prefers_log_axis
from store.stats.metrics import Values

_LAST = "threshold.last"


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
    require_scores(run)
    default = default and run.shown_as(default)
    score = selection.one(label, name, score_options(run, name), default, pin=True, width=250)
    if not run.members(score):
        return Series(score)
    owners = {"ensemble": "Ensemble"} if run.of_ensemble(score) else {}
    owners |= {str(member): str(member) for member in run.members(score)}
    key = "member" if name == "score" else f"{name}_member"
    owner = selection.one("Member", key, owners, width=100)
    return Series(score, None if owner == "ensemble" else int(owner))


def pick_members(runs: Sequence[RunResults], scores: Sequence[str]) -> list[int]:
    """Let the user pick members, if these scores have any. The default is the first."""
    numbers = sorted({m for run in runs for score in scores for m in run.members(score)})
    if not numbers:
        return []
    names = {str(member): str(member) for member in numbers}
    return list(map(int, selection.several("Members", "member", names, list(names)[:1], width=180)))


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
    """Warn if the results shown cover fewer members or datasets than the run has."""
    if warning := unscored_members_warning(run):
        st.warning(prose(warning))
    for each in dict.fromkeys(series):
        if note := missing_score_note(run, each, run.named()):
            st.caption(plain(note))


def advise(message: str) -> None:
    """Show an info box that explains why part of the page is missing."""
    st.info(prose(message), icon=":material/info:")


def pick_threshold(
    run: RunResults, series: Series, values: Mapping[str, Values], ood: Sequence[str]
) -> float:
    """Let the user set a threshold by ID acceptance, by pooled OOD recall, or by value."""
    ways = {"acceptance": "ID acceptance"} if ID in values else {}
    ways |= {"recall": "OOD recall"} if ood else {}
    way = selection.switch("Set the threshold by", "by", ways | {"value": "Value"})
    owner = [run.name, series.score, str(series.member or "ensemble")]
    if way == "acceptance":
        threshold = decisions.threshold_accepting(
            values[ID], _share("ID images to accept", "accept")
        )
    elif way == "recall":
        pool = np.concatenate([values[name] for name in ood])
        threshold = decisions.threshold_flagging(pool, _share("OOD images to flag", "recall"))
    else:
        threshold = _typed(owner, next(iter(values.values())))
    if way != "value":
        selection.keep("threshold")
        selection.keep("threshold_of")
    st.session_state[_LAST] = owner, threshold
    return threshold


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


def _share(label: str, name: str) -> float:
    share = selection.number(name, 95.0, 0, 100)
    with st.container(width="stretch", key=f"slider-{name}"):
        st.slider(label, 0.0, 100.0, step=0.1, format="%g%%", **selection.bound(name, share, _tidy))
    return share


def _tidy(share: float) -> str:
    """Round away the slider's floating-point error: 95.00000001% would be one more image."""
    return f"{round(share, 6):g}"


def _typed(owner: list[str], reference: Values) -> float:
    """Show a text field for the threshold. Its value resets when the run or score changes."""
    last_owner, start = st.session_state.get(_LAST, (None, 0.0))
    if last_owner != owner:
        start = decisions.threshold_accepting(reference, 95)
    if selection.get("threshold_of") not in ([], owner):
        selection.keep("threshold")
    threshold = selection.number("threshold", math.nan, -1e300, 1e300)
    if math.isnan(threshold):
        if selection.get("threshold"):
            st.toast("The threshold must be a number, such as 0.25 or 1e-6.")
        threshold = start
    selection.keep("threshold", repr(threshold))
    selection.keep("threshold_of", *owner)
    # As text, since a number field would round it, and the last digits decide ties.
    label = "Flag scores at or above"
    st.text_input(label, width=240, **selection.bound("threshold", repr(threshold)))
    return threshold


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
