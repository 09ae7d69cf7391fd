"""A calibration for people and for programs."""

from typing import Any

from pipeline.reports.grid import Grid, Number, Section, percent
from store.analysis.calibration import Calibration

RATE_COLUMNS = ("dataset", "role", "samples", "flagged", "rate", "low", "high")


def record(run: str, found: Calibration) -> dict[str, Any]:
    """One object, with rates as fractions."""
    threshold = found.threshold
    rates = [
        (name, role, share.whole, share.part, share.rate, *share.interval)
        for name, role, share in found.rates
    ]
    return {
        "run": run,
        **vars(threshold.choice),
        "threshold": threshold.value,
        "rank": threshold.rank,
        "samples": threshold.samples,
        **vars(threshold.promise),
        "dataset": threshold.dataset,
        "split_seed": threshold.split_seed,
        "rates": [dict(zip(RATE_COLUMNS, rate, strict=True)) for rate in rates],
        "warnings": found.warnings,
    }


def section(run: str, found: Calibration) -> Section:
    """The threshold, and a table of what it flags."""
    threshold, choice = found.threshold, found.threshold.choice
    rows: list[list[str | Number | None]] = [
        [name, role, Number(str(share.whole)), Number(str(share.part)), *map(percent, rates)]
        for name, role, share in found.rates
        for rates in [(share.rate, *share.interval)]
    ]
    header = ["Dataset", "Role", "Samples", "Flagged", "Flagged, %", "95% from", "95% to"]
    grid = Grid("", header, rows, "Only OOD should be flagged. The intervals are Wilson's.")
    notes = [
        f"Threshold {threshold.value!r}: just above rank {threshold.rank:,} of {threshold.origin}.",
        f"It gives {threshold.promise}, on images drawn like those.",
    ]
    if threshold.split_seed is not None:
        notes.append("The row of id counts only its other samples.")
    return Section(f"{run}: {choice.score} of {choice.owner}", [grid] * bool(rows), notes)
