"""New batches: whether they have drifted or raise too many alarms, and their strangest images."""

import math
from collections.abc import Mapping
from weakref import WeakKeyDictionary

import streamlit as st

from app.components import detector, gallery, links, output, pickers, selection, text
from store.analysis import drift, samples, unlabelled
from store.analysis.calibration import recalibrate_command
from store.analysis.drift import Drift
from store.analysis.filters import SampleFilter
from store.analysis.operating_point import OperatingPoint
from store.analysis.run_results import RunResults, series_title
from store.analysis.thresholds import DetectionScore, StoredScores, Threshold, detection_in_use
from store.analysis.unlabelled import BatchAlarms
from store.db.files import DamagedFileError
from store.db.reader import Store
from store.errors import UserError, plural
from store.figures.alarms import batch_chart
from store.stats.two_sample import LEVEL
from store.wording import command

_DRIFT: WeakKeyDictionary[RunResults, dict[str, Drift]] = WeakKeyDictionary()


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        run = pickers.pick_run(store)
        names = unlabelled.unlabelled_sets(run)
        batch = selection.one("Batch", "batch", {name: name for name in names}, names[-1])
        stored = detector.pick_score(run, detection_in_use(run).score)
    pickers.note_gaps(run)
    top = st.container()
    threshold, alarms = _alarms(stored)
    drifts = _drifts(run)
    with top:
        _headlines(threshold, alarms.get(batch), drifts.get(batch))
        if batch in drifts:
            _findings(run, drifts[batch])
    _table(run, names, alarms, drifts)
    if threshold and len(names) > 1:
        output.chart(batch_chart(run, threshold, list(alarms.values())), "batches")
    _images(OperatingPoint(stored, threshold or math.inf), batch)


def _alarms(stored: StoredScores) -> tuple[Threshold | None, dict[str, BatchAlarms]]:
    """Count each batch's alarms, and say at which threshold, or why there is none."""
    try:
        threshold, is_saved = unlabelled.threshold_in_use(stored)
        found = unlabelled.batch_alarms(stored, threshold)
    except UserError as error:
        pickers.advise(f"No alarms are counted. {error}")
        return None, {}
    if is_saved:
        selection.show("by", "saved")
        st.caption(text.plain(OperatingPoint(stored, threshold).describe()))
    else:
        detector.show_value(stored, threshold.value)
        st.caption(
            text.prose(
                f"This threshold was set on {threshold.origin}, for {threshold.alarm_bound}. It is "
                f"not saved: `{recalibrate_command(stored.run, threshold)}`."
            )
        )
    return threshold, {each.dataset: each for each in found}


def _drifts(run: RunResults) -> dict[str, Drift]:
    """Test every batch as `drift` does by default, once for each version of the store."""
    if run not in _DRIFT:
        stored = detector.CachedScores(run, DetectionScore(*detection_in_use(run).series))
        try:
            with st.spinner("Testing each batch for drift"):
                old = drift.observe(stored, drift.reference_dataset(run))
                _DRIFT[run] = {
                    name: drift.compare_sets(
                        name, old, drift.observe(stored, name), run.record.class_names
                    )
                    for name in run.named("unlabelled")
                }
        except UserError as error:
            cause = error.of_run(run.name) if isinstance(error, DamagedFileError) else error
            pickers.advise(f"Drift is not tested. {cause}")
    return _DRIFT.get(run, {})


def _headlines(
    threshold: Threshold | None, alarms: BatchAlarms | None, tested: Drift | None
) -> None:
    tiles = []
    if tested:
        verdict = "Drifted" if tested.moved else "No drift"
        tiles.append(("Drift", verdict, f"p = {text.p_value(tested.p_value)}"))
    if threshold and alarms:
        _, seen, expected, p_value = alarms
        verdict = f"{'More' if alarms.excess else 'No more'} than expected"
        tiles += [
            ("Alarms seen", text.count(seen.part), f"{text.percent(seen.rate)} of {seen.whole:,}"),
            ("Alarms expected", f"{expected:,.1f}", "at most, if all of the images were ID"),
            ("Number of alarms", verdict, f"p = {text.p_value(p_value)}"),
            ("Threshold", "Per class" if threshold.per_class else repr(threshold.value), ""),
        ]
    output.tiles(*tiles)


def _findings(run: RunResults, tested: Drift) -> None:
    if not tested.moved:
        if warning := drift.few_images_warning(run, tested.dataset):
            st.caption(text.plain(warning))
        return
    st.warning(text.plain(tested.finding), icon=":material/warning:")
    with st.expander("What to do about drift"):
        for line in drift.drift_advice(run):
            if line.startswith(" "):
                st.code(line.strip(), "bash", wrap_lines=True)
            else:
                st.markdown(text.prose(line))


def _table(
    run: RunResults,
    names: list[str],
    alarms: Mapping[str, BatchAlarms],
    drifts: Mapping[str, Drift],
) -> None:
    has_classes = run.record.has_classifier
    tests = [test for test in drift.TESTS if test != "classes" or has_classes]
    link, rows = links.to_images(), []
    for name in names:
        counted, tested = alarms.get(name), drifts.get(name)
        row: list[object] = [link(name, SampleFilter((name,))), run.counts[name].counted]
        row += [counted.flagged.part, counted.p_value] if counted else [None, None]
        row.append(tested and ("Drifted" if tested.moved else "No drift"))
        row += [tested and tested.p_values.get(test) for test in tests]
        row.append(tested and ("; ".join(tested.moved.values()) or None))
        if tested and (index := tested.grown_class) is not None:
            row.append(link(run.class_name(index), SampleFilter((name,), class_index=index)))
        elif has_classes:
            row.append(None)
        rows.append(row)
    reading = "A batch can drift and raise no alarms. Click one to see its images."
    if drifts:
        reading += (
            f" As in `{command('drift', run.name)}`, each is tested against "
            f"{drift.reference_dataset(run)}, with the score "
            f"{series_title(run, detection_in_use(run).series)}. Drift is a p-value below "
            f"{LEVEL}, after Holm's correction."
        )
    output.titled_table(
        "Every batch",
        text.prose(reading),
        "drift",
        {"Batch": None, "Images": text.count, "Flagged": text.count, "p, alarms": text.p_value}
        | {"Drift": None}
        | {f"p, {test}": text.p_value for test in tests}
        | {"What moved": None}
        | ({"Class that grew": None} if has_classes else {}),
        rows,
        height=400,
    )


def _images(point: OperatingPoint, batch: str) -> None:
    run, series, judged = point.run, point.stored.detection.series, point.verdicts([batch])
    flagged = samples.ranked(judged, "highest", {n: each.flagged for n, each in judged.items()})
    if point.value != math.inf:
        title, reading = plural(len(flagged), "flagged file"), "Mark them on the Review page."
        gallery.download(run, series, flagged, title, reading, "flagged")
    gallery.show(
        run,
        series,
        samples.ranked(judged, "highest"),
        f"Of {text.plain(batch)}, the strangest first, each above its nearest training images.",
        batch,
        is_flagged=lambda hit: judged[batch].flags(hit.sample),
        members=point.stored.detection.members,
    )
