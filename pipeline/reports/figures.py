"""The HTML report's figures, as Plotly specifications. Their size doesn't grow with the samples."""

import html
from collections.abc import Sequence
from typing import Any, NamedTuple

from store.analysis.ensembles import by_size
from store.analysis.experiments import TOTAL, Experiment
from store.analysis.run_results import RunResults
from store.analysis.summary import Row, Summary
from store.display import METRICS
from store.records import ID, Series
from store.stats.curves import Separation
from store.stats.histograms import Bins
from store.stats.metrics import Sorted

Spec = dict[str, Any]

# Okabe and Ito's set for colour-blind readers and some of Tol's, all visible in light and dark.
COLOURS = ("#2F86CE", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#8E6BD8", "#999933", "#6CC3EE")
_DASHES = ("solid", "dash", "dot", "dashdot")
_SYMBOLS = ("circle", "square", "triangle-up", "cross", "x", "star", "triangle-down")
_AT_FIRST = 5


class Figure(NamedTuple):
    """A chart under a title and a sentence on how to read it. With several views, a menu picks."""

    title: str
    reading: str
    views: dict[str, Spec]


def _text(name: str) -> str:
    """A user's name as Plotly text: no tag, no LaTeX and no hover placeholder."""
    return html.escape(name, quote=False).replace("$", "&#36;").replace("%", "&#37;")


def _axis(title: str, percent: bool = True, **settings: Any) -> Spec:
    look = {"automargin": True, "zeroline": False, "gridcolor": "rgba(136,136,136,0.22)"}
    form = {"tickformat": ".4~%", "hoverformat": ".2%"} if percent else {}
    return {"title": {"text": _text(title), "standoff": 12}} | look | form | settings


def _names(names: Sequence[str], **settings: Any) -> Spec:
    ticks = {"tickvals": list(range(len(names))), "ticktext": [_text(name) for name in names]}
    return _axis("", False, **ticks, **settings)


def _plot(traces: list[Spec], x: Spec, y: Spec, height: int = 420) -> Spec:
    margin = {"l": 10, "r": 10, "t": 30, "b": 50}
    layout = {"xaxis": x, "yaxis": y, "height": height, "margin": margin, "showlegend": True}
    return {"data": traces, "layout": layout}


def _line(place: int, name: str, x: Sequence[float], y: Sequence[float], **more: Any) -> Spec:
    cycle, index = divmod(place, len(COLOURS))
    line = {"color": COLOURS[index], "dash": _DASHES[cycle % len(_DASHES)], "width": 2}
    points = {"x": [float(f"{v:.8g}") for v in x], "y": [float(f"{v:.8g}") for v in y]}
    return {"type": "scatter", "mode": "lines", "name": _text(name), "line": line} | points | more


def _shown(place: int) -> Spec:
    return {"visible": place < _AT_FIRST or "legendonly"}


def _title(row: Row) -> str:
    return row.label + " (single)" * row.single


def run_figures(run: RunResults, summary: Summary, metrics: Sequence[str]) -> list[Figure]:
    """The figures of the scores that a summary has."""
    if not summary.rows:
        return []
    order = {score: place for place, score in enumerate(run.ranked_scores)}
    rows = sorted(summary.rows, key=lambda row: (row.single, order[row.score]))
    lines = {
        row.label + (f", member {member}" if member else ""): Series(row.score, member)
        for row in rows
        for member in [run.members(row.score)[0] if row.single else None]
    }
    figures = [
        Figure(
            "Scores by dataset",
            "The best mean is on top. Diamonds mark the mean over the OOD datasets.",
            {METRICS[metric].label: _dots(summary, metric) for metric in metrics},
        ),
        Figure(
            "ROC curves",
            "Nearer the top left is better. Click the legend to show or hide a score.",
            _curves(run, lines),
        ),
        Figure(
            "Distributions",
            "The less an OOD dataset overlaps id, the better the score.",
            {name: _histogram(run, name, series) for name, series in lines.items()},
        ),
        Figure(
            "Ensemble size",
            "The mean over the OOD datasets, and over the measured subsets of each size.",
            {METRICS[m].label: plot for m in metrics if (plot := _sizes(run, rows, m))},
        ),
    ]
    return [figure for figure in figures if figure.views]


def _dots(summary: Summary, metric: str) -> Spec:
    mean, sign = summary.columns[0], -1 if METRICS[metric].higher_is_better else 1
    rows = sorted(
        summary.rows, key=lambda r: sign * r.cells[mean][metric].value if mean in r.cells else 2
    )
    traces = []
    for place, column in enumerate([mean, *(c for c in summary.columns if not c.is_mean)]):
        found = {y: r.cells[column][metric].value for y, r in enumerate(rows) if column in r.cells}
        colour, symbol = COLOURS[place % len(COLOURS)], _SYMBOLS[(place - 1) % len(_SYMBOLS)]
        marker = {"color": colour, "symbol": symbol, "size": 8}
        if column is mean:
            marker = {"color": "#8A8F98", "symbol": "diamond", "size": 11}
        look = {"type": "scatter", "mode": "markers", "name": _text(column.name), "marker": marker}
        traces.append(look | {"x": list(found.values()), "y": list(found)})
    names = _names([_title(row) for row in rows], range=[len(rows) - 0.4, -0.6])
    return _plot(traces, _axis(METRICS[metric].label), names, 130 + 20 * len(rows))


def _curves(run: RunResults, lines: dict[str, Series]) -> dict[str, Spec]:
    traces: dict[str, list[Spec]] = {name: [] for name in run.named("ood")}
    for place, (name, series) in enumerate(lines.items()):
        values = run.values(series, [ID, *traces])
        inliers = Sorted(values.pop(ID))
        for dataset, outliers in values.items():
            x, y, _ = Separation(inliers, Sorted(outliers)).curve("roc", "ood")
            traces[dataset].append(_line(place, name, x.tolist(), y.tolist(), **_shown(place)))
    axes = _axis("ID flagged", range=[-0.01, 1.01]), _axis("OOD flagged", range=[-0.01, 1.01])
    return {dataset: _plot(own, *axes, 480) for dataset, own in traces.items() if own}


def _histogram(run: RunResults, name: str, series: Series) -> Spec:
    values = run.values(series, [ID, *run.named("ood"), *run.named("shift")])
    bins, traces = Bins.over(values.values(), 60), []
    for place, (dataset, own) in enumerate(values.items()):
        shares = (bins.counts(own) / len(own)).tolist()
        trace = _line(place, dataset, bins.edges.tolist(), [*shares, shares[-1]])
        trace["line"]["shape"] = "hv"
        traces.append(trace)
    return _plot(traces, _axis(name, False), _axis("Share of the dataset", rangemode="tozero"))


def _sizes(run: RunResults, rows: list[Row], metric: str) -> Spec | None:
    found = by_size(run, run.named("ood"), metric)
    traces = [
        _line(place, row.label, [s.size for s in sizes], [s.mean for s in sizes], **_shown(place))
        | {"mode": "lines+markers"}
        for place, row in enumerate(rows)
        if not row.single and len(sizes := found.get(row.score, [])) > 1
    ]
    axes = _axis("Members", False, dtick=1), _axis(METRICS[metric].label)
    return _plot(traces, *axes) if traces else None


def experiment_figures(experiment: Experiment, metrics: Sequence[str]) -> list[Figure]:
    """The methods side by side."""
    views = {}
    for metric in metrics:
        traces = [
            {
                "type": "bar",
                "name": _text(arm.name),
                "x": list(found),
                "y": [each.mean for each in found.values()],
                "error_y": {"array": [each.error for each in found.values()], "color": "#8A8F98"},
                "marker": {"color": COLOURS[place % len(COLOURS)]},
            }
            for place, arm in enumerate(experiment.arms)
            if (found := experiment.estimates(arm, TOTAL, metric))
        ]
        if traces:
            names = _names([column.name for column in experiment.columns], showgrid=False)
            views[METRICS[metric].label] = _plot(traces, names, _axis(METRICS[metric].label))
    reading = "Total uncertainty as the score. Whiskers are one standard error over the repeats."
    return [Figure("Methods by dataset", reading, views)] if views else []
