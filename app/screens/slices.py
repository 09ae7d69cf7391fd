"""Where a detector fails: its metrics and alarms by class, or by a key of the metadata."""

import streamlit as st

from app.components import output, pickers, selection, text
from app.components.calibration import CachedScores
from store.analysis import slices
from store.analysis.thresholds import DetectionScore
from store.db.reader import Store
from store.figures.alarms import slice_chart
from store.stats.decisions import Proportion

_MOST_ROWS = 300


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        run = pickers.pick_run(store)
        series = pickers.pick_series(run)
        key = selection.one("Split by", "key", {key: key for key in slices.slice_keys(run)})
    pickers.note_gaps(run, series)
    found = slices.split_by(CachedScores(run, DetectionScore(*series)), key)
    st.caption(text.plain(found.threshold))
    output.chart(slice_chart(run, found), "slices")
    shown = slices.worst_slices(found.slices, _MOST_ROWS)
    cut = f" The download has all {len(found.slices):,}." if shown != found.slices else ""
    output.section(
        "The slices, worst first",
        "With 95% intervals. An ID slice's AUROC is its mean against each OOD set, and an OOD "
        "slice's is against all of ID. The worst of many small slices looks worse than it is."
        + cut,
        "slice-metrics",
        slices.HEADER,
        lambda: map(slices.slice_row, found.slices),
    )
    output.table(
        "slice-metrics",
        {"Dataset": None, "Slice": None, "Images": text.count}
        | {"Flagged": _share, "AUROC": lambda each: _estimate(*each), "Error": _share},
        [(e.dataset, e.value, e.flagged.whole, e.flagged, e.auroc, e.wrong) for e in shown],
        height=520,
    )


def _share(share: Proportion) -> str:
    return _estimate(share.rate, *share.interval)


def _estimate(value: float, low: float | None, high: float | None) -> str:
    interval = "" if low is None or high is None else f" [{100 * low:.1f}, {100 * high:.1f}]"
    return text.percent(value, 1) + interval
