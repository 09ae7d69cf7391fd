"""Overview page: the metrics table, bar chart (Xia & Bouganis, Figure 1) and list of runs."""

from collections.abc import Iterator, Sequence
from html import escape

import streamlit as st

from app.components import links, output, pickers, selection, text
from app.components.text import MISSING
from store.analysis.filters import SampleFilter
from store.analysis.requirements import require_metrics
from store.analysis.run_results import RunResults, run_list
from store.analysis.summary import Cell, Column, Row, Summary
from store.db.reader import Store
from store.display import METRICS
from store.errors import plural
from store.figures.colours import BLUE, faded
from store.figures.metrics import default_bar_scores, metric_bars, row_title, rows_by_metric
from store.figures.training import quantities, training_curve
from store.records import ID
from store.run_config import to_json

_FPRS = {"ID": "fpr95_id_pos", "OOD": "fpr95_ood_pos"}
_ACCURACY = {
    "error": "Error",
    "top5_error": "Top-5 error",
    "nll": "NLL (nats)",
    "brier": "Brier score",
    "ece": "Calibration error (ECE)",
}


_HEAT_TABLE_HEADER = (
    "score",
    "of",
    "dataset",
    "metric",
    "value",
    "two_std",
    "interval_low",
    "interval_high",
)
_ON_ONE_LINE = 7
"""With more columns than this, intervals go below their values to fit a laptop's screen."""


def show(store: Store) -> None:
    """Draw the page."""
    bar = pickers.toolbar()
    views = {"table": "All scores", "bars": "Does diversity help?", "runs": "Runs and training"}
    view = selection.tabs("overview", views)
    with bar:
        run = pickers.pick_run(store)
    if view == "runs":
        _runs(store, run)
        return
    with bar:
        metric = pickers.pick_metric() if view == "table" else pickers.pick_fpr()
        lines = (f"**{side} positive:** {METRICS[name].meaning}" for side, name in _FPRS.items())
        st.container(key="conventions").caption("  \n".join(lines))
    summary = run.summary.without_repeats()
    if not summary.rows:
        _accuracy(summary)
        require_metrics(run)
    if view == "table":
        _headlines(summary, metric)
        _table(summary, metric)
    else:
        _figure_1(run, metric)
    for note in summary.notes:
        pickers.advise(note)
    if view == "table":
        _accuracy(summary)


def _headlines(summary: Summary, metric: str) -> None:
    mean, tiles = summary.columns[0], []
    for single, title in ((False, "Best ensemble score"), (True, "Best single-member score")):
        for row in _ranked_rows(summary, metric, single)[:1]:
            if mean in row.cells:
                share = text.percent(row.cells[mean][metric].value)
                tiles.append((title, row.label, f"{share} {METRICS[metric].label}, OOD mean"))
    errors = {a.single: a.cells["error"].value for a in summary.accuracy if a.dataset == ID}
    if errors:
        alone = f"{text.percent(errors[True])} for a single member" if len(errors) > 1 else ""
        tiles.append(("ID error", text.percent(errors[min(errors)]), alone))
    images = text.count(sum(each.samples for each in summary.datasets))
    members = max(each.members for each in summary.datasets)
    scored = f"in {len(summary.datasets)} datasets, by {plural(members, 'member')}"
    output.tiles(*tiles, ("Images scored", images, scored))


def _table(summary: Summary, metric: str) -> None:
    name, higher, meaning = METRICS[metric]
    brackets = "Brackets are 95% intervals; " if metric == "auroc" else ""
    reading = (
        f"{meaning} Colour fades over the {100 * _fading_distance(metric):.0f} points "
        f"behind a column's best. {brackets}± is two standard deviations over members."
    )
    title = text.plain(f"{name}, in percent: {'higher' if higher else 'lower'} is better")
    output.section(title, reading, "metrics", _HEAT_TABLE_HEADER, lambda: _heat_table_rows(summary))
    _heat_table(summary, metric)


def _figure_1(run: RunResults, fpr: str) -> None:
    summary, chosen = run.summary.without_repeats(), selection.get("bars")
    rows = [*summary.rows, *(row for row in run.summary.rows if row.score in chosen)]
    options = {row.score: row_title(row) for row in rows}
    scores = selection.several("Scores", "bars", options, default_bar_scores(summary))
    output.chart(metric_bars(run, scores, fpr), "bars")


