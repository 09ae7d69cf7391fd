"""Setting a threshold: by the share of ID accepted, by the share of OOD flagged, or by value."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import streamlit as st

from app.components import selection
from store.analysis.run_results import RunResults
from store.records import ID, Series
from store.stats import decisions
from store.stats.metrics import Values

_LAST = "threshold.last"


def pick_threshold(
    run: RunResults, series: Series, values: Mapping[str, Values], ood: Sequence[str]
) -> float:
    """The threshold for a series. Recall is of the `ood` among `values`, pooled."""
    ways = {"acceptance": "ID acceptance"} if ID in values else {}
    ways |= {"recall": "OOD recall"} if ood else {}
    way = selection.switch("Set the threshold by", "by", ways | {"value": "Value"})
    owner = [run.name, series.score, str(series.member or "ensemble")]
    if way == "acceptance":
        threshold = decisions.accepting(values[ID], _share("ID images to accept", "accept"))
    elif way == "recall":
        pool = np.concatenate([values[name] for name in ood])
        threshold = decisions.flagging(pool, _share("OOD images to flag", "recall"))
    else:
        threshold = _typed(owner, next(iter(values.values())))
    if way != "value":
        selection.keep("threshold")
        selection.keep("threshold_of")
    st.session_state[_LAST] = owner, threshold
    return threshold


def _share(label: str, name: str) -> float:
    share = selection.number(name, 95.0, 0, 100)
    with st.container(width="stretch", key=f"slider-{name}"):
        st.slider(label, 0.0, 100.0, step=0.1, format="%g%%", **selection.bound(name, share, _tidy))
    return share


def _tidy(share: float) -> str:
    """The slider's steps add up with rounding errors, and 95.00000001% is one more image."""
    return f"{round(share, 6):g}"


def _typed(owner: list[str], reference: Values) -> float:
    """A value means something only for the score that it was typed for."""
    last_owner, start = st.session_state.get(_LAST, (None, 0.0))
    if last_owner != owner:
        start = decisions.accepting(reference, 95)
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
