"""Charts of ensemble size, and of how the members' errors overlap."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from store.analysis.ensembles import MemberErrors, Overlap, Size, metric_by_size
from store.analysis.filters import SampleFilter, WrongMembers
from store.analysis.run_results import RunResults
from store.analysis.summary import Column
from store.display import METRICS
from store.errors import UserError
from store.figures.chart import (
    Chart,
    Click,
    Spec,
    axis,
    cells,
    drawing,
    escape_label,
    metric_title,
    named_axis,
    percent_axis,
    ribbon,
)
from store.figures.colours import BLUE, GREY, colours_of, faded
from store.records import ID
from store.wording import command

Sizes = Mapping[str, Sequence[Size]]

SIZE_HEADER = ("score", "metric", "members", "subsets", "mean", "lowest", "highest", "gain_points")
_DEFAULT_SCORES = ("ens_entropy", "avg_entropy", "mutual_information", "avg_energy")


ErrorKind = Literal["misses", "false_alarms"]


def measured_sizes(run: RunResults, column: Column, metric: str) -> Sizes:
    """The ensemble scores that were measured at two or more sizes, the best first."""
    found = metric_by_size(run, column.datasets, metric)
    if sizes := {score: each for score, each in found.items() if len(each) > 1}:
        return sizes
    raise UserError(
        f"The run {run.name} has no scores for subsets of its members. They come from "
        f"`{command('score')}` or `{command('import_logits')}`, with two or more members."
    )


def default_size_scores(sizes: Sizes) -> list[str]:
    """The best score, and those that Xia & Bouganis compare."""
    return [
        score for score in dict.fromkeys([next(iter(sizes)), *_DEFAULT_SCORES]) if score in sizes
    ]


def member_gain(size: Size, metric: str) -> float | None:
    """Return the improvement from adding the last member, in percentage points."""
    sign = 100 if METRICS[metric].higher_is_better else -100
    return None if size.change is None else sign * size.change


def size_rows(sizes: Sizes, metric: str) -> list[Sequence[object]]:
    """Return the data of `size_curves` and `gain_bars`, with the columns `SIZE_HEADER`."""
    return [
        (
            score,
            metric,
            each.size,
            each.subsets,
            each.mean,
            each.low,
            each.high,
            member_gain(each, metric),
        )
        for score, found in sizes.items()
        for each in found
    ]


def size_curves(run: RunResults, sizes: Sizes, metric: str, column: Column) -> Chart:
    """Plot each score's metric by ensemble size, with the range over subsets as a band."""
    behind, traces, colours = [], [], colours_of(run.store)
    hover = "%{y:.2%}, from %{customdata[0]:.2%} to %{customdata[1]:.2%} over %{customdata[2]}"
    for score, found in sizes.items():
        colour, name = colours.score(score), escape_label(run.labels[score])
        x, low, high = [s.size for s in found], [s.low for s in found], [s.high for s in found]
        behind.append(ribbon(x, low, high, faded(colour, 0.15)) | {"legendgroup": name})
        traces.append(
            {"type": "scatter", "mode": "lines+markers", "name": name, "legendgroup": name}
            | {"x": x, "y": [s.mean for s in found], "line": {"color": colour, "width": 2}}
            | {"marker": {"symbol": colours.score_symbol(score), "size": 8}}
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
        SIZE_HEADER,
        lambda: size_rows(sizes, metric),
    )


def gain_bars(run: RunResults, sizes: Sizes, metric: str, column: Column) -> Chart:
    """Bar chart of each score's improvement from each added member."""
    colours = colours_of(run.store)
    traces = [
        {
            "type": "bar",
            "name": escape_label(run.labels[score]),
            "marker": {"color": colours.score(score)},
        }
        | {"x": [s.size for s in found[1:]], "y": [member_gain(s, metric) for s in found[1:]]}
        | {"hovertemplate": f"{escape_label(run.labels[score])}: %{{y:+.2f}} points<extra></extra>"}
        for score, found in sizes.items()
    ]
    reading = (
        "Above zero, the added member helped. Each subset is compared with its own smaller subsets."
    )
    if any(each.change is None for found in sizes.values() for each in found[1:]):
        reading += f" Some sizes have no gain stored: {command('rescore', run.name)} measures them."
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
        SIZE_HEADER,
        lambda: size_rows(sizes, metric),
    )


