"""An experiment's methods side by side."""

import plotly.graph_objects as go

from store.analysis.experiments import PARTS, TOTAL, Experiment
from store.display import METRICS
from store.figures.canvas import Panels, Spec, axis, figure, label, named_axis, percent_axis
from store.figures.colours import GREY, faded, nth


def method_bars(experiment: Experiment, score: str, metric: str) -> go.Figure:
    """A group of bars for each dataset, with one standard error as the whisker."""
    traces = []
    for place, arm in enumerate(experiment.arms):
        found, name = experiment.estimates(arm, score, metric), label(arm.name)
        errors = [each.error for each in found.values()]
        traces.append(
            {"type": "bar", "name": name, "marker": {"color": nth(place)}}
            | {"x": list(found), "y": [each.mean for each in found.values()]}
            | {"error_y": {"array": errors, "visible": any(errors), "color": GREY, "width": 3}}
            | {"hovertemplate": f"{name}: %{{y:.2%}}<extra></extra>"}
        )
    return figure(
        traces,
        showlegend=True,
        barmode="group",
        bargap=0.25,
        xaxis=named_axis([column.name for column in experiment.columns]),
        yaxis=percent_axis(METRICS[metric].label, rangemode="nonnegative"),
    )


def uncertainty_parts(experiment: Experiment) -> go.Figure:
    """A panel for each method, in which a dataset's two parts add up to its total uncertainty."""
    arms, datasets = experiment.arms, experiment.datasets
    panels = Panels([arm.name for arm in arms], 3, 60 + 22 * len(datasets))
    parts = [score for score in PARTS if score != TOTAL]
    traces: list[Spec] = []
    for score, colour in zip(parts, (faded(GREY, 0.6), nth(4)), strict=True):
        name, listed = PARTS[score], False
        for place, arm in enumerate(arms):
            nats = {
                y: arm.nats[score, d].mean for y, d in enumerate(datasets) if (score, d) in arm.nats
            }
            traces.append(
                {"type": "bar", "orientation": "h", "x": list(nats.values()), "y": list(nats)}
                | {"name": name, "legendgroup": name, "showlegend": bool(nats) and not listed}
                | {"marker": {"color": colour}}
                | {"hovertemplate": f"{name}: %{{x:.3f}} nats<extra></extra>"}
                | panels.of(place)
            )
            listed |= bool(nats)
    names = named_axis(datasets, range=[len(datasets) - 0.4, -0.6])
    return panels.figure(
        traces, axis("Mean uncertainty (nats)"), names, barmode="stack", showlegend=True
    )
