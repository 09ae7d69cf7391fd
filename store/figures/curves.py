"""ROC, precision-recall and risk-coverage curves."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from store.figures.canvas import Panels, Spec, figure, label, percent_axis, ribbon
from store.figures.colours import GREY, faded
from store.stats.curves import Band, Kind, Points, Positive
from store.stats.decisions import RiskCoverage

AXES = {
    ("roc", "ood"): ("ID flagged (false positive rate)", "OOD flagged (true positive rate)"),
    ("roc", "id"): ("OOD accepted (false positive rate)", "ID accepted (true positive rate)"),
    ("pr", "ood"): ("OOD flagged (recall)", "OOD among the flagged (precision)"),
    ("pr", "id"): ("ID accepted (recall)", "ID among the accepted (precision)"),
}
_MARKS = {"95% of ID accepted": "circle", "95% of OOD flagged": "diamond"}


@dataclass(frozen=True)
class Line:
    """One detector on one OOD dataset."""

    name: str
    dataset: str
    colour: str
    dash: str
    points: Points
    marks: Points
    """Where 95% of ID is accepted, and where 95% of OOD is flagged."""
    members: Band | None = None


def detection_curves(
    lines: Sequence[Line], kind: Kind, positive: Positive, log: bool = False
) -> go.Figure:
    """A panel for each dataset, with the members' range behind each ensemble's line."""
    datasets = list(dict.fromkeys(line.dataset for line in lines))
    panels = Panels(datasets, 3, 330 if len(datasets) <= 3 else 260)
    x_title, y_title = AXES[kind, positive]
    hover = f"Threshold %{{customdata:.6g}}<br>{x_title}: %{{x:.2%}}<br>{y_title}: %{{y:.2%}}"
    behind: list[Spec] = []
    traces: list[Spec] = []
    listed: set[str] = set()
    for line in lines:
        name = label(line.name)
        shared = panels.of(datasets.index(line.dataset)) | {"legendgroup": name}
        if line.members:
            shown = line.members.x > 0 if log else slice(None)
            x, low, high = (column[shown] for column in line.members)
            behind.append(ribbon(x, low, high, faded(line.colour, 0.2)) | shared)
        shared |= {"name": name, "hovertemplate": f"<b>{name}</b><br>{hover}<extra></extra>"}
        # Precision doesn't change linearly between two thresholds, so it is drawn in steps.
        look = {"color": line.colour, "dash": line.dash, "width": 2}
        look["shape"] = "vh" if kind == "pr" else "linear"
        marker = {"color": line.colour, "size": 9, "symbol": list(_MARKS.values())}
        traces += [
            _trace(line.points, "lines")
            | shared
            | {"line": look, "showlegend": name not in listed},
            _trace(line.marks, "markers") | shared | {"marker": marker, "showlegend": False},
        ]
        listed.add(name)
    traces += [
        {"type": "scatter", "x": [None], "y": [None], "mode": "markers", "name": name}
        | {"marker": {"color": GREY, "size": 9, "symbol": symbol}}
        for name, symbol in _MARKS.items()
    ]
    scale: Spec = {"type": "log", "dtick": 1} if log else {"range": [-0.02, 1.02]}
    axes = percent_axis(x_title, **scale), percent_axis(y_title, range=[-0.02, 1.02])
    return panels.figure(behind + traces, *axes, showlegend=True)


def _trace(points: Points | RiskCoverage, mode: str) -> Spec:
    x, y, threshold = points
    return {
        "type": "scatter",
        "mode": mode,
        "x": x.astype(np.float32),
        "y": y.astype(np.float32),
        "customdata": threshold,
    }


def risk_coverage(lines: Sequence[tuple[str, str, RiskCoverage, RiskCoverage]]) -> go.Figure:
    """Error against coverage. Each line is a name, a colour, a curve and its chosen point."""
    hover = "Threshold %{customdata:.6g}<br>Accepted %{x:.2%}<br>Error %{y:.2%}<extra></extra>"
    traces = []
    for name, colour, curve, chosen in lines:
        shared = {"name": label(name), "legendgroup": label(name), "hovertemplate": hover}
        marker = {"color": colour, "size": 11}
        traces += [
            _trace(curve, "lines") | shared | {"line": {"color": colour, "width": 2}},
            _trace(chosen, "markers") | shared | {"marker": marker, "showlegend": False},
        ]
    return figure(
        traces,
        340,
        showlegend=True,
        xaxis=percent_axis("Images accepted (coverage)", range=[0, 1.02]),
        yaxis=percent_axis("Error among the accepted (risk)", rangemode="tozero"),
    )
