"""Two-dimensional charts: one score against another, and the map of the features."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults, axis_title
from store.analysis.samples import Box, MapPoints, stored_map
from store.analysis.slices import NO_VALUE, SEEN_AS, groupings
from store.errors import UserError, plural
from store.figures.chart import (
    BLUE,
    GREY,
    PALETTE,
    Chart,
    Panels,
    Spec,
    axis,
    colours_of,
    drawing,
    escape_label,
    faded,
    nth_colour,
)
from store.records import CLASS, ID, Series
from store.stats import histograms
from store.stats.histograms import Bins
from store.stats.metrics import Values

FIGURE_2 = Series("avg_entropy"), Series("mutual_information")
_MASSES = (0.95, 0.75, 0.5)
_MIN_COUNT = 10
"""Columns with fewer images than this are greyed out, since their shares are noisy."""


_OTHERS = "(others)"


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
            step = (bins.high - bins.low) / bins.count
            spec |= {f"{name}0": float(bins.centres[0]), f"d{name}": step}
        return spec


class ScorePair:
    """Two scores of each sample, on datasets that have both."""

    def __init__(self, run: RunResults, x: Series, y: Series, datasets: Sequence[str]) -> None:
        if not datasets:
            raise UserError(missing_data_message(run, "has no dataset with both of these scores"))
        self.run, self.x, self.y, self.datasets = run, x, y, datasets
        self.xs, self.ys = run.values(x, datasets), run.values(y, datasets)
        self.titles = axis_title(run, x), axis_title(run, y)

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
    panels = Panels(list(counts), 4, 230)
    hover = "%{z:.1%} of this column: %{customdata:,} images<extra></extra>"
    faint = {"colorscale": [[0, faded(GREY, 0.03)], [1, faded(GREY, 0.35)]], "showscale": False}
    traces = []
    for place, each in enumerate(counts.values()):
        shares, is_thin = histograms.conditional(each), each.sum(0) < _MIN_COUNT
        shared = {"type": "heatmap", "customdata": each.astype(np.int32), "xgap": 1}
        shared |= {"hovertemplate": hover, "hoverongaps": False} | panels.of(place)
        traces += [
            shared | plane.grid(np.where(is_thin, np.nan, shares)) | {"coloraxis": "coloraxis"},
            shared | plane.grid(np.where(is_thin, shares, np.nan)) | faint | {"zmin": 0, "zmax": 1},
        ]
    # Most shares are small, so the colours change fastest there.
    stops = [[0, faded(GREY, 0.1)], [0.08, faded(BLUE, 0.35)], [0.3, faded(BLUE, 0.75)], [1, BLUE]]
    bar = {"title": {"text": "Share of<br>column"}, "tickformat": ".0%", "thickness": 12}
    colour = {"colorscale": stops, "cmin": 0, "cmax": 1, "colorbar": bar}
    return Chart(
        "Does the second score add anything to the first?",
        pair.run.name,
        f"Each column adds up to 100%, and is grey with under {_MIN_COUNT} images. If a column "
        "looks the same for ID and OOD, the vertical score adds nothing there "
        "(Xia & Bouganis, Figure 2).",
        panels.drawing(traces, *plane.axes(showgrid=False), coloraxis=colour),
        plane.header("samples"),
        lambda: plane.rows(counts),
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
        marker = {"color": colours.dataset(name), "opacity": 0.6, "line": {"width": 0}}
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
        drawing(
            traces, 360, showlegend=True, xaxis=x_axis, yaxis=y_axis, **_box_select_layout(box)
        ),
        ("dataset", *pair.titles, "samples"),
        lambda: [
            (name, *dot)
            for name, found in clusters.items()
            for dot in zip(*(column.tolist() for column in found), strict=True)
        ],
    )


def feature_map(
    run: RunResults, datasets: Sequence[str], colour: Series | str | None, box: Box | None = None
) -> Chart:
    """Plot the t-SNE map. `colour` is a score, a slice key, or None to colour by dataset."""
    places = {name: stored_map(run)[name] for name in datasets}
    if isinstance(colour, Series):
        title, scores = axis_title(run, colour), run.values(colour, datasets)
        places = {name: places[name] for name in scores}
        shown: dict[str, NDArray[Any]] = {n: scores[n][each.rows] for n, each in places.items()}
        traces, extra = _score_traces(places, shown, title)
    else:
        title, shown = colour or "dataset", _categories(run, places, colour)
        traces, extra = (
            _category_traces(run, places, shown, is_dataset=colour is None),
            {"showlegend": True},
        )
    count = sum(len(each.rows) for each in places.values())
    total = sum(run.counts[name].counted for name in places)
    predicted = ""
    if colour == CLASS and set(places) & set(run.named("unlabelled")):
        predicted = " An unlabelled image has the colour of its predicted class."
    blank = {"showticklabels": False, "showgrid": False}
    axes = {"xaxis": axis("t-SNE 1", **blank), "yaxis": axis("t-SNE 2", **blank)}

    def rows() -> Iterator[Sequence[object]]:
        for name, each in places.items():
            columns = (column.tolist() for column in (each.samples, each.x, each.y, shown[name]))
            yield from ((name, *row) for row in zip(*columns, strict=True))

    return Chart(
        "Map of the features",
        f"{run.name} · coloured by {title}",
        f"{plural(count, 'image')} of {total:,}. Nearby images have similar features. The sizes "
        "of clusters and the gaps between them mean little." + predicted,
        drawing(traces, 560, **axes, **extra, **_box_select_layout(box)),
        ("dataset", "sample", "x", "y", "colour"),
        rows,
    )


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


def _box_select_layout(box: Box | None) -> Spec:
    """Return the layout that lets the user drag a box, and shows the current `box`."""
    shapes = []
    if box:
        corners = dict(zip(("x0", "x1", "y0", "y1"), box, strict=True))
        look = {"fillcolor": faded(GREY, 0.15), "line": {"color": GREY, "width": 2}}
        shapes.append({"type": "rect"} | corners | look)
    return {"dragmode": "select", "selectdirection": "d", "shapes": shapes}


def _dots(name: str, places: MapPoints, among: Any, marker: Spec) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "x": places.x[among].astype(np.float32),
        "y": places.y[among].astype(np.float32),
        "customdata": places.samples[among],
        "marker": {"size": 5, "opacity": 0.75, "line": {"width": 0}} | marker,
        "hovertemplate": f"{escape_label(name)} #%{{customdata}}<extra></extra>",
    }


def _score_traces(
    places: dict[str, MapPoints], scores: dict[str, NDArray[Any]], title: str
) -> tuple[list[Spec], Spec]:
    traces = [
        _dots(name, each, slice(None), {"color": scores[name], "coloraxis": "coloraxis"})
        for name, each in places.items()
    ]
    # A few extreme scores would otherwise leave all the others one colour.
    low, high = np.quantile(np.concatenate(list(scores.values())), [0.02, 0.98]).tolist()
    bar = {"title": {"text": escape_label(title), "side": "right"}, "thickness": 12}
    stops = [[0, PALETTE[0]], [0.5, GREY], [1, PALETTE[4]]]
    scale = {"colorscale": stops, "cmin": low, "cmax": high, "colorbar": bar}
    return traces, {"showlegend": False, "coloraxis": scale}


def _categories(
    run: RunResults, places: dict[str, MapPoints], key: str | None
) -> dict[str, NDArray[Any]]:
    found, texts = groupings(run, key) if key else {}, {}
    for name, each in places.items():
        if name in found:
            names = found[name].names
            if key == CLASS and run.datasets[name].role == "unlabelled":
                names = [each.removeprefix(SEEN_AS) for each in names]
            texts[name] = np.array(names, object)[found[name].of_sample[each.rows]]
        else:
            texts[name] = np.full(len(each.rows), NO_VALUE if key else name, object)
    return texts


def _category_traces(
    run: RunResults, places: dict[str, MapPoints], texts: dict[str, NDArray[Any]], is_dataset: bool
) -> list[Spec]:
    """The commonest values get a colour each, and the others share grey."""
    every = np.concatenate(list(texts.values())).tolist()
    if is_dataset:
        colours = {name: colours_of(run.store).dataset(name) for name in places}
    else:
        counts = Counter(text for text in every if text != NO_VALUE)
        commonest = sorted(text for text, _ in counts.most_common(len(PALETTE)))
        colours = {text: nth_colour(place) for place, text in enumerate(commonest)}
    colours = {NO_VALUE: GREY, _OTHERS: GREY} | colours
    numbers = {text: number for number, text in enumerate(colours)}
    groups = np.array([numbers.get(text, numbers[_OTHERS]) for text in every])
    joined = MapPoints(*map(np.concatenate, zip(*places.values(), strict=True)))
    owners = np.repeat(
        list(map(escape_label, places)), [len(each.rows) for each in places.values()]
    )
    return [
        _dots("", joined, among, {"color": colour})
        | {"name": escape_label(text), "text": owners[among]}
        | {"hovertemplate": "%{text} #%{customdata}<extra></extra>"}
        for text, colour in colours.items()
        if (among := groups == numbers[text]).any()
    ]
