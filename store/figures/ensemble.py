"""What more members bring, and how their errors overlap."""

from collections.abc import Mapping, Sequence

import plotly.graph_objects as go

from store.analysis.ensembles import Overlap, Size
from store.display import METRICS
from store.figures.canvas import Spec, axis, figure, label, named_axis, percent_axis, ribbon
from store.figures.colours import BLUE, GREY, Colours, faded

_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down", "star")


def gain(size: Size, metric: str) -> float | None:
    """The improvement that a size's last member brought, in percentage points."""
    sign = 100 if METRICS[metric].higher_is_better else -100
    return None if size.change is None else sign * size.change


def size_curves(
    sizes: Mapping[str, Sequence[Size]], labels: Mapping[str, str], metric: str, colours: Colours
) -> go.Figure:
    """Each score's mean over the subsets of a size, in front of their range."""
    behind, traces = [], []
    hover = "%{y:.2%}, from %{customdata[0]:.2%} to %{customdata[1]:.2%} over %{customdata[2]}"
    for place, (score, found) in enumerate(sizes.items()):
        colour, name = colours.score(score), label(labels[score])
        x, low, high = [s.size for s in found], [s.low for s in found], [s.high for s in found]
        behind.append(ribbon(x, low, high, faded(colour, 0.15)) | {"legendgroup": name})
        traces.append(
            {"type": "scatter", "mode": "lines+markers", "name": name, "legendgroup": name}
            | {"x": x, "y": [s.mean for s in found], "line": {"color": colour, "width": 2}}
            | {"marker": {"symbol": _SYMBOLS[place % len(_SYMBOLS)], "size": 8}}
            | {"customdata": [[s.low, s.high, s.subsets] for s in found]}
            | {"hovertemplate": f"<b>{name}</b><br>{hover} subsets<extra></extra>"}
        )
    return figure(
        behind + traces,
        400,
        showlegend=True,
        xaxis=axis("Members", dtick=1),
        yaxis=percent_axis(METRICS[metric].label),
    )


def gain_bars(
    sizes: Mapping[str, Sequence[Size]], labels: Mapping[str, str], metric: str, colours: Colours
) -> go.Figure:
    """What each added member brings to each score."""
    traces = [
        {"type": "bar", "name": label(labels[score]), "marker": {"color": colours.score(score)}}
        | {"x": [s.size for s in found[1:]], "y": [gain(s, metric) for s in found[1:]]}
        | {"hovertemplate": f"{label(labels[score])}: %{{y:+.2f}} points<extra></extra>"}
        for score, found in sizes.items()
    ]
    return figure(
        traces,
        400,
        showlegend=False,
        xaxis=axis("Members after adding one", dtick=1, showgrid=False),
        yaxis=axis("Gain (percentage points)", zeroline=True),
    )


def error_counts(overlap: Overlap, colour: str) -> go.Figure:
    """How many samples 1, 2, … M members get wrong, beside what independence would give."""
    x = list(range(1, len(overlap.by_count)))
    bars = (
        ("Observed", overlap.by_count, colour),
        ("If errors were independent", overlap.if_independent, faded(GREY, 0.5)),
    )
    traces = [
        {"type": "bar", "name": name, "x": x, "y": counts[1:], "marker": {"color": fill}}
        | {"hovertemplate": f"{name}: %{{y:,.0f}} images<extra></extra>"}
        for name, counts, fill in bars
    ]
    wrong = axis("Members that get the image wrong", dtick=1, showgrid=False)
    return figure(traces, 300, xaxis=wrong, yaxis=axis("Images"))


def pair_overlap(overlap: Overlap, members: Sequence[int], colour: str = BLUE) -> go.Figure:
    """The share of two members' errors that they have in common."""
    names = [str(member) for member in members]
    trace: Spec = {
        "type": "heatmap",
        "z": overlap.jaccard,
        "zmin": 0,
        "zmax": 1,
        # Opaque, so that the dark figures can be read in both themes.
        "colorscale": [[0, "#F4F4F4"], [1, colour]],
        "textfont": {"color": "#111111"},
        "colorbar": {"tickformat": ".0%", "thickness": 12},
        "texttemplate": "%{z:.0%}" if len(members) <= 8 else "",
        "hovertemplate": "%{z:.1%} in common<extra></extra>",
        "hoverongaps": False,
        "xgap": 2,
        "ygap": 2,
    }
    return figure(
        [trace],
        300,
        xaxis=named_axis(names, "Member"),
        yaxis=named_axis(names, "Member", autorange="reversed"),
    )
