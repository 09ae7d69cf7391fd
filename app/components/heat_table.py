"""The report's table as a heat map. It is HTML, so its numbers can be selected and searched."""

from collections.abc import Iterator, Sequence
from html import escape

from app.components import output
from app.components.text import MISSING
from store.analysis.summary import Cell, Column, Row, Summary
from store.display import METRICS
from store.figures.chart import BLUE, faded
from store.figures.metrics import rows_by_metric

HEADER = ("score", "of", "dataset", "metric", "value", "two_std", "interval_low", "interval_high")
_ON_ONE_LINE = 7
"""With more columns than this, intervals go below their values to fit a laptop's screen."""


def fading_distance(metric: str) -> float:
    """Return the gap to a column's best at which a cell has no colour. FPRs spread more."""
    return 0.1 if METRICS[metric].higher_is_better else 0.3


def best_first(summary: Summary, metric: str, single: bool) -> list[Row]:
    """The ensemble's rows or the single members', by their OOD mean; those without one last."""
    return [row for row in rows_by_metric(summary, metric) if row.single == single]


def rows(summary: Summary) -> Iterator[Sequence[object]]:
    """Every metric of the table, under `HEADER`."""
    for row in summary.rows:
        owner = "single members" if row.single else "ensemble"
        for column, cells in row.cells.items():
            for metric, cell in cells.items():
                ends = cell.interval or (None, None)
                yield row.score, owner, column.name, metric, cell.value, cell.spread, *ends


def show(summary: Summary, metric: str) -> None:
    """Draw the ensemble's scores, then the single members'."""
    columns = summary.columns
    best = {column: summary.best(column, metric) for column in columns}
    first = next(column for column in columns if not column.is_mean)

    gap = "<br>" if len(columns) > _ON_ONE_LINE else " "

    def cell(row: Row, column: Column) -> str:
        classes = "first-dataset" if column is first else ""
        if column not in row.cells or (top := best[column]) is None:
            return f'<td class="{classes}">{MISSING}</td>'
        found = row.cells[column][metric]
        closeness = max(0.0, 1 - abs(found.value - top) / fading_distance(metric))
        classes += " best" if found.value == top else ""
        return (
            f'<td class="{classes}" style="background:{faded(BLUE, 0.55 * closeness**2)}">'
            f"<span>{100 * found.value:.2f}</span>{gap}{_uncertainty(found)}</td>"
        )

    head = "".join(f"<th>{escape(column.name)}</th>" for column in columns)
    body = ""
    for single, title in ((False, "Ensemble"), (True, "Single members")):
        if block := best_first(summary, metric, single):
            body += f"<tr><th class=words>{title}</th>{head}</tr>"
        for row in block:
            name = f'<td class="words" title="{escape(row.score)}">{escape(row.label)}</td>'
            body += f"<tr>{name}{''.join(cell(row, column) for column in columns)}</tr>"
    output.html_table("metrics", body)


def _uncertainty(cell: Cell) -> str:
    if cell.interval:
        return f"<small>[{100 * cell.interval[0]:.2f}, {100 * cell.interval[1]:.2f}]</small>"
    return "" if cell.spread is None else f"<small>± {100 * cell.spread:.2f}</small>"
