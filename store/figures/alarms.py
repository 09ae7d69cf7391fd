"""Charts of alarm rates: by unlabelled batch, by slice, and by corruption severity."""

from collections.abc import Callable, Mapping, Sequence

from store.analysis.filters import SampleFilter, slice_filter
from store.analysis.operating_point import OperatingPoint
from store.analysis.reliability import Step
from store.analysis.run_results import RunResults, series_title
from store.analysis.slices import HEADER, Slices, slice_row, worst_slices
from store.analysis.thresholds import Threshold
from store.analysis.unlabelled import BatchAlarms
from store.corruptions import CORRUPTIONS, SEVERITIES
from store.figures.chart import (
    Chart,
    Panels,
    Spec,
    axis,
    drawing,
    escape_label,
    named_axis,
    percent_axis,
    row_height,
)
from store.figures.colours import BLUE, GREY, colours_of, nth_colour, nth_symbol
from store.stats.decisions import Proportion

_MOST_SLICES = 24


_SHARES: dict[str, Callable[[Step], Proportion | None]] = {
    "Accuracy": lambda step: step.right,
    "False alarms": lambda step: step.flagged,
    "Accuracy on the accepted": lambda step: step.right_if_accepted,
}
_HOVER = "severity %{x}<br>%{y:.2%}: %{customdata[0]:,} of %{customdata[1]:,}<extra></extra>"


def batch_chart(run: RunResults, threshold: Threshold, batches: Sequence[BatchAlarms]) -> Chart:
    """Plot each unlabelled dataset's flagged share, against the guaranteed bound."""
    shares, alpha = [each.flagged for each in batches], threshold.alarm_bound.false_alarm
    seen = {
        "type": "scatter",
        "mode": "lines+markers",
        "name": "Alarms seen",
        "x": list(range(len(batches))),
        "y": [each.rate for each in shares],
        "error_y": _whiskers(shares, BLUE),
        "line": {"color": BLUE},
        "customdata": [list(each) for each in shares],
        "hovertemplate": "%{y:.1%}: %{customdata[0]:,} of %{customdata[1]:,}<extra></extra>",
    }
    expected = {
        "type": "scatter",
        "mode": "lines",
        "name": "Expected at most",
        "x": [-0.5, len(batches) - 0.5],
        "y": [alpha, alpha],
        "line": {"color": GREY, "dash": "dash"},
    }
    return Chart(
        "Alarms in each batch",
        f"{run.name} · {series_title(run, threshold.detection.series)}",
        "Batches are in the order of scoring, with 95% intervals. Data can drift even if the "
        "alarm rate does not rise.",
        drawing(
            [seen, expected],
            280,
            showlegend=True,
            xaxis=named_axis([each.dataset for each in batches], "Batch"),
            yaxis=percent_axis("Images flagged", rangemode="tozero"),
        ),
        ("dataset", "samples", "flagged", "low", "high", "expected_at_most", "p_value"),
        lambda: [
            (name, share.whole, share.part, *share.interval, most, p_value)
            for name, share, most, p_value in batches
        ],
        images=lambda click: None if click.trace else SampleFilter((batches[click.point].dataset,)),
    )


