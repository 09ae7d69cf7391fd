"""Charts that compare metrics: of a run's scores, of a ranking, and of an experiment's methods."""

from collections.abc import Sequence

from store.analysis.comparison import Ranking
from store.analysis.experiments import PARTS, TOTAL, Experiment
from store.analysis.run_results import RunResults
from store.analysis.summary import Row, Summary
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError, comma_list
from store.figures.chart import (
    Chart,
    Panels,
    Spec,
    axis,
    drawing,
    escape_label,
    metric_title,
    named_axis,
    percent_axis,
    row_height,
    wrap_label,
)
from store.figures.colours import BLUE, GREY, RED, colours_of, faded, nth_colour
from store.wording import FILE, command

_FIGURE_1 = ("entropy", "ens_entropy", "avg_entropy", "mutual_information", "avg_energy")


_MOST_DIFFERENCES = 15


def row_title(row: Row) -> str:
    """Return a row's label, with "(single)" for a member score."""
    return row.label + (" (single)" if row.single else "")


def rows_by_metric(summary: Summary, metric: str) -> list[Row]:
    """Sort the rows by their OOD mean of a metric, best first. Rows without one are last."""
    mean, sign = summary.columns[0], -1 if METRICS[metric].higher_is_better else 1
    return sorted(
        summary.rows,
        key=lambda row: sign * row.cells[mean][metric].value if mean in row.cells else 2,
    )


def default_bar_scores(summary: Summary) -> list[str]:
    """Return the scores of Xia & Bouganis's Figure 1, or else the run's first five."""
    known = list(dict.fromkeys(row.score for row in summary.rows))
    return [score for score in _FIGURE_1 if score in known] or known[:5]


def metric_dots(run: RunResults, summary: Summary, metric: str) -> Chart:
    """Dot plot of one metric: a row for each score, best on top, and a dot for each dataset."""
    rows, mean = rows_by_metric(summary, metric), summary.columns[0]
    markers = {mean: {"color": GREY, "symbol": "circle", "size": 12}}
    colours, names = colours_of(run.store), [row_title(row) for row in rows]
    for column in (each for each in summary.columns if not each.is_mean):
        colour, symbol = colours.dataset(column.name), colours.dataset_symbol(column.name)
        markers[column] = {"color": colour, "symbol": symbol, "size": 8}
    traces = []
    for column, marker in markers.items():
        found = {y: r.cells[column][metric].value for y, r in enumerate(rows) if column in r.cells}
        name = escape_label(column.name)
        traces.append(
            {"type": "scatter", "mode": "markers", "name": name, "marker": marker}
            | {"x": list(found.values()), "y": list(found)}
            | {"hovertemplate": f"{name}: %{{x:.2%}}<extra></extra>"}
        )
    return Chart(
        metric_title(metric),
        run.name,
        "The best mean is on top. Grey discs mark the mean over the OOD datasets.",
        drawing(
            traces,
            130 + row_height(names, 20) * max(len(rows), len(traces)),
            showlegend=True,
            xaxis=percent_axis(METRICS[metric].label),
            yaxis=named_axis(names, range=[len(rows) - 0.4, -0.6], showgrid=True),
        ),
        ("score", "dataset", metric, "two_std"),
        lambda: _metric_rows(rows, metric),
    )


def metric_bars(run: RunResults, scores: Sequence[str], metric: str) -> Chart:
    """Bar chart of one metric by dataset (Xia & Bouganis, Figure 1). Member scores are outlined."""
    columns = run.summary.columns
    rows = [row for score in scores for row in run.summary.rows if row.score == score]
    traces = []
    for row in rows:
        cells = {x: row.cells[each][metric] for x, each in enumerate(columns) if each in row.cells}
        colour, name = colours_of(run.store).score(row.score), escape_label(row_title(row))
        # Not hatched, since Chrome turns a pattern into a bitmap in a PDF.
        outlined = {"color": faded(colour, 0.2), "line": {"color": colour, "width": 2}}
        spreads = [cell.spread for cell in cells.values()]
        traces.append(
            {
                "type": "bar",
                "name": name,
                "x": list(cells),
                "y": [cell.value for cell in cells.values()],
                "marker": outlined if row.single else {"color": colour},
                "error_y": {"array": spreads, "visible": any(spreads), "color": GREY, "width": 3},
                "hovertemplate": f"{name}: %{{y:.2%}}<extra></extra>",
            }
        )
    return Chart(
        metric_title(metric),
        run.name,
        "Figure 1 of Xia & Bouganis. If the members' disagreement revealed OOD images, mutual "
        "information would beat single entropy, and ensemble entropy would beat average entropy. "
        "Outlined bars are the single members' mean, with whiskers of two standard deviations.",
        drawing(
            traces,
            showlegend=True,
            barmode="group",
            bargap=0.25,
            xaxis=named_axis([column.name for column in columns], "OOD data"),
            yaxis=percent_axis(METRICS[metric].label, rangemode="nonnegative"),
        ),
        ("score", "dataset", metric, "two_std"),
        lambda: _metric_rows(rows, metric),
    )


