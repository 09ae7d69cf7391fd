"""The map of the features, coloured by dataset, by a score or by a slice key."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from store.analysis.run_results import RunResults, axis_title
from store.analysis.samples import Box, MapPoints, stored_map
from store.analysis.slices import NO_VALUE, SEEN_AS, groupings
from store.errors import plural
from store.figures.chart import (
    Chart,
    Spec,
    axis,
    drawing,
    escape_label,
)
from store.figures.colours import GREY, SCORE_SCALE, colours_of, nth_colour, nth_symbol
from store.figures.joint import box_select_layout
from store.records import CLASS, Series

_MOST_CATEGORIES = 20
_OTHERS = "(others)"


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
        drawing(traces, 560, **axes, **extra, **box_select_layout(box)),
        ("dataset", "sample", "x", "y", "colour"),
        rows,
    )


def _dots(name: str, places: MapPoints, among: Any, marker: Spec) -> Spec:
    return {
        "type": "scatter",
        "mode": "markers",
        "x": places.x[among].astype(np.float32),
        "y": places.y[among].astype(np.float32),
        "customdata": places.samples[among],
        "marker": {"size": 7, "opacity": 0.85} | marker,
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
    scale = {"colorscale": SCORE_SCALE, "cmin": low, "cmax": high, "colorbar": bar}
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
    """The commonest values get a colour and a marker each, and the others share grey."""
    every = np.concatenate(list(texts.values())).tolist()
    if is_dataset:
        colours = colours_of(run.store)
        looks = {name: (colours.dataset(name), colours.dataset_symbol(name)) for name in places}
    else:
        counts = Counter(text for text in every if text != NO_VALUE)
        commonest = sorted(text for text, _ in counts.most_common(_MOST_CATEGORIES))
        looks = {
            text: (nth_colour(place), nth_symbol(place)) for place, text in enumerate(commonest)
        }
    looks = {NO_VALUE: (GREY, "circle-open"), _OTHERS: (GREY, "square-open")} | looks
    numbers = {text: number for number, text in enumerate(looks)}
    groups = np.array([numbers.get(text, numbers[_OTHERS]) for text in every])
    joined = MapPoints(*map(np.concatenate, zip(*places.values(), strict=True)))
    owners = np.repeat(
        list(map(escape_label, places)), [len(each.rows) for each in places.values()]
    )
    return [
        _dots("", joined, among, {"color": colour, "symbol": symbol})
        | {"name": escape_label(text), "text": owners[among]}
        | {"hovertemplate": "%{text} #%{customdata}<extra></extra>"}
        for text, (colour, symbol) in looks.items()
        if (among := groups == numbers[text]).any()
    ]
