"""A calibration for people and for programs."""

from collections.abc import Sequence
from typing import Any

from pipeline.reports.grid import Grid, Number, Section, percent
from store.analysis.calibration import Calibration
from store.stats.decisions import Share
from store.stats.guarantee import per_class_terms

_SHARE = ("samples", "flagged", "rate", "low", "high")
COLUMNS = {
    "rates": ("dataset", "role", *_SHARE),
    "by_class": ("class", "class_name", "dataset", *_SHARE),
    "class_thresholds": ("class", "class_name", "threshold", "rank", "samples"),
}
_SHARE_HEADER = ("Samples", "Flagged", "Flagged, %", "95% from", "95% to")
_CLASSES_SHOWN = 20


def guarantee(found: Calibration) -> str:
    """What is promised, in words."""
    threshold = found.threshold
    if not threshold.per_class:
        return f"It gives {threshold.promise}, on images drawn like those."
    named = zip(found.class_names, threshold.per_class, strict=True)
    sharing = [name for name, each in named if each.rank is None]
    return per_class_terms(threshold.promise, len(threshold.per_class) - len(sharing), sharing)


def record(run: str, found: Calibration) -> dict[str, Any]:
    """One object, with rates as fractions."""
    threshold = found.threshold
    return {
        "run": run,
        **vars(threshold.detection),
        "threshold": threshold.value,
        "rank": threshold.rank,
        "samples": threshold.samples,
        **vars(threshold.promise),
        "dataset": threshold.dataset,
        "split_seed": threshold.split_seed,
        **{
            name: [dict(zip(COLUMNS[name], row, strict=True)) for row in rows]
            for name, rows in tables(found).items()
        },
        "warnings": found.warnings,
        "notes": found.notes,
    }


def _class_name(found: Calibration, index: int) -> str:
    return found.class_names[index] if index < len(found.class_names) else f"class {index}"


def tables(found: Calibration) -> dict[str, list[tuple[Any, ...]]]:
    """The rows under each of `COLUMNS`."""

    def values(share: Share) -> tuple[float, ...]:
        return share.whole, share.part, share.rate, *share.interval

    return {
        "rates": [(name, role, *values(share)) for name, role, share in found.rates],
        "by_class": [
            (index, _class_name(found, index), found.by_class_dataset, *values(share))
            for index, share in found.by_class.items()
        ],
        "class_thresholds": [
            (index, _class_name(found, index), *each)
            for index, each in enumerate(found.threshold.per_class)
        ],
    }


def section(run: str, found: Calibration) -> Section:
    """The threshold, and tables of what it flags."""
    threshold, detection = found.threshold, found.threshold.detection
    rows = [[name, role, *_cells(share)] for name, role, share in found.rates]
    caption = "Only OOD should be flagged. The intervals are Wilson's."
    grids = [Grid("", ["Dataset", "Role", *_SHARE_HEADER], rows, caption)]
    name = "Threshold"
    if threshold.per_class:
        name, grids = "Overall threshold", grids + _class_grids(found)
    notes = [
        f"{name} {threshold.value!r}: just above rank {threshold.rank:,} of {threshold.origin}.",
        guarantee(found),
    ]
    if threshold.split_seed is not None:
        notes.append("The row of id counts only its other samples.")
    title = f"{run}: {detection.score} of {detection.owner}"
    return Section(title, [grid for grid in grids if grid.rows], notes + found.notes)


def _cells(share: Share) -> list[str | Number | None]:
    counts = [Number(str(share.whole)), Number(str(share.part))]
    return [*counts, *map(percent, (share.rate, *share.interval))]


def _class_grids(found: Calibration) -> list[Grid]:
    def grid(title: str, header: Sequence[str], rows: list[list[str | Number | None]]) -> Grid:
        cut = f"The first {_CLASSES_SHOWN} of {len(rows):,}." if len(rows) > _CLASSES_SHOWN else ""
        return Grid(title, header, rows[:_CLASSES_SHOWN], cut)

    limits: list[list[str | Number | None]] = [
        [name, Number(f"{value:.6g}"), Number(str(rank or "overall")), Number(str(samples))]
        for name, (value, rank, samples) in zip(
            found.class_names, found.threshold.per_class, strict=True
        )
    ]
    alarms = [[_class_name(found, each), *_cells(share)] for each, share in found.by_class.items()]
    return [
        grid("Thresholds by predicted class", ["Class", "Threshold", "Rank", "Samples"], limits),
        grid(
            f"False alarms in {found.by_class_dataset} by true class",
            ["Class", *_SHARE_HEADER],
            alarms,
        ),
    ]