def error_counts(errors: MemberErrors, kind: ErrorKind) -> Chart:
    """Bar chart of how many samples 1, 2, … M members get wrong, against independent errors."""
    overlap, title, colour = _of_kind(errors, kind)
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
    members_wrong = axis("Members that get the image wrong", dtick=1, showgrid=False)
    return Chart(
        title,
        _subject(errors),
        "Errors on the left are made by few members, so averaging can correct them.",
        drawing(traces, 300, xaxis=members_wrong, yaxis=axis("Images")),
        ("members_wrong", "samples", "if_independent"),
        lambda: [
            (wrong, int(count), float(overlap.if_independent[wrong]))
            for wrong, count in enumerate(overlap.by_count)
        ],
        images=lambda click: (
            None if click.trace else _wrong(errors, kind, errors.members, x[click.point])
        ),
    )


def pair_overlap(errors: MemberErrors, kind: ErrorKind) -> Chart:
    """Heat map of the Jaccard index of each pair of members' errors."""
    overlap, title, _ = _of_kind(errors, kind)
    members = errors.members
    names = [str(member) for member in members]
    rows, columns = np.isfinite(overlap.jaccard).nonzero()
    trace = cells(columns, rows, 0.96, 0.96, overlap.jaccard[rows, columns]) | {
        "texttemplate": "%{marker.color:.0%}" if len(members) <= 8 else "",
        "textposition": "inside",
        "insidetextanchor": "middle",
        "textangle": 0,
        "textfont": {"color": "#111111"},
        "hovertemplate": "%{marker.color:.1%} in common<extra></extra>",
    }
    scale: Spec = {
        # Opaque, so that the dark figures can be read in both themes.
        "colorscale": [[0, "#F4F4F4"], [1, BLUE]],
        "cmin": 0,
        "cmax": 1,
        "colorbar": {"title": {"text": "Shared"}, "tickformat": ".0%", "thickness": 12},
    }
    ends = [-0.5, len(members) - 0.5]
    across, down = (named_axis(names, "Member", range=each) for each in (ends, ends[::-1]))

    def images(click: Click) -> SampleFilter:
        pair = sorted({members[rows[click.point]], members[columns[click.point]]})
        return _wrong(errors, kind, pair, len(pair))

    return Chart(
        "Errors shared by each pair of members",
        f"{title} · {_subject(errors)}",
        "Images that both members get wrong, as a share of those that either gets wrong (Jaccard "
        "index).",
        drawing([trace], 300, xaxis=across, yaxis=down, barmode="overlay", coloraxis=scale),
        ("member", "other_member", "jaccard"),
        lambda: [
            (members[a], members[b], None if np.isnan(share) else float(share))
            for (a, b), share in np.ndenumerate(overlap.jaccard)
        ],
        images=images,
    )


def _of_kind(errors: MemberErrors, kind: ErrorKind) -> tuple[Overlap, str, str]:
    """Return the `Overlap`, the title and the colour for one kind of error."""
    colours = colours_of(errors.run.store)
    if kind == "misses":
        return errors.misses, f"Misses on {errors.dataset}", colours.dataset(errors.dataset)
    return errors.false_alarms, f"False alarms on {ID}", colours.dataset(ID)


def _wrong(
    errors: MemberErrors, kind: ErrorKind, members: Sequence[int], number: int
) -> SampleFilter:
    """Select the samples that exactly `number` of these members get wrong."""
    wrong = WrongMembers(errors.score, tuple(members), number)
    return SampleFilter((errors.dataset if kind == "misses" else ID,), wrong_members=wrong)


def _subject(errors: MemberErrors) -> str:
    return f"{errors.run.name} · {errors.run.labels[errors.score]}, accepting 95% of ID"
