"""The risk-coverage curve of a classifier that answers only where a score accepts."""

from collections.abc import Sequence

import numpy as np

from store.analysis.run_results import RunResults
from store.analysis.selective import SelectiveCurve
from store.analysis.titles import series_title
from store.figures.canvas import (
    THRESHOLD_HOVER,
    Chart,
    Spec,
    drawing,
    label,
    percent_axis,
    threshold_trace,
)
from store.figures.colours import BLUE, DASHES, colours_of, nth
from store.records import Series
from store.stats.decisions import Selective
from store.stats.metrics import Sorted

_HOVER = f"{THRESHOLD_HOVER}<br>Accepted %{{x:.2%}}<br>Error %{{y:.2%}}<extra></extra>"


def risk_coverage(
    run: RunResults,
    series: Series,
    selective: Selective,
    ood: Sequence[str],
    prevalence: float,
    threshold: float | None,
) -> Chart:
    """Error against coverage: on ID alone, and with a share of the pooled `ood` sets mixed in."""
    inputs: list[tuple[str, str, Sorted | None]] = [("ID only", BLUE, None)]
    if ood and prevalence:
        pool = Sorted(np.concatenate(list(run.values(series, ood).values())))
        inputs.append((f"With {100 * prevalence:g}% OOD", nth(4), pool))
    curves, traces = {}, []
    for name, colour, mixed in inputs:
        curves[name] = selective.curve(mixed, prevalence)
        shared = {"name": label(name), "legendgroup": label(name), "hovertemplate": _HOVER}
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
        _drawing(traces, 340),
        ("inputs", "coverage", "risk", "threshold"),
        lambda: [
            (name, *point) for name, curve in curves.items() for point in np.array(curve).T.tolist()
        ],
    )


def risk_coverage_by_score(
    run: RunResults, curves: Sequence[SelectiveCurve], dataset: str
) -> Chart:
    """Several scores' curves on one labelled dataset, each named with its AURC."""
    traces = []
    for series, points, aurc in curves:
        name = label(f"{series_title(run, series)}: {aurc:.2%}")
        dash = DASHES[1 + (series.member - 1) % (len(DASHES) - 1)] if series.member else DASHES[0]
        line = {"color": colours_of(run.store).score(series.score), "width": 2, "dash": dash}
        words = {"name": name, "legendgroup": name, "hovertemplate": f"<b>{name}</b><br>{_HOVER}"}
        traces.append(threshold_trace(points, "lines") | words | {"line": line})
    return Chart(
        "Risk and coverage",
        f"{run.name} · {dataset} · the legend gives the AURC",
        "The lowest scores are accepted first. Lower is better; the legend gives the area, AURC.",
        _drawing(traces, 440),
        ("score", "member", "coverage", "risk", "threshold"),
        lambda: [
            (*each.series, *point) for each in curves for point in np.array(each.points).T.tolist()
        ],
    )


def _drawing(traces: Sequence[Spec], height: int) -> Spec:
    return drawing(
        traces,
        height,
        showlegend=True,
        xaxis=percent_axis("Images accepted (coverage)", range=[0, 1.02]),
        yaxis=percent_axis("Error among the accepted (risk)", rangemode="tozero"),
    )
