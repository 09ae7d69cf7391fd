"""Charts of one score against another, among them Figure 2 of Xia & Bouganis."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.filters import SampleFilter, ScoreRange
from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults, axis_title, series_title
from store.analysis.samples import Box
from store.errors import UserError
from store.figures.chart import (
    Chart,
    Click,
    Panels,
    Spec,
    axis,
    cells,
    drawing,
    escape_label,
    legend_key,
    named_axis,
    percent_axis,
)
from store.figures.colours import BLUE, GREY, colours_of, faded
from store.records import ID, Series
from store.stats import histograms
from store.stats.groups import effective_size
from store.stats.histograms import Bins
from store.stats.metrics import Values
from store.stats.significance import ConditionalAurocs, Ranked, conditional_aurocs

FIGURE_2 = Series("avg_entropy"), Series("mutual_information")
_MASSES = (0.95, 0.75, 0.5)
_MIN_COUNT = 10
"""Columns and bins with fewer images than this are too noisy to colour or to measure."""
_MOST_BINS = 10


def default_y(run: RunResults, x: str) -> str | None:
    """Return the default score to plot against `x`: mutual information, if the run has it."""
    others = (FIGURE_2[1].score, run.shown_as("avg_energy"), *run.ranked_scores)
    return next((each for each in others if each in run.labels and each != x), None)


class Plane(NamedTuple):
    """The bins and the titles of both axes."""

    x: Bins
    y: Bins
    x_title: str
    y_title: str

    def axes(self, margin: float = 0.0, **settings: Any) -> tuple[Spec, Spec]:
        def one(bins: Bins, title: str) -> Spec:
            pad = margin * (bins.high - bins.low)
            return axis(title, range=[bins.low - pad, bins.high + pad], **settings)

        return one(self.x, self.x_title), one(self.y, self.y_title)

    def header(self, value: str) -> tuple[str, ...]:
        ends = (
            f"{title} {end}" for title in (self.x_title, self.y_title) for end in ("from", "to")
        )
        return "dataset", *ends, value

    def rows(self, grids: Mapping[str, NDArray[Any]]) -> Iterator[tuple[object, ...]]:
        """Yield the cells of each dataset's grid as rows, with the columns of `header`."""
        x, y = self.x.edges.tolist(), self.y.edges.tolist()
        for name, grid in grids.items():
            for (row, column), value in np.ndenumerate(grid):
                yield name, x[column], x[column + 1], y[row], y[row + 1], value.item()

    def grid(self, z: NDArray[Any]) -> Spec:
        """Describe a grid by its origin and step, which Plotly handles much faster than arrays."""
        spec: Spec = {"z": z.astype(np.float32)}
        for name, bins in (("x", self.x), ("y", self.y)):
            spec |= {f"{name}0": float(bins.centres[0]), f"d{name}": bins.width}
        return spec


