"""Where a detector fails: its metrics and alarms by class, or by a key of the metadata."""

import streamlit as st
from streamlit.delta_generator import DeltaGenerator

from app.components import detector, links, output, pickers, selection, text
from store.analysis import slices
from store.analysis.filters import slice_filter
from store.analysis.requirements import require_scores
from store.analysis.run_results import RunResults
from store.analysis.thresholds import detection_in_use
from store.figures.alarms import slice_chart
from store.records import CLASS
from store.stats.decisions import Proportion

_MOST_ROWS = 300


def show(run: RunResults, bar: DeltaGenerator) -> None:
    """Draw this tab of the Reliability page, with its pickers in `bar`."""
    require_scores(run)
    with bar:
        stored = detector.pick_score(run, detection_in_use(run).score)
        keys = {key: key for key in slices.usable_keys(run) or [CLASS]}
        key = selection.one("Split by", "key", keys)
    with pickers.toolbar():
        point = detector.pick_threshold(stored)
    pickers.note_gaps(run, stored.detection.series)
    found = slices.split_by(stored, key, point.threshold)
    st.caption(text.plain(found.threshold))
    output.chart(slice_chart(run, found), "slices")
    shown = slices.worst_slices(found.slices, _MOST_ROWS)
    cut = f" The download has all {len(found.slices):,}." if shown != found.slices else ""
    output.section(
        "The slices, worst first",
        "Click one to see its images. The intervals are 95% ones. An ID slice's AUROC is its mean "
        "against each OOD set, and an OOD slice's is against all of ID. The worst of many small "
        "slices looks worse than it is." + cut,
        "slice-metrics",
        slices.HEADER,
        lambda: map(slices.slice_row, found.slices),
    )
    link = links.to_images()
    rows = [
        (name, link(value, slice_filter(key, name, value)), flagged.whole, flagged, auroc, wrong)
        for name, _, value, flagged, auroc, wrong in shown
    ]
    output.table(
        "slice-metrics",
        {"Dataset": None, "Slice": None, "Images": text.count}
        | {"Flagged": _share, "AUROC": lambda each: _estimate(*each), "Error": _share},
        rows,
        height=520,
    )


def _share(share: Proportion) -> str:
    return _estimate(share.rate, *share.interval)


def _estimate(value: float, low: float | None, high: float | None) -> str:
    interval = "" if low is None or high is None else f" [{100 * low:.1f}, {100 * high:.1f}]"
    return text.percent(value, 1) + interval
