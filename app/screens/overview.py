"""Which score works: the report's table, Figure 1 of Xia & Bouganis, and the runs."""

import streamlit as st

from app.components import heat_table, output, pickers, selection, text
from store.analysis.requirements import require_metrics
from store.analysis.run_results import RunResults, run_list
from store.analysis.summary import Cell, Summary
from store.db.reader import Store
from store.display import METRICS
from store.errors import counted
from store.figures.metrics import default_bar_scores, metric_bars, row_title
from store.figures.training import quantities, training_curve
from store.records import ID

_FPRS = {"ID": "fpr95_id_pos", "OOD": "fpr95_ood_pos"}
_ACCURACY = {
    "error": "Error",
    "top5_error": "Top-5 error",
    "nll": "NLL (nats)",
    "brier": "Brier score",
    "ece": "Calibration error (ECE)",
}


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
        for row in heat_table.best_first(summary, metric, single)[:1]:
            if mean in row.cells:
                share = text.percent(row.cells[mean][metric].value)
                tiles.append((title, row.label, f"{share} {METRICS[metric].label}, OOD mean"))
    errors = {a.single: a.cells["error"].value for a in summary.accuracy if a.dataset == ID}
    if errors:
        alone = f"{text.percent(errors[True])} for a single member" if len(errors) > 1 else ""
        tiles.append(("ID error", text.percent(errors[min(errors)]), alone))
    images = text.count(sum(each.samples for each in summary.datasets))
    members = max(each.members for each in summary.datasets)
    scored = f"in {len(summary.datasets)} datasets, by {counted(members, 'member')}"
    output.tiles(*tiles, ("Images scored", images, scored))


def _table(summary: Summary, metric: str) -> None:
    name, higher, meaning = METRICS[metric]
    brackets = "Brackets are 95% intervals; " if metric == "auroc" else ""
    reading = (
        f"{meaning} Colour fades over the {100 * heat_table.fading_distance(metric):.0f} points "
        f"behind a column's best. {brackets}± is two standard deviations over members."
    )
    title = text.plain(f"{name}, in percent: {'higher' if higher else 'lower'} is better")
    output.section(title, reading, "metrics", heat_table.HEADER, lambda: heat_table.rows(summary))
    heat_table.show(summary, metric)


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

    owners = {True: "Single members", False: "Ensemble"}
    output.section(
        "Classification",
        "On the labelled images; lower is better throughout.",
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
            (row.dataset, owners[row.single], *(shown(name, row.cells.get(name)) for name in names))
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
    left, right = st.columns([3, 2], gap="large")
    with left:
        output.titled_table(
            f"Datasets of {name}",
            "What has been scored, and by how many members.",
            "datasets",
            dict.fromkeys(("Dataset", "Role", "Group", "Source"))
            | {"Images": text.count, "Members": text.count},
            [
                (each.dataset, each.role, each.ood_group, each.source, each.samples, each.members)
                for each in run.datasets.values()
            ],
            height=420,
        )
    with right:
        st.markdown(f"**Settings of {name}**")
        st.json({"config": run.record.config, "scoring": run.record.scoring}, expanded=2)
