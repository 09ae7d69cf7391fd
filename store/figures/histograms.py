"""The distribution of one score."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import plotly.graph_objects as go

from store.figures.canvas import Spec, axis, figure, label, named_axis, percent_axis
from store.figures.colours import GREY, faded
from store.stats.histograms import Bins, Counts, Values

HEADER = ("group", "from", "to", "samples")


class Group(NamedTuple):
    """The counts of a dataset, or of a part of one. It has at least one sample."""

    name: str
    colour: str
    counts: Counts
    dash: str = "solid"


def rows(groups: Sequence[Group], bins: Bins) -> Iterator[tuple[str, float, float, int]]:
    """The data of a histogram, under `HEADER`."""
    edges = bins.edges.tolist()
    for group in groups:
        for low, high, count in zip(edges, edges[1:], group.counts.tolist(), strict=False):
            yield group.name, low, high, count


def overflow_note(bins: Bins, vectors: Iterable[Values]) -> str:
    """A sentence to add where a logarithmic axis stops short of the smallest scores."""
    short = any(values.min() < bins.low for values in vectors)
    return " The first bin also holds all smaller scores." if short else ""


def spiked(groups: Sequence[Group]) -> bool:
    """Whether one bin is so tall that a linear axis would flatten the other groups."""
    peaks = [group.counts.max() / group.counts.sum() for group in groups]
    return bool(max(peaks) > max(0.5, 6 * np.median(peaks)))


def _steps(group: Group, bins: Bins) -> Spec:
    """An outline with a flat top over each bin."""
    name = label(group.name)
    return {
        "type": "scatter",
        "mode": "lines",
        "name": name,
        "x": bins.edges.repeat(2)[1:-1],
        "customdata": group.counts.repeat(2).astype(np.int32),
        "line": {"color": group.colour, "width": 1.6, "dash": group.dash},
        "hovertemplate": f"{name}: %{{customdata:,}} images near %{{x:.4g}}<extra></extra>",
    }


def _score_axis(title: str, bins: Bins) -> Spec:
    return axis(f"{title} · higher is more OOD", **(_log_scale(bins) if bins.log else {}))


def _log_scale(bins: Bins) -> Spec:
    """Over a few decades, ticks at 1, 2 and 5: Plotly's own at every digit run into each other."""
    scale: Spec = {"type": "log", "tickformat": ".6~g"}
    low, high = math.log10(bins.low), math.log10(bins.high)
    if 1 <= high - low <= 3.5:
        decades = range(math.floor(low), math.ceil(high))
        scale["tickvals"] = [digit * 10.0**decade for decade in decades for digit in (1, 2, 5)]
    return scale


def overlaid(
    groups: Sequence[Group],
    bins: Bins,
    title: str,
    *,
    log_y: bool = False,
    threshold: float | None = None,
    height: int = 440,
) -> go.Figure:
    """Histograms on one axis, each scaled to its own size, with the flagged side shaded."""
    opacity = 0.22 if len(groups) <= 4 else 0.08
    traces = [
        _steps(group, bins)
        | {"y": (group.counts / group.counts.sum()).repeat(2).astype(np.float32)}
        | {"fill": "tozeroy", "fillcolor": faded(group.colour, opacity)}
        for group in groups
    ]
    scale: Spec = {"type": "log", "dtick": 1} if log_y else {"rangemode": "tozero"}
    return figure(
        traces,
        height,
        showlegend=True,
        margin={"l": 10, "r": 16, "t": 52, "b": 50},
        xaxis=_score_axis(title, bins),
        yaxis=percent_axis("Share of the group's images", **scale),
        **({} if threshold is None else _flagged_side(bins, threshold)),
    )


def _flagged_side(bins: Bins, threshold: float) -> Spec:
    start = min(max(threshold, bins.low), bins.high)
    upright = {"yref": "paper", "y0": 0, "y1": 1, "x0": start}
    shade = {"type": "rect", "x1": bins.high, "fillcolor": faded(GREY, 0.12), "layer": "below"}
    line = {"type": "line", "x1": start, "line": {"color": GREY, "width": 2, "dash": "dash"}}
    note = {"text": "flagged →", "x": math.log10(start) if bins.log else start, "y": 1}
    note |= {"yref": "paper", "xanchor": "left", "yanchor": "bottom", "showarrow": False}
    return {
        "shapes": [upright | shade | {"line": {"width": 0}}, upright | line],
        "annotations": [note],
    }


def ridges(groups: Sequence[Group], bins: Bins, title: str) -> go.Figure:
    """A row for each group, the first on top, each scaled to its own peak."""
    traces = []
    for floor, group in enumerate(reversed(groups)):
        heights = floor + 0.9 * (group.counts / group.counts.max()).repeat(2)
        steps = _steps(group, bins)
        closed = {
            "x": bins.edges.repeat(2),
            "y": np.pad(heights, 1, constant_values=floor).astype(np.float32),
            "customdata": np.pad(steps["customdata"], 1, "edge"),
        }
        look = {"fill": "toself", "fillcolor": faded(group.colour, 0.35), "hoveron": "points"}
        traces.append(steps | closed | look)
    names = [f"{group.name} ({group.counts.sum():,})" for group in reversed(groups)]
    return figure(
        traces,
        max(260, 90 + 32 * len(groups)),
        showlegend=False,
        margin={"l": 10, "r": 16, "t": 4, "b": 50},
        xaxis=_score_axis(title, bins),
        yaxis=named_axis(names, range=[-0.2, len(groups)]),
    )
