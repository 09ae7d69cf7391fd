"""Tables of the scores that find a classifier's mistakes, and of corrupted images."""

from collections.abc import Mapping, Sequence

from pipeline.reports.grid import Grid, Number, percent
from store.analysis.summary import Summary
from store.corruptions import CORRUPTIONS, SEVERITIES, Corruption
from store.display import SELECTIVE_METRICS
from store.records import ID


def selective_grids(summary: Summary, metrics: Sequence[str]) -> list[Grid]:
    """Some of `SELECTIVE_METRICS` on `id` and the user's shift sets, if they have labels."""
    roles = {each.dataset: each.role for each in summary.datasets if not each.corruption}
    found = [row for row in summary.selective if roles.get(row.dataset) in (ID, "shift")]
    if not (found and metrics):
        return []
    columns = [(name, m) for name in dict.fromkeys(row.dataset for row in found) for m in metrics]
    entries: dict[tuple[bool, str], dict[tuple[str, str], Number]] = {}
    for row in found:
        entries.setdefault((row.single, row.score), {}).update(
            ((row.dataset, metric), percent(cell.value, cell.spread, summary.is_best(row, metric)))
            for metric, cell in row.cells.items()
        )
    rows: list[list[str | Number | None]] = [
        ["Single" if single else "Ensemble", score, *map(own.get, columns)]
        for (single, score), own in entries.items()
    ]
    header = [f"{SELECTIVE_METRICS[metric].label}, {name}" for name, metric in columns]
    caption = " ".join(SELECTIVE_METRICS[metric].meaning for metric in metrics)
    return [
        Grid("Finding the classifier's mistakes, %", ["Model", "Score", *header], rows, caption)
    ]


def corrupted_error_grids(summary: Summary) -> list[Grid]:
    """The ensemble's error on the corrupted copies of `id`, if there are any with labels."""
    errors = {row.dataset: row.cells["error"].value for row in summary.accuracy if not row.single}
    found = {
        each.corruption: errors[each.dataset]
        for each in summary.datasets
        if each.corruption and each.dataset in errors
    }
    return severity_grids("The ensemble's error on corrupted id, %", found, errors.get(ID))


def severity_grids(
    title: str, rates: Mapping[Corruption, float], clean: float | None
) -> list[Grid]:
    """A row for each corruption and a column for each severity; no table without rates."""
    rows: list[list[str | Number | None]] = []
    for name, label in CORRUPTIONS.items():
        own = [rates.get(Corruption(name, severity)) for severity in SEVERITIES]
        if any(rate is not None for rate in own):
            rows.append(
                [label, *(None if rate is None else percent(rate) for rate in [clean, *own])]
            )
    header = ["Corruption", "Clean", *(f"Severity {severity}" for severity in SEVERITIES)]
    return [Grid(title, header, rows)] if rows else []
