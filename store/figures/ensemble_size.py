"""What more members bring."""

import math
from collections.abc import Mapping, Sequence

from store.analysis.ensembles import Size, by_size
from store.analysis.run_results import RunResults
from store.analysis.summary import Column
from store.display import METRICS
from store.errors import UserError
from store.figures.canvas import Chart, axis, drawing, label, metric_title, percent_axis, ribbon
from store.figures.colours import colours_of, faded
from store.wording import command

Sizes = Mapping[str, Sequence[Size]]

HEADER = ("score", "metric", "members", "subsets", "mean", "lowest", "highest", "gain_points")
_AT_FIRST = ("ens_entropy", "avg_entropy", "mutual_information", "avg_energy")
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star")


def measured_sizes(run: RunResults, column: Column, metric: str) -> Sizes:
    """The ensemble scores that were measured at two or more sizes, the best first."""
    found = by_size(run, column.datasets, metric)
    if sizes := {score: each for score, each in found.items() if len(each) > 1}:
        return sizes
    raise UserError(
        f"The run {run.name} has no scores for subsets of its members. They come from "
        f"`{command('score')}` or `{command('import_logits')}`, with two or more members."
    )


def default_scores(sizes: Sizes) -> list[str]:
    """The best score, and those that Xia & Bouganis compare."""
    return [score for score in dict.fromkeys([next(iter(sizes)), *_AT_FIRST]) if score in sizes]


def gain(size: Size, metric: str) -> float | None:
    """The improvement that a size's last member brought, in percentage points."""
    sign = 100 if METRICS[metric].higher_is_better else -100
    return None if size.change is None else sign * size.change


def rows(sizes: Sizes, metric: str) -> list[Sequence[object]]:
    """The numbers of both charts, under `HEADER`."""
    return [
        (score, metric, each.size, each.subsets, each.mean, each.low, each.high, gain(each, metric))
        for score, found in sizes.items()
        for each in found
    ]


def size_curves(run: RunResults, sizes: Sizes, metric: str, column: Column) -> Chart:
    """Each score's mean over the subsets of a size, in front of their range."""
    behind, traces = [], []
    hover = "%{y:.2%}, from %{customdata[0]:.2%} to %{customdata[1]:.2%} over %{customdata[2]}"
    for place, (score, found) in enumerate(sizes.items()):
        colour, name = colours_of(run.store).score(score), label(run.labels[score])
        x, low, high = [s.size for s in found], [s.low for s in found], [s.high for s in found]
        behind.append(ribbon(x, low, high, faded(colour, 0.15)) | {"legendgroup": name})
        traces.append(
            {"type": "scatter", "mode": "lines+markers", "name": name, "legendgroup": name}
            | {"x": x, "y": [s.mean for s in found], "line": {"color": colour, "width": 2}}
            | {"marker": {"symbol": _SYMBOLS[place % len(_SYMBOLS)], "size": 8}}
            | {"customdata": [[s.low, s.high, s.subsets] for s in found]}
            | {"hovertemplate": f"<b>{name}</b><br>{hover} subsets<extra></extra>"}
        )
    members = max(found[-1].size for found in sizes.values())
    complete = all(s.subsets == math.comb(members, s.size) for f in sizes.values() for s in f)
    subsets = "all subsets" if complete else "a seeded sample of the subsets"
    axes = {"xaxis": axis("Members", dtick=1), "yaxis": percent_axis(METRICS[metric].label)}
    return Chart(
        metric_title(metric),
        f"{run.name} by ensemble size · {column.name}",
        f"Lines are the mean, and bands the range, over {subsets} of each size.",
        drawing(behind + traces, 400, showlegend=True, **axes),
        HEADER,
        lambda: rows(sizes, metric),
    )


def gain_bars(run: RunResults, sizes: Sizes, metric: str, column: Column) -> Chart:
    """What each added member brings to each score."""
    colours = colours_of(run.store)
    traces = [
        {"type": "bar", "name": label(run.labels[score]), "marker": {"color": colours.score(score)}}
        | {"x": [s.size for s in found[1:]], "y": [gain(s, metric) for s in found[1:]]}
        | {"hovertemplate": f"{label(run.labels[score])}: %{{y:+.2f}} points<extra></extra>"}
        for score, found in sizes.items()
    ]
    reading = "Above zero, the added member helped. Each subset is compared with its own parts."
    if any(each.change is None for found in sizes.values() for each in found[1:]):
        reading += f" Some sizes have none: {command('rescore', run.name)} measures them."
    return Chart(
        "Each member's gain",
        f"{run.name} · {METRICS[metric].label} · {column.name}",
        reading,
        drawing(
            traces,
            400,
            showlegend=True,
            xaxis=axis("Members after adding one", dtick=1, showgrid=False),
            yaxis=axis("Gain (percentage points)", zeroline=True),
        ),
        HEADER,
        lambda: rows(sizes, metric),
    )
