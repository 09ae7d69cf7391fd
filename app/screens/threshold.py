"""What a threshold does: to each dataset, to each class, and to the classifier's error."""

from collections.abc import Mapping, Sequence

import streamlit as st

from app.components import calibration, detector, links, output, pickers, selection, text
from store.analysis.filters import SampleFilter
from store.analysis.operating_point import OperatingPoint
from store.analysis.reliability import IdPredictions
from store.analysis.requirements import missing_data_message
from store.analysis.thresholds import Threshold
from store.db.reader import Store
from store.errors import UserError
from store.figures.curves import risk_coverage
from store.figures.distributions import Histograms
from store.records import ID
from store.stats import decisions
from store.stats.decisions import Classes, Proportion

_Tile = tuple[str, str, str]
_COUNTS: dict[str, output.Formatter | None] = {
    "Images": text.count,
    "Flagged": text.count,
    "Share": text.percent,
    "95% from": text.percent,
    "95% to": text.percent,
}


def show(store: Store) -> None:
    """Draw the page."""
    with pickers.toolbar():
        run = pickers.pick_run(store)
        stored = detector.CachedScores(run, pickers.pick_detection(run))
        series = stored.detection.series
        ood = pickers.pick_datasets(run.named("ood", having=[series]))
        prevalence = _pick_prevalence()
    values = run.values(series, run.named() or run.corrupted)
    with pickers.toolbar():
        point = detector.pick_threshold(stored, ood)
        log = pickers.pick_log(values.values())
    pickers.note_gaps(run, series)

    flagged = {name: point.flagged(name) for name in values}
    on_id = IdPredictions(run, series) if ID in values else None
    output.tiles(*_headlines(point, flagged, ood, prevalence), *_errors(point, on_id))
    if isinstance(point.threshold, Threshold):
        st.caption(text.plain(point.describe()))
    else:
        st.caption(
            "Results are optimistic for a threshold tuned on these images. The end of this page "
            "sets one that holds on new data."
        )
    for role, present in ((ID, ID in values), ("ood", bool(ood))):
        if not present:
            lack = f"has no {role.upper()} dataset with this score"
            pickers.advise(missing_data_message(run, lack, role))

    left, right = st.columns(2, gap="large")
    with left:
        shown = [name for name in values if name == ID or name in ood] or list(values)
        histograms = Histograms(run, series, shown, log, bins=60)
        output.chart(histograms.overlaid(threshold=point.value), "histogram")
    with right:
        _by_dataset(point, flagged)
    if on_id and run.record.has_classifier:
        left, right = st.columns(2, gap="large")
        with left:
            try:
                risk = risk_coverage(run, series, on_id.selective(), ood, prevalence, point.value)
                output.chart(risk, "risk")
            except UserError as error:
                pickers.advise(str(error))
        if (classes := on_id.class_or_prediction) is not None:
            with right:
                _by_class(point, on_id, classes)
    calibration.show(stored)


def _pick_prevalence() -> float:
    share = selection.number("prevalence", 10.0, 0, 100, "OOD prevalence")
    st.number_input(
        "OOD prevalence, %",
        0.0,
        100.0,
        step=1.0,
        format="%g",
        width=160,
        help="The share of inputs that you expect to be OOD in use.",
        **selection.bound("prevalence", share),
    )
    return share / 100


def _counts(share: Proportion) -> tuple[int, int, float, float, float]:
    return share.whole, share.part, share.rate, *share.interval


def _headlines(
    point: OperatingPoint, flagged: Mapping[str, Proportion], ood: Sequence[str], prevalence: float
) -> list[_Tile]:
    shown = "Per class" if point.value is None else repr(point.value)
    tiles = [("Threshold", shown, "Scores at or above it are flagged")]
    alarms, caught = flagged.get(ID), decisions.pooled_share(flagged[name] for name in ood)
    if alarms:
        note = f"{alarms.part:,} false alarms in {alarms.whole:,}"
        tiles.append(("ID accepted", text.percent(1 - alarms.rate), note))
    if caught:
        note = f"{caught.whole - caught.part:,} misses in {caught.whole:,}"
        note += f", {len(ood)} datasets pooled" if len(ood) > 1 else ""
        tiles.append(("OOD flagged", text.percent(caught.rate), note))
    if alarms and caught:
        precision = decisions.precision(caught.rate, alarms.rate, prevalence)
        note = f"of alarms are OOD, at {100 * prevalence:g}% prevalence"
        tiles.append(("Precision", text.percent(precision), note))
    return tiles


def _errors(point: OperatingPoint, on_id: IdPredictions | None) -> list[_Tile]:
    if on_id is None or on_id.classes is None or on_id.predictions is None:
        return []
    tested, accepted = point.held_out(ID), ~point.verdicts([ID])[ID].flagged
    overall, right = (
        decisions.accuracy_among(on_id.classes, on_id.predictions, among, point.run.groups(ID))
        for among in (tested, tested & accepted)
    )
    errors = [text.percent(1 - each.rate if each else None) for each in (right, overall)]
    return [("Error on accepted ID", errors[0], f"{errors[1]} with no threshold")]


def _by_dataset(point: OperatingPoint, flagged: Mapping[str, Proportion]) -> None:
    link, datasets = links.to_images(), point.run.datasets
    output.titled_table(
        "By dataset",
        "Only OOD images should be flagged. The interval is Wilson's.",
        "by-dataset",
        {"Dataset": None, "Role": None} | _COUNTS,
        [
            (link(name, SampleFilter((name,), held_out=True)), datasets[name].role, *_counts(each))
            for name, each in flagged.items()
        ],
    )


def _by_class(point: OperatingPoint, on_id: IdPredictions, classes: Classes) -> None:
    (_, scores, thresholds), tested = point.verdicts([ID])[ID], point.held_out(ID)
    groups = point.run.groups(ID)[tested]
    shares = decisions.flagged_by_class(scores[tested], classes[tested], thresholds[tested], groups)
    link, rows = links.to_images(), []
    for index, share in shares.items():
        wanted = SampleFilter((ID,), class_index=index, held_out=True)
        rows.append((link(on_id.class_name(index), wanted), *_counts(share)))
    output.titled_table(
        f"False alarms by {'predicted ' if on_id.classes is None else ''}ID class",
        "The classes with the highest false-alarm rate come first.",
        "by-class",
        {"Class": None} | _COUNTS,
        rows,
        height=345,
    )