def slice_chart(run: RunResults, found: Slices) -> Chart:
    """Plot the flagged share of the worst slices, with 95% intervals."""
    shown, traces = worst_slices(found.slices, _MOST_SLICES), []
    colours, names = colours_of(run.store), [each.value for each in shown]
    points: list[list[tuple[str, str]]] = []
    for dataset in dict.fromkeys(each.dataset for each in shown):
        points.append([(dataset, each.value) for each in shown if each.dataset == dataset])
        own = {y: each.flagged for y, each in enumerate(shown) if each.dataset == dataset}
        colour, shares = colours.dataset(dataset), list(own.values())
        marker = {"color": colour, "symbol": colours.dataset_symbol(dataset), "size": 9}
        traces.append(
            {"type": "scatter", "mode": "markers", "name": escape_label(dataset), "y": list(own)}
            | {"x": [each.rate for each in shares], "error_x": _whiskers(shares, colour)}
            | {"marker": marker, "customdata": [list(e) for e in shares]}
            | {"hovertemplate": "%{x:.1%}: %{customdata[0]:,} of %{customdata[1]:,}<extra></extra>"}
        )
    cut = f" These are {len(shown)} of {len(found.slices):,}." if shown != found.slices else ""
    return Chart(
        f"Alarms by {found.key}",
        f"{run.name} · {series_title(run, found.series)}",
        f"ID should lie to the left, and OOD to the right; the worst of each come first.{cut}",
        drawing(
            traces,
            120 + row_height(names, 22) * len(shown),
            showlegend=True,
            xaxis=percent_axis("Images flagged, with 95% intervals", range=[-0.02, 1.02]),
            yaxis=named_axis(names, found.key, range=[len(shown) - 0.4, -0.6]),
        ),
        HEADER,
        lambda: map(slice_row, found.slices),
        images=lambda at: slice_filter(found.key, *points[at.trace][at.point]),
    )


def severity_curves(point: OperatingPoint, found: Mapping[str, Sequence[Step]]) -> Chart:
    """Plot accuracy and false alarms by severity, with a line for each corruption."""
    every = [step for steps in found.values() for step in steps]
    shown = {title: share for title, share in _SHARES.items() if any(map(share, every))}
    panels, traces = Panels(list(shown), len(shown), 300), []
    datasets: list[list[str]] = []
    for place, share in enumerate(shown.values()):
        for name, steps in found.items():
            points = {step.severity: each for step in steps if (each := share(step))}
            traces.append(_line(name, points) | panels.of(place) | {"showlegend": place == 0})
            datasets.append([step.dataset for step in steps if share(step)])
    title = series_title(point.run, point.stored.detection.series)
    ticks = {"tickvals": [0, *SEVERITIES], "ticktext": ["Clean", *map(str, SEVERITIES)]}
    x = axis("Severity", range=[-0.2, SEVERITIES[-1] + 0.2], **ticks)
    y = percent_axis("Share of the images", range=[-0.02, 1.02])
    return Chart(
        "As images degrade",
        f"{point.run.name} · {title} · {point.title}",
        f"At {point.title}, {every[0].flagged.rate:.1%} of the clean images are flagged. "
        "Where accuracy falls and alarms stay low, the classifier fails unnoticed.",
        panels.drawing(traces, x, y, showlegend=True),
        ("corruption", "severity", "dataset", "accuracy", "false_alarms", "accuracy_on_accepted"),
        lambda: [
            (name, step.severity, step.dataset, *(_rate(of(step)) for of in _SHARES.values()))
            for name, steps in found.items()
            for step in steps
        ],
        images=lambda at: SampleFilter((datasets[at.trace][at.point],), held_out=True),
    )


def _whiskers(shares: Sequence[Proportion], colour: str) -> Spec:
    return {
        "array": [each.interval[1] - each.rate for each in shares],
        "arrayminus": [each.rate - each.interval[0] for each in shares],
        "color": colour,
        "thickness": 1.2,
    }


def _rate(share: Proportion | None) -> float | None:
    return share.rate if share else None


def _line(name: str, points: Mapping[int, Proportion]) -> Spec:
    title, place = CORRUPTIONS[name], list(CORRUPTIONS).index(name)
    return {
        "type": "scatter",
        "mode": "lines+markers",
        "name": title,
        "legendgroup": title,
        "x": list(points),
        "y": [share.rate for share in points.values()],
        "customdata": [list(share) for share in points.values()],
        "line": {"color": nth_colour(place), "width": 2},
        "marker": {"symbol": nth_symbol(place), "size": 8},
        "hovertemplate": f"<b>{title}</b>, {_HOVER}",
    }
