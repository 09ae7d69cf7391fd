"""Pickers for a score and its threshold, which start from the run's saved detector."""

import math
from collections.abc import Sequence
from html import escape

import numpy as np
import streamlit as st

from app.components import links, pickers, selection
from store.analysis.operating_point import OperatingPoint
from store.analysis.run_results import RunResults, series_title
from store.analysis.thresholds import (
    StoredScores,
    Threshold,
    check_scored,
    saved_threshold,
    thresholds_of,
)
from store.records import ID
from store.stats import decisions
from store.stats.metrics import Values

_LAST = "threshold.last"
_WAYS = {"saved": "Saved", "acceptance": "ID acceptance", "recall": "OOD recall", "value": "Value"}


class CachedScores(StoredScores):
    """`StoredScores` that reads through the run's cache, which the rest of the page shares."""

    def scores(self, dataset: str) -> Values:
        check_scored(self.run, self.detection, dataset)
        series = self.detection.series
        found = None if self.detection.members else self.run.values(series, [dataset])
        return found[dataset] if found else super().scores(dataset)


def pick_score(run: RunResults, default: str | None = None) -> CachedScores:
    """Let the user pick the score to threshold. Saved subsets of the members are offered too."""
    return CachedScores(run, pickers.pick_detection(run, default=default, subsets=True))


def pick_threshold(stored: StoredScores, ood: Sequence[str] = ()) -> OperatingPoint:
    """Let the user keep the saved threshold, or set one by ID acceptance, OOD recall or value."""
    run, detection, saved = stored.run, stored.detection, saved_threshold(stored)
    possible = {"saved": saved, "acceptance": run.has(ID, detection.series), "recall": ood}
    ways = {way: title for way, title in _WAYS.items() if possible.get(way, True)}
    default = "acceptance" if selection.get("accept") else None
    way = selection.switch("Set the threshold by", "by", ways, default, elsewhere=_WAYS)
    threshold: Threshold | float
    if saved and way == "saved":
        threshold = saved
    elif way == "acceptance":
        share = _share("ID images to accept", "accept")
        threshold = decisions.threshold_accepting(stored.values([ID])[ID], share)
    elif way == "recall":
        pool = np.concatenate(list(stored.values(ood).values()))
        threshold = decisions.threshold_flagging(pool, _share("OOD images to flag", "recall"))
    else:
        threshold = _typed(stored)
    if way != "value":
        selection.keep("threshold")
        selection.keep("threshold_of")
    value = threshold.value if isinstance(threshold, Threshold) else threshold
    st.session_state[_LAST] = _identity(stored), value
    if way == "recall":
        show_value(stored, value)  # the pooled datasets may differ where a link leads
    return OperatingPoint(stored, threshold)


def show_value(stored: StoredScores, threshold: float) -> None:
    """Record a threshold that this page has computed, so that its links carry the number."""
    selection.show("by", "value")
    selection.show("threshold", repr(threshold))
    selection.show("threshold_of", *_identity(stored))


def status(run: RunResults) -> str:
    """Return HTML that says whether the page has shown the saved detector, if the run has one."""
    shown = selection.shown()
    if "score" not in shown or not thresholds_of(run):
        return ""
    saved = thresholds_of(run)[-1].detection
    name = series_title(run, saved.series) + (f" of {saved.owner}" if saved.members else "")
    owners = shown.get("member", []) if saved.member or len(shown["score"]) == 1 else []
    has_score = run.shown_as(saved.score) in map(run.shown_as, shown["score"])
    has_owner = bool(run.repeats) or pickers.owner_key(saved) in (owners or ["ensemble"])
    if has_score and has_owner and shown.get("by", ["saved"]) == ["saved"]:
        return f'<div class="ood-status">Saved detector: {escape(name)}</div>'
    what = "threshold of" if has_score and has_owner else "detector, which is"
    back = links.to_page("Show it", "", without=links.DETECTOR).html()
    back = back if any(map(selection.get, links.DETECTOR)) else ""
    return f'<div class="ood-status other">Not the saved {what} {escape(name)}. {back}</div>'


def _identity(stored: StoredScores) -> list[str]:
    return [stored.run.name, stored.detection.score, pickers.owner_key(stored.detection)]


def _share(label: str, name: str) -> float:
    share = selection.number(name, 95.0, 0, 100, label)
    with st.container(width="stretch", key=f"slider-{name}"):
        st.slider(label, 0.0, 100.0, step=0.1, format="%g%%", **selection.bound(name, share, _tidy))
    return share


def _tidy(share: float) -> str:
    """Round away the slider's floating-point error: 95.00000001% would be one more image."""
    return f"{round(share, 6):g}"


def _typed(stored: StoredScores) -> float:
    """Show a text field for the threshold. Its value resets when the run or score changes."""
    run, owner = stored.run, _identity(stored)
    if selection.get("threshold_of") not in ([], owner):
        selection.keep("threshold")
    threshold = selection.number("threshold", math.nan, -1e300, 1e300)
    if math.isnan(threshold):
        if selection.get("threshold"):
            st.toast("The threshold must be a number, such as 0.25 or 1e-6.")
        last_owner, threshold = st.session_state.get(_LAST, (None, 0.0))
        if last_owner != owner:
            first, *_ = stored.values(run.named() or run.corrupted).values()
            threshold = decisions.threshold_accepting(first, 95)
    selection.keep("threshold", repr(threshold))
    selection.keep("threshold_of", *owner)
    # As text, since a number field would round it, and the last digits decide ties.
    label = "Flag scores at or above"
    st.text_input(label, width=240, **selection.bound("threshold", repr(threshold)))
    return threshold
