"""The features in two dimensions, coloured by dataset, class, score or a key of the metadata."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.analysis.feature_map import Places, stored_map
from store.analysis.run_results import RunResults
from store.analysis.samples import Box
from store.analysis.slices import NO_VALUE, SEEN_AS, groupings
from store.analysis.titles import axis_title
from store.errors import counted
from store.figures.canvas import Chart, Spec, axis, drawing, label
from store.figures.colours import GREY, PALETTE, colours_of, nth
from store.figures.joint import selecting
from store.records import CLASS, Series

_OTHERS = "(others)"


def feature_map(
    run: RunResults, datasets: Sequence[str], colour: Series | str | None, box: Box | None = None
) -> Chart:
    """A dot for each mapped sample. `colour` is a score, a key, or None for the dataset."""
    places = {name: stored_map(run)[name] for name in datasets}
    if isinstance(colour, Series):
        title, scores = axis_title(run, colour), run.values(colour, datasets)
        places = {name: places[name] for name in scores}
        shown: dict[str, NDArray[Any]] = {n: scores[n][each.rows] for n, each in places.items()}
        traces, extra = _by_score(places, shown, title)
    else:
        title, shown = colour or "dataset", _texts(run, places, colour)
        traces, extra = (
            _by_text(run, places, shown, is_dataset=colour is None),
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
        f"{counted(count, 'image')} of {total:,}. Neighbours here are alike to the network; the "
        "sizes of clusters and the gaps between them mean little." + predicted,
        drawing(traces, 560, **axes, **extra, **selecting(box)),
        ("dataset", "sample", "x", "y", "colour"),
        rows,
    )


def _dots(name: str, places: Places, among: Any, marker: Spec) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "x": places.x[among].astype(np.float32),
        "y": places.y[among].astype(np.float32),
        "customdata": places.samples[among],
        "marker": {"size": 5, "opacity": 0.75, "line": {"width": 0}} | marker,
        "hovertemplate": f"{label(name)} #%{{customdata}}<extra></extra>",
    }


def _by_score(
    places: dict[str, Places], scores: dict[str, NDArray[Any]], title: str
) -> tuple[list[Spec], Spec]:
    traces = [
        _dots(name, each, slice(None), {"color": scores[name], "coloraxis": "coloraxis"})
        for name, each in places.items()
    ]
    # A few extreme scores would otherwise leave all the others one colour.
    low, high = np.quantile(np.concatenate(list(scores.values())), [0.02, 0.98]).tolist()
    bar = {"title": {"text": label(title), "side": "right"}, "thickness": 12}
    stops = [[0, PALETTE[0]], [0.5, GREY], [1, PALETTE[4]]]
    scale = {"colorscale": stops, "cmin": low, "cmax": high, "colorbar": bar}
    return traces, {"showlegend": False, "coloraxis": scale}


def _texts(run: RunResults, places: dict[str, Places], key: str | None) -> dict[str, NDArray[Any]]:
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


def _by_text(
    run: RunResults, places: dict[str, Places], texts: dict[str, NDArray[Any]], is_dataset: bool
) -> list[Spec]:
    """The commonest values get a colour each, and the others share grey."""
    every = np.concatenate(list(texts.values())).tolist()
    if is_dataset:
        colours = {name: colours_of(run.store).dataset(name) for name in places}
    else:
        counts = Counter(text for text in every if text != NO_VALUE)
        commonest = sorted(text for text, _ in counts.most_common(len(PALETTE)))
        colours = {text: nth(place) for place, text in enumerate(commonest)}
    colours = {NO_VALUE: GREY, _OTHERS: GREY} | colours
    numbers = {text: number for number, text in enumerate(colours)}
    groups = np.array([numbers.get(text, numbers[_OTHERS]) for text in every])
    joined = Places(*map(np.concatenate, zip(*places.values(), strict=True)))
    owners = np.repeat(list(map(label, places)), [len(each.rows) for each in places.values()])
    return [
        _dots("", joined, among, {"color": colour})
        | {"name": label(text), "text": owners[among]}
        | {"hovertemplate": "%{text} #%{customdata}<extra></extra>"}
        for text, colour in colours.items()
        if (among := groups == numbers[text]).any()
    ]
