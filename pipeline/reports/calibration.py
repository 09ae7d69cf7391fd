"""The output of `calibrate`, as tables and as a JSON record."""

from collections.abc import Sequence
from typing import Any

from pipeline.reports.summary import severity_tables
from pipeline.reports.tables import Cells, Number, ReportTable, Section, percent
from store.analysis.calibration import Calibration
from store.records import ID
from store.stats.decisions import Proportion
from store.stats.guarantee import per_class_guarantee_text

_SHARE = ("samples", "flagged", "rate", "low", "high")
COLUMNS = {
    "rates": ("dataset", "role", *_SHARE),
    "by_class": ("class", "class_name", "dataset", *_SHARE),
    "class_thresholds": ("class", "class_name", "threshold", "rank", "samples"),
}
ERROR_COLUMNS = ("dataset", "accepted", "wrong", "error", "low", "high", "overall_error")
_SHARE_HEADER = ("Samples", "Flagged", "Flagged, %", "95% from", "95% to")
_CLASSES_SHOWN = 20


def guarantee(found: Calibration) -> str:
    """Describe the threshold's guarantee in a sentence or two."""
    threshold = found.threshold
    if not threshold.per_class:
        return f"It gives {threshold.alarm_bound}, on images drawn like those."
    named = zip(found.class_names, threshold.per_class, strict=True)
    sharing = [name for name, each in named if each.rank is None]
    return per_class_guarantee_text(
        threshold.alarm_bound, len(threshold.per_class) - len(sharing), sharing
    )


def record(run: str, found: Calibration) -> dict[str, Any]:
    """Return the calibration as one JSON object, with rates as fractions."""
    threshold = found.threshold
    return {
        "run": run,
        **vars(threshold.detection),
        "threshold": threshold.value,
        "rank": threshold.rank,
        "samples": threshold.samples,
        **vars(threshold.alarm_bound),
        "dataset": threshold.dataset,
        "split_seed": threshold.split_seed,
        **{
            name: [dict(zip(COLUMNS[name], row, strict=True)) for row in rows]
            for name, rows in tables(found).items()
        },
        "warnings": found.warnings,
        "notes": found.notes,
    }


def tables(found: Calibration) -> dict[str, list[tuple[Any, ...]]]:
    """Return the rows of each table in `COLUMNS`."""

    def values(share: Proportion) -> tuple[float, ...]:
        return share.whole, share.part, share.rate, *share.interval

    return {
        "rates": [
            (name, role, *values(share))
            for name, role, share in [*found.rates, *found.corrupted.values()]
        ],
        "by_class": [
            (index, _class_name(found, index), found.by_class_dataset, *values(share))
            for index, share in found.by_class.items()
        ],
        "class_thresholds": [
            (index, _class_name(found, index), *each)
            for index, each in enumerate(found.threshold.per_class)
        ],
    }


def error_rows(found: Calibration) -> list[tuple[Any, ...]]:
    """Return the error on accepted images as rows, with the columns `ERROR_COLUMNS`."""
    return [
        (name, kept.whole, kept.part, kept.rate, *kept.interval, overall.rate)
        if kept
        else (name, 0, 0, None, None, None, overall.rate)
        for name, kept, overall in found.errors
    ]


def section(run: str, found: Calibration) -> Section:
    """Build the tables of what the threshold flags, with the threshold in the notes."""
    threshold, detection = found.threshold, found.threshold.detection
    rows = [[name, role, *_cells(share)] for name, role, share in found.rates]
    caption = "Only OOD should be flagged. The intervals are Wilson's."
    tables = [ReportTable("", ["Dataset", "Role", *_SHARE_HEADER], rows, caption)]
    tables += [_error_table(found), *_corruption_tables(found)]
    name = "Threshold"
    if threshold.per_class:
        name, tables = "Overall threshold", tables + _class_tables(found)
    notes = [
        f"{name} {threshold.value!r}: just above rank {threshold.rank:,} of {threshold.origin}.",
        guarantee(found),
    ]
    if threshold.split_seed is not None:
        copies = ", as do its corrupted copies" if found.corrupted else ""
        notes.append(f"The row of id counts only its other samples{copies}.")
    title = f"{run}: {detection.score} of {detection.owner}"
    verdict = [found.mismatch.finding] if found.mismatch else []
    return Section(title, [table for table in tables if table.rows], notes + found.notes, verdict)


def _class_name(found: Calibration, index: int) -> str:
    return found.class_names[index] if index < len(found.class_names) else f"class {index}"


def _cells(share: Proportion) -> Cells:
    counts = [Number(str(share.whole)), Number(str(share.part))]
    return [*counts, *map(percent, (share.rate, *share.interval))]


def _error_table(found: Calibration) -> ReportTable:
    shown = {rate.dataset for rate in found.rates}
    rows: list[Cells] = [
        [name, Number(str(accepted)), Number(str(wrong))]
        + [None if rate is None else percent(rate) for rate in rates]
        for name, accepted, wrong, *rates in error_rows(found)
        if name in shown
    ]
    header = ["Dataset", "Accepted", "Wrong", "Error, %", "95% from", "95% to", "No threshold, %"]
    return ReportTable(
        "The classifier's error on the labelled images that are accepted", header, rows
    )


def _corruption_tables(found: Calibration) -> list[ReportTable]:
    alarms = {each.dataset: each.flagged.rate for each in [*found.rates, *found.corrupted.values()]}
    errors = {each.dataset: each.accepted.rate for each in found.errors if each.accepted}
    tables = []
    for title, rates in (("False alarms", alarms), ("Error among the accepted", errors)):
        own = {each: rates[each.dataset] for each in found.corrupted if each.dataset in rates}
        tables += severity_tables(f"{title} in corrupted id, %", own, rates.get(ID))
    return tables


def _class_tables(found: Calibration) -> list[ReportTable]:
    def table(title: str, header: Sequence[str], rows: list[Cells]) -> ReportTable:
        cut = f"The first {_CLASSES_SHOWN} of {len(rows):,}." if len(rows) > _CLASSES_SHOWN else ""
        return ReportTable(title, header, rows[:_CLASSES_SHOWN], cut)

    limits: list[Cells] = [
        [name, Number(repr(value)), Number(str(rank or "overall")), Number(str(samples))]
        for name, (value, rank, samples) in zip(
            found.class_names, found.threshold.per_class, strict=True
        )
    ]
    alarms = [[_class_name(found, each), *_cells(share)] for each, share in found.by_class.items()]
    return [
        table("Thresholds by predicted class", ["Class", "Threshold", "Rank", "Samples"], limits),
        table(
            f"False alarms in {found.by_class_dataset} by true class",
            ["Class", *_SHARE_HEADER],
            alarms,
        ),
    ]
