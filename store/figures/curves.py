"""Charts of ROC, precision-recall and risk-coverage curves."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import NamedTuple

import numpy as np

from store.analysis.curves import Curve, RunSeries
from store.analysis.reliability import SelectiveCurve
from store.analysis.run_results import RunResults, series_title
from store.figures.chart import (
    THRESHOLD_HOVER,
    Chart,
    Panels,
    Spec,
    drawing,
    escape_label,
    legend_key,
    percent_axis,
    ribbon,
    threshold_trace,
    wrap_label,
)
from store.figures.colours import BLUE, GREY, PALETTE, RED, colours_of, faded, nth_dash
from store.records import Series
from store.stats.curves import Kind, Positive
from store.stats.decisions import Selective
from store.stats.metrics import Sorted

CURVE_TITLES = {"roc": "ROC", "pr": "Precision-recall"}
_AXES = {
    ("roc", "ood"): ("ID flagged (false positive rate)", "OOD flagged (true positive rate)"),
    ("roc", "id"): ("OOD accepted (false positive rate)", "ID accepted (true positive rate)"),
    ("pr", "ood"): ("OOD flagged (recall)", "OOD among the flagged (precision)"),
    ("pr", "id"): ("ID accepted (recall)", "ID among the accepted (precision)"),
}
_MARKS = {"95% of ID accepted": "", "95% of OOD flagged": "-open"}
"""The two operating points, and the suffix that makes the score's marker filled or open."""


_RISK_HOVER = f"{THRESHOLD_HOVER}<br>Accepted %{{x:.2%}}<br>Error %{{y:.2%}}<extra></extra>"


class _Style(NamedTuple):
    colour: str
    dash: str
    symbol: str

    @property
    def line(self) -> Spec:
        return {"color": self.colour, "dash": self.dash, "width": 2}

    @property
    def marker(self) -> Spec:
        return {"color": self.colour, "symbol": self.symbol, "size": 9}


def detection_curve_chart(
    curves: Sequence[Curve], kind: Kind, positive: Positive, log_x: bool = False
) -> Chart:
    """Plot ROC or precision-recall curves, with a panel for each dataset."""
    datasets = list(dict.fromkeys(curve.dataset for curve in curves))
    panels = Panels(datasets, 3, 330 if len(datasets) <= 3 else 260)
    x_title, y_title = _AXES[kind, positive]
    hover = f"{THRESHOLD_HOVER}<br>{x_title}: %{{x:.2%}}<br>{y_title}: %{{y:.2%}}"
    styles = _styles({curve.name: (curve.run, curve.series) for curve in curves})
    behind: list[Spec] = []
    marks: list[Spec] = []
    traces: list[Spec] = []
    for curve in curves:
        name, style = escape_label(curve.name), styles[curve.name]
        shared = panels.of(datasets.index(curve.dataset)) | {"legendgroup": name}
        if curve.members:
            shown = curve.members.x > 0 if log_x else slice(None)
            x, low, high = (column[shown] for column in curve.members)
            behind.append(ribbon(x, low, high, faded(style.colour, 0.2)) | shared)
        shared |= {"name": name, "showlegend": False}
        heading = f"<b>{wrap_label(curve.name)}</b>"
        # Precision doesn't change linearly between two thresholds, so it is drawn in steps.
        shape = "vh" if kind == "pr" else "linear"
        look: Spec = {
            "line": style.line | {"shape": shape},
            "hovertemplate": f"{heading}<br>{hover}<extra></extra>",
        }
        traces.append(threshold_trace(curve.points, "lines") | shared | look)
        look = {
            "marker": style.marker | {"symbol": [style.symbol + end for end in _MARKS.values()]},
            "text": [*_MARKS],
            "hovertemplate": f"{heading}<br>%{{text}}<br>{hover}<extra></extra>",
        }
        marks.append(threshold_trace(curve.marks, "markers") | shared | look)
    # Last, so that they are on top, and take the hover from the lines' own points.
    traces += marks
    traces += [
        legend_key(name, "lines+markers", line=style.line, marker=style.marker)
        | {"legendgroup": escape_label(name)}
        for name, style in styles.items()
    ]
    traces += [
        legend_key(name, "markers", marker={"color": GREY, "size": 9, "symbol": f"circle{end}"})
        for name, end in _MARKS.items()
    ]
    scale: Spec = {"type": "log", "dtick": 1} if log_x else {"range": [-0.02, 1.02]}
    axes = percent_axis(x_title, **scale), percent_axis(y_title, range=[-0.02, 1.02])
    corner = "left" if kind == "roc" else "right"
    reading = f"Nearer the top {corner} is better."
    if behind:
        reading += " A band spans the single members."
    if kind == "pr":
        reading += " Precision depends on the datasets' sizes."
    return Chart(
        CURVE_TITLES[kind],
        ", ".join(dict.fromkeys(curve.run.name for curve in curves)),
        reading,
        panels.drawing(behind + traces, *axes, showlegend=True),
        ("dataset", "detector", "threshold", x_title, y_title),
        lambda: _rows(curves),
    )


