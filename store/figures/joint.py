"""Two scores against each other: paper 1's Figure 2, and the plot to draw a box on."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from numpy.typing import NDArray

from store.analysis.samples import Box
from store.figures.canvas import Panels, Spec, axis, figure, label
from store.figures.colours import BLUE, GREY, Colours, faded
from store.records import ID
from store.stats.histograms import Bins, Clusters, Counts, Values, conditional, enclosing_levels

MASSES = (0.95, 0.75, 0.5)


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
        """The cells of some grids, under `header`."""
        x, y = self.x.edges.tolist(), self.y.edges.tolist()
        for name, grid in grids.items():
            for (row, column), value in np.ndenumerate(grid):
                yield name, x[column], x[column + 1], y[row], y[row + 1], value.item()

    def grid(self, z: NDArray[Any]) -> Spec:
        return {"x": self.x.centres, "y": self.y.centres, "z": z.astype(np.float32)}


def conditional_histograms(counts: Mapping[str, Counts], plane: Plane) -> go.Figure:
    """A panel for each dataset: the distribution of y within each bin of x."""
    panels = Panels(list(counts), 4, 230)
    hover = "%{z:.1%} of this column: %{customdata:,} images<extra></extra>"
    traces = [
        {"type": "heatmap", "coloraxis": "coloraxis", "customdata": each.astype(np.int32)}
        | {"hovertemplate": hover, "hoverongaps": False, "xgap": 1}
        | plane.grid(conditional(each))
        | panels.of(place)
        for place, each in enumerate(counts.values())
    ]
    # Most shares are small, so the colours change fastest there.
    stops = [[0, faded(GREY, 0.1)], [0.08, faded(BLUE, 0.35)], [0.3, faded(BLUE, 0.75)], [1, BLUE]]
    bar = {"title": {"text": "Share of<br>column"}, "tickformat": ".0%", "thickness": 12}
    colour = {"colorscale": stops, "cmin": 0, "cmax": 1, "colorbar": bar}
    return panels.figure(traces, *plane.axes(showgrid=False), coloraxis=colour)


def density_contours(
    densities: Mapping[str, Values], plane: Plane, colours: Colours, sums: bool = False
) -> go.Figure:
    """ID against each other dataset. `sums` adds the lines on which x + y is constant."""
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
    return panels.figure(traces, *plane.axes(showgrid=not sums), showlegend=True)


def _contours(name: str, shares: Values, plane: Plane, colour: str, listed: bool) -> list[Spec]:
    grid = plane.grid(shares) | {"type": "contour", "showscale": False, "hoverinfo": "skip"}
    shared = {"name": label(name), "legendgroup": label(name)}
    line = {"color": colour, "width": 1.4}
    traces = [
        grid
        | shared
        | {"contours": {"type": "constraint", "operation": "<", "value": level}, "line": line}
        | {"fillcolor": faded(colour, 0.13), "showlegend": False}
        for level in enclosing_levels(shares, MASSES)
    ]
    key = {"type": "scatter", "x": [None], "y": [None], "mode": "lines", "line": line}
    return [*traces, key | shared | {"showlegend": listed}]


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


def selectable(
    clusters: Mapping[str, Clusters], plane: Plane, colours: Colours, box: Box | None
) -> go.Figure:
    """A dot for each cluster of samples, larger for more. Dragging draws a box."""
    traces = []
    for name, (x, y, counts) in clusters.items():
        size = 4 + 8 * np.log(counts) / np.log(max(20, counts.max()))
        marker = {"color": colours.dataset(name), "opacity": 0.6, "line": {"width": 0}}
        traces.append(
            {"type": "scatter", "mode": "markers", "name": label(name), "x": x, "y": y}
            | {"marker": marker | {"size": size.astype(np.float32)}}
            | {"customdata": counts.astype(np.int32)}
            | {"hovertemplate": f"{label(name)}: %{{customdata:,}} images<extra></extra>"}
        )
    shapes = []
    if box:
        corners = dict(zip(("x0", "x1", "y0", "y1"), box, strict=True))
        look = {"fillcolor": faded(GREY, 0.15), "line": {"color": GREY, "width": 2}}
        shapes.append({"type": "rect"} | corners | look)
    x_axis, y_axis = plane.axes(0.02)
    return figure(
        traces, 360, showlegend=True, dragmode="select", selectdirection="d", shapes=shapes,
        xaxis=x_axis, yaxis=y_axis,
    )  # fmt: skip