def _accuracy(summary: Summary) -> None:
    if not (rows := summary.uncorrupted_accuracy):
        return
    names = [name for name in _ACCURACY if any(name in row.cells for row in rows)]

    def shown(name: str, cell: Cell | None) -> str | None:
        if cell is None:
            return None
        form = "{:.3f}" if name in ("nll", "brier") else "{:.2%}"
        return " ± ".join(form.format(x) for x in (cell.value, cell.spread) if x is not None)

    def mistakes(dataset: str) -> links.Link:
        return links.to_images()(dataset, SampleFilter((dataset,), prediction="wrong"))

    owners = {True: "Single members", False: "Ensemble"}
    output.section(
        "Classification",
        "On the labelled images; lower is better throughout. Click a dataset to see its mistakes.",
        "classification",
        ("dataset", "of", "metric", "value", "two_std"),
        lambda: [
            (row.dataset, owners[row.single], name, cell.value, cell.spread)
            for row in summary.accuracy
            for name, cell in row.cells.items()
        ],
    )
    output.table(
        "classification",
        {"Dataset": None, "Of": None} | {_ACCURACY[name]: str for name in names},
        [
            (
                mistakes(row.dataset),
                owners[row.single],
                *(shown(name, row.cells.get(name)) for name in names),
            )
            for row in rows
        ],
    )


def _runs(store: Store, run: RunResults) -> None:
    counts = dict.fromkeys(("Members", "Classes", "Datasets"), text.count)
    output.titled_table(
        "Runs",
        "Every run in the store.",
        "runs",
        {"Run": None, "Method": None, "Architecture": None, "Created (UTC)": None} | counts,
        run_list(store),
        height=300,
    )
    name = text.plain(run.name)
    if epochs := store.epochs(run.name):
        charts = {each: training_curve(run.name, epochs, each) for each in quantities(epochs)}
        for column, (key, chart) in zip(st.columns(len(charts)), charts.items(), strict=True):
            with column:
                output.chart(chart, key)
    else:
        st.caption(f"The run {name} was not trained here, so it has no training curves.")
    link = links.to_images()
    left, right = st.columns([3, 2], gap="large")
    with left:
        output.titled_table(
            f"Datasets of {name}",
            "What has been scored, and by how many members.",
            "datasets",
            dict.fromkeys(("Dataset", "Role", "Group", "Source"))
            | {"Images": text.count, "Members": text.count},
            [
                (
                    link(name, SampleFilter((name,))),
                    e.role,
                    e.ood_group,
                    e.source,
                    e.samples,
                    e.members,
                )
                for name, e in run.datasets.items()
            ],
            height=420,
        )
    with right:
        st.markdown(f"**Settings of {name}**")
        config = to_json(run.record.settings, run.record.findings)
        scoring = to_json(run.record.scoring, run.record.fitting)
        st.json({"config": config, "scoring": scoring}, expanded=2)


def _fading_distance(metric: str) -> float:
    """Return the gap to a column's best at which a cell has no colour. FPRs spread more."""
    return 0.1 if METRICS[metric].higher_is_better else 0.3


def _ranked_rows(summary: Summary, metric: str, single: bool) -> list[Row]:
    """Return the single-member rows if `single`, else the ensemble's, best OOD mean first."""
    return [row for row in rows_by_metric(summary, metric) if row.single == single]


def _heat_table_rows(summary: Summary) -> Iterator[Sequence[object]]:
    """Yield the table's rows for download, with the columns of `_HEAT_TABLE_HEADER`."""
    for row in summary.rows:
        owner = "single members" if row.single else "ensemble"
        for column, cells in row.cells.items():
            for metric, cell in cells.items():
                ends = cell.interval or (None, None)
                yield row.score, owner, column.name, metric, cell.value, cell.spread, *ends


def _heat_table(summary: Summary, metric: str) -> None:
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
        closeness = max(0.0, 1 - abs(found.value - top) / _fading_distance(metric))
        classes += " best" if found.value == top else ""
        return (
            f'<td class="{classes}" style="background:{faded(BLUE, 0.55 * closeness**2)}">'
            f"<span>{100 * found.value:.2f}</span>{gap}{_uncertainty(found)}</td>"
        )

    link = links.to_images()
    headings = (link(column.name, SampleFilter(tuple(column.datasets))) for column in columns)
    head = "".join(f"<th>{each.html()}</th>" for each in headings)
    body = ""
    for single, title in ((False, "Ensemble"), (True, "Single members")):
        if block := _ranked_rows(summary, metric, single):
            body += f"<tr><th class=words>{title}</th>{head}</tr>"
        for row in block:
            name = f'<td class="words" title="{escape(row.score)}">{escape(row.label)}</td>'
            body += f"<tr>{name}{''.join(cell(row, column) for column in columns)}</tr>"
    output.html_table("metrics", body)


def _uncertainty(cell: Cell) -> str:
    if cell.interval:
        return f"<small>[{100 * cell.interval[0]:.2f}, {100 * cell.interval[1]:.2f}]</small>"
    return "" if cell.spread is None else f"<small>± {100 * cell.spread:.2f}</small>"