def risk_coverage(
    run: RunResults,
    series: Series,
    selective: Selective,
    ood: Sequence[str],
    prevalence: float,
    threshold: float | None,
) -> Chart:
    """Plot error against coverage: on ID alone, and mixed with OOD at some `prevalence`."""
    inputs: list[tuple[str, str, Sorted | None]] = [("ID only", BLUE, None)]
    if ood and prevalence:
        pool = Sorted(np.concatenate(list(run.values(series, ood).values())))
        inputs.append((f"With {100 * prevalence:g}% OOD", RED, pool))
    curves, traces = {}, []
    for name, colour, mixed in inputs:
        curves[name] = selective.curve(mixed, prevalence)
        shared = {
            "name": escape_label(name),
            "legendgroup": escape_label(name),
            "hovertemplate": _RISK_HOVER,
        }
        line = {"color": colour, "width": 2}
        traces.append(threshold_trace(curves[name], "lines") | shared | {"line": line})
        if threshold is not None:
            point = selective.at(np.array([threshold]), mixed, prevalence)
            look = {"marker": {"color": colour, "size": 11}, "showlegend": False}
            traces.append(threshold_trace(point, "markers") | shared | look)
    return Chart(
        "Risk and coverage",
        f"{run.name} · {series_title(run, series)}",
        "Lower is better. An accepted OOD image is an error."
        + ("" if threshold is None else " Dots mark the threshold."),
        _risk_drawing(traces, 340),
        ("inputs", "coverage", "risk", "threshold"),
        lambda: [
            (name, *point) for name, curve in curves.items() for point in np.array(curve).T.tolist()
        ],
    )


def risk_coverage_by_score(
    run: RunResults, curves: Sequence[SelectiveCurve], dataset: str
) -> Chart:
    """Plot several scores' risk-coverage curves on one labelled dataset."""
    traces = []
    names = [f"{series_title(run, each.series)}: {each.aurc:.2%}" for each in curves]
    styles = _styles({name: (run, each.series) for name, each in zip(names, curves, strict=True)})
    for label, curve in zip(names, curves, strict=True):
        name, style = escape_label(label), styles[label]
        look = {"line": style.line, "marker": style.marker | {"size": 7, "maxdisplayed": 6}}
        words = {
            "name": name,
            "legendgroup": name,
            "hovertemplate": f"<b>{name}</b><br>{_RISK_HOVER}",
        }
        traces.append(threshold_trace(curve.points, "lines+markers") | words | look)
    return Chart(
        "Risk and coverage",
        f"{run.name} · {dataset} · the legend gives the AURC",
        "The lowest scores are accepted first. Lower is better; the legend gives the area, AURC.",
        _risk_drawing(traces, 440),
        ("score", "member", "coverage", "risk", "threshold"),
        lambda: [
            (*each.series, *point) for each in curves for point in np.array(each.points).T.tolist()
        ],
    )


def _styles(lines: Mapping[str, RunSeries]) -> dict[str, _Style]:
    """Style each named line: colour and marker by its score, and the dash by its run.

    In a chart of one run, the dash tells the member instead. In a chart of several, a member's line
    takes a spare colour where the ensemble or another member already has the score's.
    """
    runs = list(dict.fromkeys(run.name for run, _ in lines.values()))
    colours = colours_of(next(iter(lines.values()))[0].store)
    series = sorted(dict.fromkeys(each for _, each in lines.values()), key=lambda s: s.member or 0)
    members = list(dict.fromkeys(each.member for each in series))
    colour = {each: colours.score(each.score) for each in series}
    if len(runs) > 1:
        spare, taken = cycle(sorted(PALETTE, key=lambda each: each in colour.values())), set()
        for each in series:
            colour[each] = next(spare) if colour[each] in taken else colour[each]
            taken.add(colour[each])
    return {
        name: _Style(
            colour[each],
            nth_dash(runs.index(run.name) if len(runs) > 1 else members.index(each.member)),
            colours.score_symbol(each.score),
        )
        for name, (run, each) in lines.items()
    }


def _rows(curves: Sequence[Curve]) -> Iterator[Sequence[object]]:
    for curve in curves:
        for x, y, threshold in zip(*(column.tolist() for column in curve.points), strict=True):
            yield curve.dataset, curve.name, threshold, x, y
        if curve.members:
            for x, low, high in zip(*(column.tolist() for column in curve.members), strict=True):
                yield curve.dataset, f"{curve.name}: lowest member", None, x, low
                yield curve.dataset, f"{curve.name}: highest member", None, x, high


def _risk_drawing(traces: Sequence[Spec], height: int) -> Spec:
    return drawing(
        traces,
        height,
        showlegend=True,
        xaxis=percent_axis("Images accepted (coverage)", range=[0, 1.02]),
        yaxis=percent_axis("Error among the accepted (risk)", rangemode="tozero"),
    )
