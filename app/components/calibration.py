"""A run's saved thresholds, and a preview of the one that `calibrate` would save."""

from weakref import WeakKeyDictionary

import streamlit as st

from app.components import output, pickers, selection, text
from app.components.detector import CachedScores
from store.analysis.calibration import (
    Calibration,
    find_threshold,
    measure_threshold,
    recalibrate_command,
    replacement_note,
    saved_split,
)
from store.analysis.run_results import RunResults, series_title
from store.analysis.thresholds import (
    CalibrationSplit,
    StoredScores,
    Threshold,
    default_split,
    saved_threshold,
    thresholds_of,
)
from store.errors import UserError
from store.stats.guarantee import FalseAlarmBound, per_class_guarantee_text
from store.wording import Placeholder, command

_LAST: WeakKeyDictionary[RunResults, tuple[object, Calibration]] = WeakKeyDictionary()


def show(stored: StoredScores) -> None:
    """Draw the section. Its settings start as those of the score's saved threshold."""
    run, saved = stored.run, saved_threshold(stored)
    start = saved.alarm_bound if saved else FalseAlarmBound()
    st.subheader("A threshold with a guarantee", anchor=False)
    with pickers.toolbar():
        alarm_bound = FalseAlarmBound(
            _pick_share("False alarms at most, %", "false_alarm", start.false_alarm),
            _pick_share("Confidence, %", "confidence", start.confidence),
        )
        per_class = len(run.record.class_names) > 1 and selection.toggle(
            "One for each predicted class", "per_class", bool(saved and saved.per_class)
        )
    split = saved_split(run, saved) if saved else default_split(run)
    try:
        # In a one-member run, the threshold may be saved under the score's other name.
        own = CachedScores(run, saved.detection) if saved else stored
        found = _calibrated(own, alarm_bound, split, per_class)
    except UserError as error:
        st.caption(text.prose(str(error)))
    else:
        _preview(found)
        _next_step(run, found.threshold, saved)
    _saved(run)


def _pick_share(label: str, name: str, default: float) -> float:
    share = selection.number(name, min(max(100 * default, 0.001), 99.999), 0.001, 99.999, label)
    st.number_input(
        label, 0.001, 99.999, step=1.0, format="%g", width=190, **selection.bound(name, share)
    )
    # Rounded, so that the command shows 0.07 and not 0.07000000000000001.
    return round(share / 100, 10)


def _calibrated(
    stored: StoredScores,
    alarm_bound: FalseAlarmBound,
    split: CalibrationSplit | None,
    per_class: bool,
) -> Calibration:
    """Calibrate, caching the last result: moving the page's slider does not change it."""
    asked, last = (stored.detection, alarm_bound, split, per_class), _LAST.get(stored.run)
    if last is None or last[0] != asked:
        threshold = find_threshold(stored, alarm_bound, split, per_class)
        last = _LAST[stored.run] = asked, measure_threshold(stored, threshold)
    return last[1]


def _preview(found: Calibration) -> None:
    threshold = found.threshold
    warnings = iter(found.warnings)
    if found.mismatch:
        st.warning(text.plain(next(warnings)))
    title = f"Preview: {threshold.value!r} gives {threshold.alarm_bound}"
    reading = f"Just above rank {threshold.rank:,} of {threshold.origin}."
    if threshold.per_class:
        classes = zip(found.class_names, threshold.per_class, strict=True)
        sharing = [name for name, each in classes if each.rank is None]
        own = len(threshold.per_class) - len(sharing)
        title = f"Preview: a threshold for each class, from {threshold.origin}"
        reading = per_class_guarantee_text(threshold.alarm_bound, own, sharing)
    if threshold.split_seed is not None:
        reading += " The row of id counts only its other samples."
    output.titled_table(
        text.plain(title),
        text.plain(reading),
        "calibrated",
        {"Dataset": None, "Role": None, "Images": text.count, "Flagged": text.count}
        | dict.fromkeys(("Share", "95% from", "95% to"), text.percent),
        [(name, role, s.whole, s.part, s.rate, *s.interval) for name, role, s in found.rates],
    )
    for dataset, accepted, overall in found.errors:
        if accepted:
            errors = f"{text.percent(accepted.rate)}, against {text.percent(overall.rate)} on all"
            st.caption(text.plain(f"The error on the accepted images of {dataset} is {errors}."))
    for warning in warnings:
        st.caption(f":material/warning: {text.plain(warning)}")
    for note in found.notes:
        st.caption(text.plain(note))


def _next_step(run: RunResults, new: Threshold, old: Threshold | None) -> None:
    """Print the command that saves the previewed threshold, and say what it would replace."""
    replaces, in_use = old and replacement_note(old, new), thresholds_of(run)[-1:]
    if old and [old] == in_use and not replaces and old.alarm_bound == new.alarm_bound:
        st.markdown("This is the saved detector.")
        if run.record.has_networks:
            line = command("export", run.name, Placeholder("FOLDER"), **vars(old.detection))
            st.caption(text.prose(f"To ship it: `{line}`"))
        return
    st.markdown("To save it:")
    st.code(recalibrate_command(run, new), "bash", wrap_lines=True)
    if replaces:
        st.warning(text.plain(replaces), icon=":material/warning:")
    if in_use and [old] != in_use:
        other = series_title(run, in_use[0].detection.series)
        st.caption(text.plain(f"It then takes the place of {other} as the saved detector."))


def _saved(run: RunResults) -> None:
    saved = thresholds_of(run)
    if not saved:
        st.caption("This run has no saved thresholds yet.")
        return
    reading = "An imported run has no networks to export: apply these to your own scores."
    if run.record.has_networks:
        reading = "Each can be exported as a detector."
    reading += " The last is the saved detector, which the pages start from."
    if any(each.per_class for each in saved):
        reading += " Where each class has its own, in `class_thresholds`, this is the overall one."
    output.titled_table(
        "Saved thresholds",
        text.prose(reading),
        "saved",
        {"Score": None, "Of": None, "Set on": None, "Threshold": repr}
        | dict.fromkeys(("False alarms at most", "Confidence"), lambda v: f"{100 * v:.10g}%")
        | {"Per class": str, "Saved, UTC": str},
        [
            (
                run.labels.get(each.detection.score, each.detection.score),
                each.detection.owner,
                each.origin,
                each.value,
                each.alarm_bound.false_alarm,
                each.alarm_bound.confidence,
                "Yes" if each.per_class else "No",
                f"{each.created_at:%Y-%m-%d %H:%M}",
            )
            for each in saved
        ],
    )
