"""A run's saved thresholds, and a preview of the one that `calibrate` would save."""

from weakref import WeakKeyDictionary

import streamlit as st

from app.components import database, output, pickers, selection, text
from store.analysis.calibration import Calibration, find_threshold, measure_threshold
from store.analysis.run_results import RunResults
from store.analysis.thresholds import (
    CalibrationSplit,
    DetectionScore,
    StoredScores,
    Threshold,
    calibrate_command,
    check_scored,
    default_split,
    saved_thresholds,
)
from store.errors import UserError
from store.records import Series
from store.stats.guarantee import FalseAlarmBound
from store.stats.metrics import Values
from store.wording import Flags, command, use_wording

_LAST: WeakKeyDictionary[RunResults, tuple[object, Calibration]] = WeakKeyDictionary()
_SAVED: WeakKeyDictionary[RunResults, list[Threshold]] = WeakKeyDictionary()


class CachedScores(StoredScores):
    """`StoredScores` that reads through the run's cache, which the rest of the page shares."""

    def scores(self, dataset: str) -> Values:
        check_scored(self.run, self.detection, dataset)
        found = self.run.values(self.detection.series, [dataset])
        return found[dataset] if found else super().scores(dataset)


def show(run: RunResults, series: Series) -> None:
    """Draw the section."""
    st.subheader("A threshold with a guarantee", anchor=False)
    with pickers.toolbar():
        alarm_bound = FalseAlarmBound(
            _pick_share("False alarms at most, %", "false_alarm", 5.0),
            _pick_share("Confidence, %", "confidence", 95.0),
        )
    try:
        _preview(run, DetectionScore(*series), alarm_bound)
    except UserError as error:
        st.caption(text.prose(str(error)))
    _saved(run)


def _pick_share(label: str, name: str, default: float) -> float:
    share = selection.number(name, default, 0.001, 99.999)
    st.number_input(
        label, 0.001, 99.999, step=1.0, format="%g", width=190, **selection.bound(name, share)
    )
    # Rounded, so that the command shows 0.07 and not 0.07000000000000001.
    return round(share / 100, 10)


def _calibrated(
    run: RunResults,
    detection: DetectionScore,
    alarm_bound: FalseAlarmBound,
    split: CalibrationSplit | None,
) -> Calibration:
    """Calibrate, caching the last result: moving the page's slider does not change it."""
    asked, last = (detection, alarm_bound, split), _LAST.get(run)
    if last is None or last[0] != asked:
        stored = CachedScores(run, detection)
        last = _LAST[run] = (
            asked,
            measure_threshold(stored, find_threshold(stored, alarm_bound, split)),
        )
    return last[1]


def _preview(run: RunResults, detection: DetectionScore, alarm_bound: FalseAlarmBound) -> None:
    split = default_split(run)
    found = _calibrated(run, detection, alarm_bound, split)
    threshold = found.threshold
    warnings = iter(found.warnings)
    if found.mismatch:
        st.warning(text.plain(next(warnings)))
    reading = f"Just above rank {threshold.rank:,} of {threshold.origin}."
    if split:
        reading += " The run has no calibration dataset; the row of id counts only the rest."
    output.titled_table(
        text.plain(f"Preview: {threshold.value!r} gives {threshold.alarm_bound}"),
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
    st.markdown("To save it:")
    with use_wording(Flags(database.path())):
        st.code(calibrate_command(run, detection, alarm_bound), "bash", wrap_lines=True)


def _saved(run: RunResults) -> None:
    if run not in _SAVED:
        _SAVED[run] = saved_thresholds(run.store, run.name)
    saved = _SAVED[run]
    if not saved:
        st.caption("This run has no saved thresholds yet.")
        return
    reading = "An imported run has no networks to export: apply these to your own scores."
    if run.record.has_networks:
        reading = f"`{command('export')}` makes a detector of any of these."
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
