"""Charts of ROC, precision-recall and risk-coverage curves."""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from store.analysis.curves import Curve
from store.analysis.reliability import SelectiveCurve
from store.analysis.run_results import RunResults, series_title
from store.figures.chart import (
    BLUE,
    DASHES,
    GREY,
    PALETTE,
    THRESHOLD_HOVER,
    Chart,
    Panels,
    Spec,
    colours_of,
    drawing,
    escape_label,
    faded,
    nth_colour,
    percent_axis,
    ribbon,
    threshold_trace,
)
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
_MARKS = {"95% of ID accepted": "circle", "95% of OOD flagged": "diamond"}


_RISK_HOVER = f"{THRESHOLD_HOVER}<br>Accepted %{{x:.2%}}<br>Error %{{y:.2%}}<extra></extra>"


def detection_curve_chart(
    curves: Sequence[Curve], kind: Kind, positive: Positive, log_x: bool = False
) -> Chart:
    """Plot ROC or precision-recall curves, with a panel for each dataset."""
    datasets = list(dict.fromkeys(curve.dataset for curve in curves))
    panels = Panels(datasets, 3, 330 if len(datasets) <= 3 else 260)
    x_title, y_title = _AXES[kind, positive]
    hover = f"{THRESHOLD_HOVER}<br>{x_title}: %{{x:.2%}}<br>{y_title}: %{{y:.2%}}"
    styles = _styles(curves)
    behind: list[Spec] = []
    marks: list[Spec] = []
    traces: list[Spec] = []
    listed: set[str] = set()
    for curve in curves:
        name, (colour, dash) = escape_label(curve.name), styles[curve.name]
        shared = panels.of(datasets.index(curve.dataset)) | {"legendgroup": name}
        if curve.members:
            shown = curve.members.x > 0 if log_x else slice(None)
            x, low, high = (column[shown] for column in curve.members)
            behind.append(ribbon(x, low, high, faded(colour, 0.2)) | shared)
        shared |= {"name": name, "hovertemplate": f"<b>{name}</b><br>{hover}<extra></extra>"}
        # Precision doesn't change linearly between two thresholds, so it is drawn in steps.
        shape = "vh" if kind == "pr" else "linear"
        line = {"color": colour, "dash": dash, "width": 2, "shape": shape}
        marker = {"color": colour, "size": 9, "symbol": list(_MARKS.values())}
        look = {"line": line, "showlegend": name not in listed}
        traces.append(threshold_trace(curve.points, "lines") | shared | look)
        words = f"<b>{name}</b><br>%{{text}}<br>{hover}<extra></extra>"
        look = {"marker": marker, "showlegend": False, "text": [*_MARKS], "hovertemplate": words}
        marks.append(threshold_trace(curve.marks, "markers") | shared | look)
        listed.add(name)
    # Last, so that they are on top, and take the hover from the lines' own points.
    traces += marks
    traces += [
        {"type": "scatter", "x": [None], "y": [None], "mode": "markers", "name": name}
        | {"marker": {"color": GREY, "size": 9, "symbol": symbol}}
        for name, symbol in _MARKS.items()
    ]
    scale: Spec = {"type": "log", "dtick": 1} if log_x else {"range": [-0.02, 1.02]}
    axes = percent_axis(x_title, **scale), percent_axis(y_title, range=[-0.02, 1.02])
    corner = "left" if kind == "roc" else "right"
    reading = f"Nearer the top {corner} is better; hover for the threshold."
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
        inputs.append((f"With {100 * prevalence:g}% OOD", nth_colour(4), pool))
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
        "Lower is better. An accepted OOD image is an error; dots mark the threshold.",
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
    for series, points, aurc in curves:
        name = escape_label(f"{series_title(run, series)}: {aurc:.2%}")
        dash = DASHES[1 + (series.member - 1) % (len(DASHES) - 1)] if series.member else DASHES[0]
        line = {"color": colours_of(run.store).score(series.score), "width": 2, "dash": dash}
        words = {
            "name": name,
            "legendgroup": name,
            "hovertemplate": f"<b>{name}</b><br>{_RISK_HOVER}",
        }
        traces.append(threshold_trace(points, "lines") | words | {"line": line})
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


def _styles(curves: Sequence[Curve]) -> dict[str, tuple[str, str]]:
    """Assign each line a distinct (colour, dash). Ensemble scores get the solid lines first.

    A line keeps its score's colour until that colour runs out of dash styles.
    """
    styles: dict[str, tuple[str, str]] = {}
    wanted = {
        curve.name: colours_of(curve.run.store).score(curve.series.score)
        for curve in sorted(curves, key=lambda curve: curve.series.member is not None)
    }
    spare = sorted(PALETTE, key=lambda colour: colour in wanted.values())
    for name, colour in wanted.items():
        free = (each for each in product([colour, *spare], DASHES) if each not in styles.values())
        styles[name] = next(free, (GREY, DASHES[0]))
    return styles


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