def difference_chart(ranking: Ranking) -> Chart:
    """Plot each leading score's AUROC difference from the best. Tied scores are filled dots."""
    standings = ranking.standings[:_MOST_DIFFERENCES]
    names = [ranking.title(each.candidate) for each in standings]
    traces = []
    for tied, title, colour, symbol in (
        (True, "Best, or tied with it", BLUE, "circle"),
        (False, "Worse", GREY, "circle-open"),
    ):
        found = {y: each.difference for y, each in enumerate(standings) if each.tied == tied}
        margins = [100 * (each.high - each.value) for each in found.values()]
        traces.append(
            {
                "type": "scatter",
                "mode": "markers",
                "name": title,
                "x": [100 * each.value for each in found.values()],
                "y": list(found),
                "text": [wrap_label(names[y]) for y in found],
                "marker": {"color": colour, "symbol": symbol, "size": 9},
                "error_x": {"array": margins, "color": colour, "width": 0, "thickness": 2},
                "hovertemplate": "%{text}: %{x:.2f} points<extra></extra>",
            }
        )
    across = axis("Difference from the best mean AUROC, percentage points", zeroline=True)
    part = f": the first {_MOST_DIFFERENCES}" if len(ranking.standings) > _MOST_DIFFERENCES else ""
    return Chart(
        f"Distance from the best{part}",
        f"{', '.join(ranking.runs)} · means over {comma_list(ranking.datasets)}",
        "Bars are paired 95% intervals. The verdict also allows for how many pairs were "
        "compared, so a tied score's bar may not reach zero.",
        drawing(
            traces,
            110 + row_height(names, 24) * max(len(names), 4),
            showlegend=True,
            xaxis=across | {"zerolinecolor": GREY},
            yaxis=named_axis(names, range=[len(names) - 0.4, -0.6]),
        ),
        ("score", "difference", "low", "high", "p_value", "p_corrected"),
        lambda: [
            (ranking.title(each.candidate), *each.difference, each.p_value, each.p_corrected)
            for each in ranking.standings
        ],
    )


def score_titles(store: Store, experiment: Experiment) -> dict[str, str]:
    """Return the labels of an experiment's scores, with the parts of uncertainty first."""
    titles = PARTS | store.score_labels(experiment.arms[0].runs[0]) | PARTS
    scored = {score for arm in experiment.arms for score, _, _ in arm.metrics}
    if not scored:
        raise UserError(
            f"No run of {experiment.name} has metrics yet. Run `{command('experiment', FILE)}` "
            "again."
        )
    return {score: title for score, title in titles.items() if score in scored}


def method_bars(experiment: Experiment, score: str, metric: str, score_title: str = "") -> Chart:
    """Bar chart of each method's metric by dataset, with one standard error as the whisker."""
    traces = []
    for place, arm in enumerate(experiment.arms):
        found, name = experiment.estimates(arm, score, metric), escape_label(arm.name)
        errors = [each.error for each in found.values()]
        traces.append(
            {"type": "bar", "name": name, "marker": {"color": nth_colour(place)}}
            | {"x": list(found), "y": [each.mean for each in found.values()]}
            | {"error_y": {"array": errors, "visible": any(errors), "color": GREY, "width": 3}}
            | {"hovertemplate": f"{name}: %{{y:.2%}}<extra></extra>"}
        )
    return Chart(
        f"{score_title or PARTS.get(score, score)}, {metric_title(metric)}",
        f"Experiment {experiment.name}",
        "Bars are the mean over the repeats, and whiskers one standard error.",
        drawing(
            traces,
            showlegend=True,
            barmode="group",
            bargap=0.25,
            xaxis=named_axis([column.name for column in experiment.columns], "OOD data"),
            yaxis=percent_axis(METRICS[metric].label, rangemode="nonnegative"),
        ),
        ("method", "repeats", "dataset", metric, "standard_error"),
        lambda: [
            (arm.name, len(arm.runs), column.name, each.mean, each.error)
            for column in experiment.columns
            for arm in experiment.arms
            if (each := arm.metrics.get((score, column, metric)))
        ],
    )


def uncertainty_parts(experiment: Experiment) -> Chart:
    """Stacked bars of aleatoric and epistemic uncertainty, with a panel for each method."""
    arms, datasets = experiment.arms, experiment.datasets
    panels = Panels([arm.name for arm in arms], 3, 60 + row_height(datasets, 22) * len(datasets))
    parts = [score for score in PARTS if score != TOTAL]
    traces: list[Spec] = []
    for score, colour in zip(parts, (faded(GREY, 0.6), RED), strict=True):
        name, in_legend = PARTS[score], False
        for place, arm in enumerate(arms):
            nats = {
                y: arm.nats[score, d].mean for y, d in enumerate(datasets) if (score, d) in arm.nats
            }
            traces.append(
                {"type": "bar", "orientation": "h", "x": list(nats.values()), "y": list(nats)}
                | {"name": name, "legendgroup": name, "showlegend": bool(nats) and not in_legend}
                | {"marker": {"color": colour}}
                | {"hovertemplate": f"{name}: %{{x:.3f}} nats<extra></extra>"}
                | panels.of(place)
            )
            in_legend |= bool(nats)
    names = named_axis(datasets, range=[len(datasets) - 0.4, -0.6])
    nats_axis = axis("Mean uncertainty (nats)")
    return Chart(
        "Total uncertainty, split into its parts",
        f"Experiment {experiment.name}",
        "The mean over each dataset. The aleatoric part is the members' average entropy, and the "
        "epistemic part their disagreement, which one network cannot have.",
        panels.drawing(traces, nats_axis, names, barmode="stack", showlegend=True),
        ("method", "score", "dataset", "mean_nats", "standard_error"),
        lambda: [
            (arm.name, *where, each.mean, each.error)
            for arm in arms
            for where, each in arm.nats.items()
        ],
    )


def _metric_rows(rows: Sequence[Row], metric: str) -> list[Sequence[object]]:
    return [
        (row.score, column.name, cells[metric].value, cells[metric].spread)
        for row in rows
        for column, cells in row.cells.items()
    ]
