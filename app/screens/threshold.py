"""What a threshold does: to each dataset, to each class, and to the classifier's error."""

from collections.abc import Mapping, Sequence

import streamlit as st

from app.components import calibration, output, pickers, selection, text
from app.components.pickers import pick_threshold
from store.analysis.reliability import IdPredictions
from store.analysis.requirements import missing_data_message
from store.db.reader import Store
from store.errors import UserError
from store.figures.curves import risk_coverage
from store.figures.distributions import Histograms
from store.records import ID
from store.stats import decisions
from store.stats.decisions import Proportion, Selective
from store.wording import command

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
        series = pickers.pick_series(run)
        ood = pickers.pick_datasets(run.named("ood", having=[series]))
        prevalence = _pick_prevalence()
    values = run.values(series, run.named() or run.corrupted)
    with pickers.toolbar():
        threshold = pick_threshold(run, series, values, ood)
        log = pickers.pick_log(values.values())
    pickers.note_gaps(run, series)

    flagged = {
        name: decisions.flagged_share(each, threshold, run.groups(name))
        for name, each in values.items()
    }
    on_id = IdPredictions(run, series) if ID in values else None
    selective, why_not = None, ""
    try:
        selective = on_id.selective() if on_id else None
    except UserError as error:
        why_not = str(error)
    _headlines(threshold, flagged, ood, prevalence, selective)
    for role, present in ((ID, ID in values), ("ood", bool(ood))):
        if not present:
            lack = f"has no {role.upper()} dataset with this score"
            pickers.advise(missing_data_message(run, lack, role))

    left, right = st.columns(2, gap="large")
    with left:
        shown = [name for name in values if name == ID or name in ood] or list(values)
        histograms = Histograms(run, series, shown, log, bins=60)
        output.chart(histograms.overlaid(threshold=threshold), "histogram")
    with right:
        output.titled_table(
            "By dataset",
            "Only OOD images should be flagged. The interval is Wilson's.",
            "by-dataset",
            {"Dataset": None, "Role": None} | _COUNTS,
            [(name, run.datasets[name].role, *_counts(each)) for name, each in flagged.items()],
        )
    if on_id:
        left, right = st.columns(2, gap="large")
        with left:
            if selective:
                risk = risk_coverage(run, series, selective, ood, prevalence, threshold)
                output.chart(risk, "risk")
            else:
                pickers.advise(why_not)
        with right:
            _by_class(on_id, threshold)
    st.caption(
        "Results are optimistic for a threshold tuned on these images: "
        f"`{command('calibrate')}` sets one that holds on new data."
    )
    calibration.show(run, series)


def _pick_prevalence() -> float:
    share = selection.number("prevalence", 10.0, 0, 100)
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
    threshold: float,
    flagged: Mapping[str, Proportion],
    ood: Sequence[str],
    prevalence: float,
    selective: Selective | None,
) -> None:
    tiles = [("Threshold", repr(threshold), "Scores at or above it are flagged")]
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
    if selective and (overall := selective.right()):
        right = selective.right(threshold)
        note = f"{text.percent(1 - overall.rate)} with no threshold"
        error = text.percent(1 - right.rate if right else None)
        tiles.append(("Error on accepted ID", error, note))
    output.tiles(*tiles)


def _by_class(on_id: IdPredictions, threshold: float) -> None:
    if on_id.class_or_prediction is None:
        return
    shares = decisions.flagged_by_class(
        on_id.values, on_id.class_or_prediction, threshold, on_id.run.groups(ID)
    )
    kind = "predicted ID class" if on_id.classes is None else "ID class"
    output.titled_table(
        f"False alarms by {kind}",
        "The classes with the highest false-alarm rate come first.",
        "by-class",
        {"Class": None} | _COUNTS,
        [(on_id.class_name(index), *_counts(share)) for index, share in shares.items()],
        height=345,
    )
