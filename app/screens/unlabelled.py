"""The most OOD-looking unlabelled images, and whether there are more alarms than expected."""

import streamlit as st

from app.components import gallery, output, pickers, selection, text
from app.components.calibration import CachedScores
from store.analysis import samples, unlabelled
from store.analysis.calibration import verdicts
from store.analysis.thresholds import DetectionScore, calibrate_command
from store.db.reader import Store
from store.errors import plural
from store.figures.alarms import batch_chart
from store.stats.decisions import EXCESS_LEVEL
from store.wording import command


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        run = pickers.pick_run(store)
        names = unlabelled.unlabelled_sets(run)
        batch = selection.one("Batch", "batch", {name: name for name in names}, names[-1])
        series = pickers.pick_series(run, default=unlabelled.series_in_use(run).score)
    pickers.note_gaps(run)
    stored = CachedScores(run, DetectionScore(*series))
    threshold, is_saved = unlabelled.threshold_in_use(stored)
    batches = unlabelled.batch_alarms(stored, threshold)
    _, seen, expected, p_value = batches[names.index(batch)]
    excess = "More" if p_value < EXCESS_LEVEL else "No more"
    output.tiles(
        ("Alarms seen", text.count(seen.part), f"{text.percent(seen.rate)} of {seen.whole:,}"),
        ("Alarms expected", f"{expected:,.1f}", "at most, if all of the images were ID"),
        ("Verdict", f"{excess} than expected", f"p = {max(p_value, 1e-99):.2g}"),
        ("Threshold", "Per class" if threshold.per_class else repr(threshold.value), ""),
    )
    saving = (
        f"It is not saved: `{calibrate_command(run, stored.detection, threshold.alarm_bound)}`."
    )
    st.caption(
        text.prose(
            f"The threshold was set on {threshold.origin}, for {threshold.alarm_bound}. "
            f"{'' if is_saved else saving} `{command('drift', run.name)}` also finds changes "
            "that raise no alarms."
        )
    )
    if len(batches) > 1:
        output.chart(batch_chart(run, threshold, batches), "batches")
    judged = verdicts(stored, threshold, batch)
    values = {batch: judged.scores}
    flagged = samples.highest_flagged(values, judged.thresholds)
    title = plural(len(flagged), "flagged file")
    gallery.download(
        run, series, flagged, title, "Highest score first. Mark them on the Review page.", "flagged"
    )
    gallery.show(
        run,
        series,
        samples.highest(values),
        "The strangest first, each above its nearest training images.",
        batch,
        is_flagged=lambda hit: judged.flags(hit.sample),
    )
