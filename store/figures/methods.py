"""An experiment's methods side by side."""

from store.analysis.experiments import PARTS, TOTAL, Experiment
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.figures.canvas import (
    Chart,
    Panels,
    Spec,
    axis,
    drawing,
    label,
    metric_title,
    named_axis,
    percent_axis,
)
from store.figures.colours import GREY, faded, nth
from store.wording import FILE, command


def score_titles(store: Store, experiment: Experiment) -> dict[str, str]:
    """The scores that an experiment has metrics of, in words: the parts of uncertainty first."""
    titles = PARTS | store.score_labels(experiment.arms[0].runs[0]) | PARTS
    scored = {score for arm in experiment.arms for score, _, _ in arm.metrics}
    if not scored:
        raise UserError(
            f"No run of {experiment.name} has metrics yet. Run `{command('experiment', FILE)}` "
            "again."
        )
    return {score: title for score, title in titles.items() if score in scored}


def method_bars(experiment: Experiment, score: str, metric: str, score_title: str = "") -> Chart:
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
    return Chart(
        f"{score_title or PARTS.get(score, score)}, {metric_title(metric)}",
        f"Experiment {experiment.name}",
        "Bars are the mean over the repeats, and whiskers one standard error.",
        drawing(
            traces,
            showlegend=True,
            barmode="group",
            bargap=0.25,
            xaxis=named_axis([column.name for column in experiment.columns], "OOD data"),
            yaxis=percent_axis(METRICS[metric].label, rangemode="nonnegative"),
        ),
        ("method", "repeats", "dataset", metric, "standard_error"),
        lambda: [
            (arm.name, len(arm.runs), column.name, each.mean, each.error)
            for column in experiment.columns
            for arm in experiment.arms
            if (each := arm.metrics.get((score, column, metric)))
        ],
    )


def uncertainty_parts(experiment: Experiment) -> Chart:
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
    nats_axis = axis("Mean uncertainty (nats)")
    return Chart(
        "Total uncertainty, split into its parts",
        f"Experiment {experiment.name}",
        "The mean over each dataset. The aleatoric part is the members' average entropy, and the "
        "epistemic part their disagreement, which one network cannot have.",
        panels.drawing(traces, nats_axis, names, barmode="stack", showlegend=True),
        ("method", "score", "dataset", "mean_nats", "standard_error"),
        lambda: [
            (arm.name, *where, each.mean, each.error)
            for arm in arms
            for where, each in arm.nats.items()
        ],
    )
