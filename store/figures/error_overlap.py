"""How far the members err on the same images."""

from typing import Literal

import numpy as np

from store.analysis.ensembles import Overlap
from store.analysis.member_errors import MemberErrors
from store.figures.canvas import Chart, Spec, axis, drawing, named_axis
from store.figures.colours import GREY, colours_of, faded
from store.records import ID

ErrorKind = Literal["misses", "false_alarms"]


def _of_kind(errors: MemberErrors, kind: ErrorKind) -> tuple[Overlap, str, str]:
    """One kind of error, its title and its dataset's colour."""
    colours = colours_of(errors.run.store)
    if kind == "misses":
        return errors.misses, f"Misses on {errors.dataset}", colours.dataset(errors.dataset)
    return errors.false_alarms, f"False alarms on {ID}", colours.dataset(ID)


def _subject(errors: MemberErrors) -> str:
    return f"{errors.run.name} · {errors.run.labels[errors.score]}, accepting 95% of ID"


def error_counts(errors: MemberErrors, kind: ErrorKind) -> Chart:
    """How many samples 1, 2, … M members get wrong, beside what independence would give."""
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
        "Errors to the left are the ones that averaging can outvote.",
        drawing(traces, 300, xaxis=members_wrong, yaxis=axis("Images")),
        ("members_wrong", "samples", "if_independent"),
        lambda: [
            (wrong, int(count), float(overlap.if_independent[wrong]))
            for wrong, count in enumerate(overlap.by_count)
        ],
    )


def pair_overlap(errors: MemberErrors, kind: ErrorKind) -> Chart:
    """The share of two members' errors that they have in common."""
    overlap, title, colour = _of_kind(errors, kind)
    members = errors.members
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
    across, down = named_axis(names, "Member"), named_axis(names, "Member", autorange="reversed")
    return Chart(
        "In common, pair by pair",
        f"{title} · {_subject(errors)}",
        "Errors of both, over errors of either.",
        drawing([trace], 300, xaxis=across, yaxis=down),
        ("member", "other_member", "jaccard"),
        lambda: [
            (members[a], members[b], None if np.isnan(share) else float(share))
            for (a, b), share in np.ndenumerate(overlap.jaccard)
        ],
    )
