"""Histograms of one score: by dataset, by right and wrong predictions, and by class."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from store.analysis.filters import Outcome, SampleFilter, ScoreRange
from store.analysis.reliability import IdPredictions
from store.analysis.run_results import RunResults, axis_title
from store.figures.chart import (
    Chart,
    Click,
    Spec,
    axis,
    drawing,
    escape_label,
    named_axis,
    percent_axis,
    row_height,
)
from store.figures.colours import BLUE, GREY, colours_of, faded
from store.records import ID, Series
from store.stats.histograms import Bins, Counts, can_log, prefers_log_axis
from store.stats.metrics import Values

DEFAULT_CLASS_COUNT = 12
_DASHES = {"right": "solid", "wrong": "dot", "no label": "longdash"}
_OVERLAP = "The less ID and OOD overlap, the better the score."


class Group(NamedTuple):
    """The histogram of a dataset, or of a part of one. It has at least one sample."""

    name: str
    colour: str
    counts: Counts
    samples: SampleFilter
    dash: str = "solid"


class Histograms:
    """Histograms of one score on several datasets, with shared bins.

    With `log_x` None, the score's axis is logarithmic where a linear one would be crowded.
    """

    def __init__(
        self,
        run: RunResults,
        series: Series,
        datasets: Sequence[str],
        log_x: bool | None = None,
        bins: int = 80,
    ) -> None:
        self._run, self._series, self._axis = run, series, axis_title(run, series)
        values = run.values(series, datasets)
        if log_x is None:
            log_x = can_log(values.values()) and prefers_log_axis(values.values())
        self.bins = Bins.over(values.values(), bins, log_x)
        self._overflows = any(each.min() < self.bins.low for each in values.values())
        colours = colours_of(run.store)
        self._groups = [
            Group(
                name,
                colours.dataset(name),
                self.bins.counts(each),
                SampleFilter((name,)),
                colours.dataset_dash(name),
            )
            for name, each in values.items()
        ]

    @property
    def spiked(self) -> bool:
        """Whether one bin is so tall that a linear axis would flatten the other datasets."""
        peaks = [group.counts.max() / group.counts.sum() for group in self._groups]
        return bool(max(peaks) > max(0.5, 6 * np.median(peaks)))

    def overlaid(
        self,
        log_y: bool | None = None,
        parts: Mapping[Outcome, Values] | None = None,
        threshold: float | None = None,
    ) -> Chart:
        """Plot the normalised histograms on one axis. `parts` replaces `id` with its subsets."""
        groups = self._groups
        if parts:
            groups = self._replacing_id(
                Group(
                    f"{ID}, {outcome} ({len(part):,})",
                    BLUE,
                    self.bins.counts(part),
                    SampleFilter((ID,), prediction=outcome),
                    _DASHES[outcome],
                )
                for outcome, part in parts.items()
            )
        log_y = self.spiked if log_y is None else log_y
        drawn = _overlaid(groups, self.bins, self._axis, log_y, threshold)
        if threshold is None:
            reading = f"{_OVERLAP} Each group's bins add up to 100%."
            return self._chart("Histograms", reading, drawn, groups)
        reading = "ID to the right of the line is a false alarm; OOD to its left is a miss."
        return self._chart("Where the threshold cuts", reading, drawn, groups)

    def by_class(self, on_id: IdPredictions, classes: Mapping[int, Values]) -> Chart:
        """Ridge plot with a row for each ID class, then a row for each other dataset."""
        kind = "id predicted" if on_id.classes is None else "id"
        names, parts = [on_id.class_name(index) for index in classes], []
        for name, (index, values) in zip(names, classes.items(), strict=True):
            label = f"{kind}: {name}" if names.count(name) == 1 else f"{kind}: {name} ({index})"
            samples = SampleFilter((ID,), class_index=index)
            parts.append(Group(label, BLUE, self.bins.counts(values), samples))
        groups = self._replacing_id(parts)
        reading = f"{_OVERLAP} Each row is scaled to its own peak."
        return self._chart("Histograms", reading, _ridges(groups, self.bins, self._axis), groups)

    def _replacing_id(self, parts: Iterable[Group]) -> list[Group]:
        own = [part for part in parts if part.counts.any()]
        return own + [group for group in self._groups if group.name != ID]

    def _chart(self, title: str, reading: str, drawn: Spec, groups: Sequence[Group]) -> Chart:
        """Caption a drawing with a trace for each group: its `_steps`, then any floor."""

        def images(click: Click) -> SampleFilter:
            last = self.bins.count - 1
            index = [*np.arange(last + 1).repeat(2).tolist(), last, 0][click.point]
            scores = ScoreRange.of_bin(self._series, self.bins, index)
            return replace(groups[click.trace].samples, ranges=(scores,))

        if self._overflows:
            reading += " The first bin also holds all smaller scores."
        header = ("group", "from", "to", "samples")
        subject = f"{self._run.name} · {self._axis}"
        rows = partial(_rows, groups, self.bins)
        return Chart(title, subject, reading, drawn, header, rows, images=images)


def _rows(groups: Sequence[Group], bins: Bins) -> Iterator[tuple[str, float, float, int]]:
    edges = bins.edges.tolist()
    for group in groups:
        for low, high, count in zip(edges, edges[1:], group.counts.tolist(), strict=False):
            yield group.name, low, high, count


def _steps(group: Group, bins: Bins) -> Spec:
    """Build the trace of a step histogram, without its y values."""
    name = escape_label(group.name)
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
    """Return a log axis. Short ranges get ticks at 1, 2 and 5, since Plotly's would overlap."""
    scale: Spec = {"type": "log", "tickformat": ".6~g"}
    low, high = math.log10(bins.low), math.log10(bins.high)
    if 1 <= high - low <= 3.5:
        decades = range(math.floor(low), math.ceil(high))
        scale["tickvals"] = [digit * 10.0**decade for decade in decades for digit in (1, 2, 5)]
    return scale


