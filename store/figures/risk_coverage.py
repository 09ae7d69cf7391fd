"""The risk-coverage curve of a classifier that answers only where a score accepts."""

from collections.abc import Sequence

import numpy as np

from store.analysis.run_results import RunResults
from store.analysis.titles import series_title
from store.figures.canvas import Chart, drawing, label, percent_axis, threshold_trace
from store.figures.colours import BLUE, nth
from store.records import Series
from store.stats.decisions import Selective
from store.stats.metrics import Sorted

_HOVER = "Threshold %{customdata:.6g}<br>Accepted %{x:.2%}<br>Error %{y:.2%}<extra></extra>"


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
        drawing(
            traces,
            340,
            showlegend=True,
            xaxis=percent_axis("Images accepted (coverage)", range=[0, 1.02]),
            yaxis=percent_axis("Error among the accepted (risk)", rangemode="tozero"),
        ),
        ("inputs", "coverage", "risk", "threshold"),
        lambda: [
            (name, *point) for name, curve in curves.items() for point in np.array(curve).T.tolist()
        ],
    )
