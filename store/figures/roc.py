"""ROC curves, and the precision-recall curves that are drawn the same way."""

from collections.abc import Iterator, Sequence
from itertools import product

from store.analysis.curves import Curve
from store.figures.canvas import (
    THRESHOLD_HOVER,
    Chart,
    Panels,
    Spec,
    label,
    percent_axis,
    ribbon,
    threshold_trace,
)
from store.figures.colours import DASHES, GREY, PALETTE, colours_of, faded
from store.stats.curves import Kind, Positive

TITLES = {"roc": "ROC", "pr": "Precision-recall"}
_AXES = {
    ("roc", "ood"): ("ID flagged (false positive rate)", "OOD flagged (true positive rate)"),
    ("roc", "id"): ("OOD accepted (false positive rate)", "ID accepted (true positive rate)"),
    ("pr", "ood"): ("OOD flagged (recall)", "OOD among the flagged (precision)"),
    ("pr", "id"): ("ID accepted (recall)", "ID among the accepted (precision)"),
}
_MARKS = {"95% of ID accepted": "circle", "95% of OOD flagged": "diamond"}


def curve_chart(
    curves: Sequence[Curve], kind: Kind, positive: Positive, log_x: bool = False
) -> Chart:
    """A panel for each dataset, with the members' range behind each ensemble's line."""
    datasets = list(dict.fromkeys(curve.dataset for curve in curves))
    panels = Panels(datasets, 3, 330 if len(datasets) <= 3 else 260)
    x_title, y_title = _AXES[kind, positive]
    hover = f"{THRESHOLD_HOVER}<br>{x_title}: %{{x:.2%}}<br>{y_title}: %{{y:.2%}}"
    styles = _styles(curves)
    behind: list[Spec] = []
    marks: list[Spec] = []
    traces: list[Spec] = []
    listed: set[str] = set()
    for curve in curves:
        name, (colour, dash) = label(curve.name), styles[curve.name]
        shared = panels.of(datasets.index(curve.dataset)) | {"legendgroup": name}
        if curve.members:
            shown = curve.members.x > 0 if log_x else slice(None)
            x, low, high = (column[shown] for column in curve.members)
            behind.append(ribbon(x, low, high, faded(colour, 0.2)) | shared)
        shared |= {"name": name, "hovertemplate": f"<b>{name}</b><br>{hover}<extra></extra>"}
        # Precision doesn't change linearly between two thresholds, so it is drawn in steps.
        shape = "vh" if kind == "pr" else "linear"
        line = {"color": colour, "dash": dash, "width": 2, "shape": shape}
        marker = {"color": colour, "size": 9, "symbol": list(_MARKS.values())}
        look = {"line": line, "showlegend": name not in listed}
        traces.append(threshold_trace(curve.points, "lines") | shared | look)
        words = f"<b>{name}</b><br>%{{text}}<br>{hover}<extra></extra>"
        look = {"marker": marker, "showlegend": False, "text": [*_MARKS], "hovertemplate": words}
        marks.append(threshold_trace(curve.marks, "markers") | shared | look)
        listed.add(name)
    # Last, so that they are on top, and take the hover from the lines' own points.
    traces += marks
    traces += [
        {"type": "scatter", "x": [None], "y": [None], "mode": "markers", "name": name}
        | {"marker": {"color": GREY, "size": 9, "symbol": symbol}}
        for name, symbol in _MARKS.items()
    ]
    scale: Spec = {"type": "log", "dtick": 1} if log_x else {"range": [-0.02, 1.02]}
    axes = percent_axis(x_title, **scale), percent_axis(y_title, range=[-0.02, 1.02])
    corner = "left" if kind == "roc" else "right"
    reading = f"Nearer the top {corner} is better; hover for the threshold."
    if behind:
        reading += " A band spans the single members."
    if kind == "pr":
        reading += " Precision depends on the datasets' sizes."
    return Chart(
        TITLES[kind],
        ", ".join(dict.fromkeys(curve.run.name for curve in curves)),
        reading,
        panels.drawing(behind + traces, *axes, showlegend=True),
        ("dataset", "detector", "threshold", x_title, y_title),
        lambda: _rows(curves),
    )


def _styles(curves: Sequence[Curve]) -> dict[str, tuple[str, str]]:
    """A colour and dashes of its own for each line. An ensemble's takes the solid one first.

    A line has its score's colour as long as that has dashes left.
    """
    styles: dict[str, tuple[str, str]] = {}
    wanted = {
        curve.name: colours_of(curve.run.store).score(curve.series.score)
        for curve in sorted(curves, key=lambda curve: curve.series.member is not None)
    }
    spare = sorted(PALETTE, key=lambda colour: colour in wanted.values())
    for name, colour in wanted.items():
        free = (each for each in product([colour, *spare], DASHES) if each not in styles.values())
        styles[name] = next(free, (GREY, DASHES[0]))
    return styles


def _rows(curves: Sequence[Curve]) -> Iterator[Sequence[object]]:
    for curve in curves:
        for x, y, threshold in zip(*(column.tolist() for column in curve.points), strict=True):
            yield curve.dataset, curve.name, threshold, x, y
        if curve.members:
            for x, low, high in zip(*(column.tolist() for column in curve.members), strict=True):
                yield curve.dataset, f"{curve.name}: lowest member", None, x, low
                yield curve.dataset, f"{curve.name}: highest member", None, x, high