class ScorePair:
    """Two scores of each sample, on datasets that have both."""

    def __init__(self, run: RunResults, x: Series, y: Series, datasets: Sequence[str]) -> None:
        if not datasets:
            raise UserError(missing_data_message(run, "has no dataset with both of these scores"))
        self.run, self.x, self.y, self.datasets = run, x, y, datasets
        self.xs, self.ys = run.values(x, datasets), run.values(y, datasets)
        self.titles = axis_title(run, x), axis_title(run, y)

    @property
    def ood(self) -> list[str]:
        return [name for name in self.datasets if self.run.datasets[name].role == "ood"]

    @property
    def can_detect(self) -> bool:
        """Whether there are both ID and OOD samples, as an AUROC needs."""
        return ID in self.datasets and bool(self.ood)

    def conditional_aurocs(self) -> dict[str, ConditionalAurocs]:
        """Measure what y adds to x on each OOD dataset. Small datasets get fewer bins."""
        xs = {n: Ranked(self.xs[n], effective_size(self.run.groups(n))) for n in (ID, *self.ood)}
        found = {}
        for name in self.ood:
            ys = self.ys[ID], self.ys[name]
            bins = min(max(2, min(map(len, ys)) // (2 * _MIN_COUNT)), _MOST_BINS)
            found[name] = conditional_aurocs((xs[ID], xs[name]), ys, bins, _MIN_COUNT)
        return found

    def plane(self, across: int, up: int) -> Plane:
        """Bins over both scores, with an entropy's on [0, ln classes]."""
        classes = len(self.run.record.class_names)
        return Plane(
            histograms.score_bins(self.x.score, classes, list(self.xs.values()), across),
            histograms.score_bins(self.y.score, classes, list(self.ys.values()), up),
            *self.titles,
        )


def conditional_histograms(pair: ScorePair) -> Chart:
    """Plot the distribution of y within each bin of x (Xia & Bouganis, Figure 2)."""
    plane = pair.plane(10, 20)
    counts = {
        name: histograms.joint_counts(pair.xs[name], pair.ys[name], plane.x, plane.y)
        for name in pair.datasets
    }
    panels = Panels(list(counts), 4, 240)
    traces: list[Spec] = []
    behind: dict[int, tuple[str, NDArray[np.intp], NDArray[np.intp]]] = {}
    for place, (name, grid) in enumerate(counts.items()):
        totals = grid.sum(0)
        for is_thin in (False, True):
            rows, columns = (grid * ((totals < _MIN_COUNT) == is_thin)).nonzero()
            behind[len(traces)] = name, rows, columns
            traces.append(_share_cells(plane, grid, rows, columns, is_thin) | panels.of(place))
        traces.append(_column_shares(plane, totals) | panels.of(place))

    def images(click: Click) -> SampleFilter | None:
        if click.trace not in behind:
            return None
        name, rows, columns = behind[click.trace]
        across = ScoreRange.of_bin(pair.x, plane.x, int(columns[click.point]))
        up = ScoreRange.of_bin(pair.y, plane.y, int(rows[click.point]))
        return SampleFilter((name,), ranges=(across, up))

    # Most shares are small, so the colours change fastest there.
    stops = [[0, faded(BLUE, 0.12)], [0.08, faded(BLUE, 0.4)], [0.3, faded(BLUE, 0.75)], [1, BLUE]]
    bar = {"title": {"text": "Share of<br>column"}, "tickformat": ".0%", "thickness": 12}
    colour = {"colorscale": stops, "cmin": 0, "cmax": 1, "colorbar": bar}
    x_axis, y_axis = plane.axes(showgrid=False)
    y_axis["range"][1] += 2 * plane.y.width
    return Chart(
        "The second score within each column of the first",
        pair.run.name,
        f"Figure 2 of Xia & Bouganis. Each column adds up to 100%, and is grey with under "
        f"{_MIN_COUNT} images. Above it is the percentage of the dataset that it holds. A crowded "
        "column can differ between ID and OOD only because the first score still varies within it.",
        panels.drawing(
            traces, x_axis, y_axis, coloraxis=colour, barmode="overlay", showlegend=False
        ),
        plane.header("samples"),
        lambda: plane.rows(counts),
        images=images,
    )


def conditional_auroc(pair: ScorePair) -> Chart:
    """Plot the AUROC of y within equal-count bins of x, for ID against each OOD dataset."""
    run = pair.run
    if not pair.can_detect:
        lack = "needs an ID and an OOD dataset with both of these scores"
        raise UserError(missing_data_message(run, lack, ID, "ood"))
    found = pair.conditional_aurocs()
    bins = max(len(each.edges) + 1 for each in found.values())
    titles = [series_title(run, series) for series in (pair.x, pair.y)]
    colours, panels = colours_of(run.store), Panels(list(found), 3, 220)
    marker = {"color": colours.score(pair.y.score), "symbol": colours.score_symbol(pair.y.score)}
    traces = [
        trace
        | {"name": escape_label(title), "legendgroup": escape_label(title), "showlegend": not place}
        | panels.of(place)
        for place, each in enumerate(found.values())
        for trace, title in zip(_auroc_dots(each, bins, marker), titles, strict=True)
    ]

    def images(click: Click) -> SampleFilter | None:
        name = pair.ood[click.trace // 2]
        ends = [None, *found[name].edges.tolist(), None][click.point : click.point + 2]
        return SampleFilter((ID, name), ranges=(ScoreRange(pair.x, *ends),)) if ends[1:] else None

    names = [*map(str, range(1, bins + 1)), "All"]
    across = named_axis(names, "Bin of the first score", range=[-0.6, bins + 0.6], tickangle=0)
    up = percent_axis("AUROC within the bin", range=[-0.02, 1.02], tickvals=[0, 0.25, 0.5, 0.75, 1])
    overall = "; ".join(f"{name} {_overall(each)}" for name, each in found.items())
    return Chart(
        "Does the second score add anything to the first?",
        run.name,
        f"Each bin holds equally many images, sorted by {titles[0]}. {titles[1]} adds nothing "
        "where its AUROC is near 50%. Grey is what the first score still separates within the "
        "bin, which the second may only repeat. "
        f"Whiskers are 95% intervals, and a bin needs {_MIN_COUNT} ID and {_MIN_COUNT} OOD images. "
        f"Over all bins: {overall}.",
        panels.drawing(traces, across, up, showlegend=True),
        (
            "dataset",
            "bin",
            "from",
            "to",
            "id_samples",
            "ood_samples",
            "auroc_of_first",
            "auroc_of_second",
            "low",
            "high",
        ),
        lambda: _auroc_rows(found),
        images=images,
    )


def joint_density(pair: ScorePair) -> Chart:
    """Plot density contours of ID against each other dataset.

    For average entropy and mutual information, lines of constant ensemble entropy are added.
    """
    plane, colours = pair.plane(64, 48), colours_of(pair.run.store)
    densities = {
        name: histograms.density(pair.xs[name], pair.ys[name], plane.x, plane.y)
        for name in pair.datasets
    }
    sums = {pair.x, pair.y} == set(FIGURE_2)
    others = [name for name in densities if name != ID] or [ID]
    panels = Panels(others, 3, 280)
    traces: list[Spec] = []
    for place, other in enumerate(others):
        if sums:
            traces.append(_sum_lines(plane) | panels.of(place) | {"showlegend": not place})
        for name in (each for each in dict.fromkeys((ID, other)) if each in densities):
            listed = name == other or not place
            traces += [
                each | panels.of(place)
                for each in _contours(name, densities[name], plane, colours.dataset(name), listed)
            ]
    masses = ", ".join(f"{mass:.0%}" for mass in reversed(_MASSES))
    reading = f"The contours enclose {masses} of each dataset's smoothed density."
    if sums:
        reading += " Ensemble entropy is constant along each dotted line."
    return Chart(
        "Joint density",
        pair.run.name,
        reading,
        panels.drawing(traces, *plane.axes(showgrid=not sums), showlegend=True),
        plane.header("share"),
        lambda: plane.rows(densities),
    )


def scatter(pair: ScorePair, box: Box | None = None, view: Box | None = None) -> Chart:
    """Scatter plot in which nearby samples merge into larger dots. `view` zooms to a box."""
    xs, ys = pair.xs, pair.ys
    if view:
        within = {name: view.holds(xs[name], ys[name]) for name in pair.datasets}
        xs, ys = ({n: each[n][within[n]] for n in within if within[n].any()} for each in (xs, ys))
    across, up = (
        ([np.array(view[:2])], [np.array(view[2:])]) if view else (xs.values(), ys.values())
    )
    plane = Plane(Bins.over(across, 48), Bins.over(up, 18), *pair.titles)
    # Each dataset has its own grid, so that its dots don't hide those of the others.
    clusters = {
        name: histograms.clusters(
            xs[name],
            ys[name],
            plane.x.shifted(place / len(pair.datasets)),
            plane.y.shifted(place % 2 / 2),
        )
        for place, name in enumerate(xs)
    }
    colours = colours_of(pair.run.store)
    traces = []
    for name, (x, y, counts) in clusters.items():
        size = 4 + 8 * np.log(counts) / np.log(max(20, counts.max()))
        marker: Spec = {"color": colours.dataset(name), "symbol": colours.dataset_symbol(name)}
        marker |= {"opacity": 0.7, "line": {"width": 0}}
        traces.append(
            {"type": "scatter", "mode": "markers", "name": escape_label(name), "x": x, "y": y}
            | {"marker": marker | {"size": size.astype(np.float32)}}
            | {"customdata": counts.astype(np.int32)}
            | {"hovertemplate": f"{escape_label(name)}: %{{customdata:,}} images<extra></extra>"}
        )
    x_axis, y_axis = plane.axes(0.02)
    return Chart(
        "Samples by two scores",
        pair.run.name,
        "Nearby images of a dataset are merged into one dot. Larger dots hold more images.",
        drawing(traces, 360, showlegend=True, xaxis=x_axis, yaxis=y_axis, **box_select_layout(box)),
        ("dataset", *pair.titles, "samples"),
        lambda: [
            (name, *dot)
            for name, found in clusters.items()
            for dot in zip(*(column.tolist() for column in found), strict=True)
        ],
    )


def _share_cells(
    plane: Plane, grid: NDArray[Any], rows: NDArray[Any], columns: NDArray[Any], is_thin: bool
) -> Spec:
    """Build some cells of a 2D histogram, shaded by their share of their column."""
    counts = grid[rows, columns]
    x, y = plane.x.centres[columns], plane.y.centres[rows]
    trace = cells(
        x, y, 0.96 * plane.x.width, plane.y.width, histograms.conditional(grid)[rows, columns]
    )
    if is_thin:
        grey = [[0, faded(GREY, 0.1)], [1, faded(GREY, 0.4)]]
        trace["marker"] |= {"coloraxis": None, "colorscale": grey, "cmin": 0, "cmax": 1}
    hover = "%{marker.color:.1%} of this column: %{customdata:,} images<extra></extra>"
    return trace | {"customdata": counts.astype(np.int32), "hovertemplate": hover}


def _column_shares(plane: Plane, totals: NDArray[Any]) -> Spec:
    """Label each column with its percentage of the dataset."""
    percents = (100 * totals / totals.sum()).tolist()
    return {
        "type": "scatter",
        "mode": "text",
        "x": plane.x.centres.tolist(),
        "y": [plane.y.high + plane.y.width] * len(totals),
        "text": ["&lt;1" if 0 < each < 1 else f"{each:.0f}" for each in percents],
        "textfont": {"size": 10},
        "hoverinfo": "skip",
    }


def _auroc_dots(found: ConditionalAurocs, bins: int, marker: Spec) -> tuple[Spec, Spec]:
    """Build the dots of x, in grey, and of y. Those of all bins together come after `bins`."""
    shared = {
        "type": "scatter",
        "mode": "markers",
        "x": np.r_[: len(found.edges) + 1, bins],
        "customdata": found.counts.T,
        "hovertemplate": "%{y:.1%}: %{customdata[0]:,} ID and %{customdata[1]:,} OOD images"
        "<extra></extra>",
    }
    grey = {"color": GREY, "symbol": "circle-open", "size": 8, "line": {"width": 1.5}}
    whiskers = {"array": found.high - found.of_y, "arrayminus": found.of_y - found.low}
    whiskers_look = {"color": marker["color"], "width": 0, "thickness": 1.2}
    return (
        shared | {"y": found.of_x, "marker": grey},
        shared
        | {"y": found.of_y, "marker": marker | {"size": 9}, "error_y": whiskers | whiskers_look},
    )


def _overall(found: ConditionalAurocs) -> str:
    """Describe y's AUROC over all bins, beside x's."""
    if np.isnan(found.of_y[-1]):
        return "has too little overlap with ID"
    interval = f"{found.low[-1]:.0%} to {found.high[-1]:.0%}"
    return f"{found.of_y[-1]:.0%} ({interval}) against {found.of_x[-1]:.0%}"


def _auroc_rows(found: Mapping[str, ConditionalAurocs]) -> Iterator[Sequence[object]]:
    for name, each in found.items():
        ends = list(pairwise([None, *each.edges.tolist(), None]))
        bins = [*((at + 1, *own) for at, own in enumerate(ends)), ("all", None, None)]
        aurocs = np.column_stack([each.of_x, each.of_y, each.low, each.high]).tolist()
        for where, counts, numbers in zip(bins, each.counts.T.tolist(), aurocs, strict=True):
            yield name, *where, *counts, *(None if np.isnan(n) else n for n in numbers)


def _contours(name: str, shares: Values, plane: Plane, colour: str, listed: bool) -> list[Spec]:
    grid = plane.grid(shares) | {"type": "contour", "showscale": False, "hoverinfo": "skip"}
    shared = {"name": escape_label(name), "legendgroup": escape_label(name)}
    line = {"color": colour, "width": 1.4}
    traces = [
        grid
        | shared
        | {"contours": {"type": "constraint", "operation": "<", "value": level}, "line": line}
        | {"fillcolor": faded(colour, 0.13), "showlegend": False}
        for level in histograms.enclosing_levels(shares, _MASSES)
    ]
    key = legend_key(name, "lines", line=line) | shared
    return [*traces, key] if listed else traces


def _sum_lines(plane: Plane) -> Spec:
    x, y = (np.array([bins.low, bins.high]) for bins in (plane.x, plane.y))
    return {
        "type": "contour",
        "name": "Constant ensemble entropy (nats)",
        "x": x,
        "y": y,
        "z": x + y[:, None],
        "ncontours": 10,
        "contours": {"coloring": "none", "showlabels": True, "labelfont": {"color": GREY}},
        "line": {"color": faded(GREY, 0.7), "width": 1, "dash": "dot", "smoothing": 0},
        "hoverinfo": "skip",
    }


def box_select_layout(box: Box | None) -> Spec:
    """Return the layout that lets the user drag a box, and shows the current `box`."""
    shapes = []
    if box:
        corners = dict(zip(("x0", "x1", "y0", "y1"), box, strict=True))
        look = {"fillcolor": faded(GREY, 0.15), "line": {"color": GREY, "width": 2}}
        shapes.append({"type": "rect"} | corners | look)
    return {"dragmode": "select", "selectdirection": "d", "shapes": shapes}