def _overlaid(
    groups: Sequence[Group], bins: Bins, title: str, log_y: bool, threshold: float | None
) -> Spec:
    opacity = 0.22 if len(groups) <= 4 else 0.08
    traces = [
        _steps(group, bins)
        | {"y": (group.counts / group.counts.sum()).repeat(2).astype(np.float32)}
        | {"fill": "tozeroy", "fillcolor": faded(group.colour, opacity)}
        for group in groups
    ]
    scale: Spec = {"type": "log", "dtick": 1} if log_y else {"rangemode": "tozero"}
    return drawing(
        traces,
        440 if threshold is None else 320,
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


def _ridges(groups: Sequence[Group], bins: Bins, title: str) -> Spec:
    """Build a ridge plot with the first group on top. Each row is scaled to its own peak."""
    traces = []
    for place, group in enumerate(groups):
        floor = len(groups) - 1 - place
        heights = floor + 0.9 * (group.counts / group.counts.max()).repeat(2)
        steps = _steps(group, bins)
        # The outline returns along the floor, through the outer corners of the end bins.
        closed = {
            "x": np.r_[steps["x"], bins.high, bins.low],
            "y": np.r_[heights, floor, floor].astype(np.float32),
            "customdata": np.r_[steps["customdata"], steps["customdata"][[-1, 0]]],
        }
        look = {"fill": "toself", "fillcolor": faded(group.colour, 0.35), "hoveron": "points"}
        traces.append(steps | closed | look)
    names = [f"{group.name} ({group.counts.sum():,})" for group in reversed(groups)]
    return drawing(
        traces,
        max(260, 90 + row_height(names, 32) * len(groups)),
        showlegend=False,
        margin={"l": 10, "r": 16, "t": 4, "b": 50},
        xaxis=_score_axis(title, bins),
        yaxis=named_axis(names, range=[-0.2, len(groups)]),
    )
