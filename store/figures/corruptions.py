"""Accuracy and false alarms as the ID images degrade."""

from collections.abc import Callable, Mapping, Sequence

from store.analysis.corruptions import Step
from store.analysis.run_results import RunResults
from store.analysis.titles import series_title
from store.corruptions import CORRUPTIONS, SEVERITIES
from store.figures.canvas import Chart, Panels, Spec, axis, percent_axis
from store.figures.colours import nth
from store.records import Series
from store.stats.decisions import Share

_SHARES: dict[str, Callable[[Step], Share | None]] = {
    "Accuracy": lambda step: step.right,
    "False alarms": lambda step: step.flagged,
    "Accuracy on the accepted": lambda step: step.right_if_accepted,
}
_SYMBOLS = ("circle", "square", "diamond", "triangle-up", "x", "triangle-down")
_HOVER = "severity %{x}<br>%{y:.2%}: %{customdata[0]:,} of %{customdata[1]:,}<extra></extra>"


def severity_curves(
    run: RunResults, series: Series, found: Mapping[str, Sequence[Step]], threshold: float
) -> Chart:
    """A line for each corruption, in a panel for each share. Without labels, only false alarms."""
    every = [step for steps in found.values() for step in steps]
    shown = {title: share for title, share in _SHARES.items() if any(map(share, every))}
    panels, traces = Panels(list(shown), len(shown), 300), []
    for place, share in enumerate(shown.values()):
        for name, steps in found.items():
            points = {step.severity: each for step in steps if (each := share(step))}
            traces.append(_line(name, points) | panels.of(place) | {"showlegend": place == 0})
    ticks = {"tickvals": [0, *SEVERITIES], "ticktext": ["Clean", *map(str, SEVERITIES)]}
    x = axis("Severity", range=[-0.2, SEVERITIES[-1] + 0.2], **ticks)
    y = percent_axis("Share of the images", range=[-0.02, 1.02])
    return Chart(
        "As images degrade",
        f"{run.name} · {series_title(run, series)} · threshold {threshold!r}",
        f"The threshold, {threshold!r}, flags {every[0].flagged.rate:.1%} of the clean images. "
        "Where accuracy falls and alarms stay low, the classifier fails unnoticed.",
        panels.drawing(traces, x, y, showlegend=True),
        ("corruption", "severity", "dataset", "accuracy", "false_alarms", "accuracy_on_accepted"),
        lambda: [
            (name, step.severity, step.dataset, *(_rate(of(step)) for of in _SHARES.values()))
            for name, steps in found.items()
            for step in steps
        ],
    )


def _rate(share: Share | None) -> float | None:
    return share.rate if share else None


def _line(name: str, points: Mapping[int, Share]) -> Spec:
    title, place = CORRUPTIONS[name], list(CORRUPTIONS).index(name)
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": title,
        "legendgroup": title,
        "x": list(points),
        "y": [share.rate for share in points.values()],
        "customdata": [list(share) for share in points.values()],
        "line": {"color": nth(place), "width": 2},
        "marker": {"symbol": _SYMBOLS[place], "size": 8},
        "hovertemplate": f"<b>{title}</b>, {_HOVER}",
    }
