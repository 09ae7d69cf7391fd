"""What all figures share: escaping, axes, panels and the layout."""

import html
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

Spec = dict[str, Any]

GRID = "rgba(136,136,136,0.18)"
_TOP, _BOTTOM, _BETWEEN = 64, 50, 84


def label(text: str) -> str:
    """A user's name as Plotly text: no tag, no LaTeX and no hover placeholder."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%", "&#37;")


def axis(title: str = "", **settings: Any) -> Spec:
    """An axis with a plain-text title."""
    look = {"showgrid": True, "gridcolor": GRID, "zeroline": False, "exponentformat": "e"}
    return {"title": {"text": label(title), "standoff": 14}, "automargin": True} | look | settings


def percent_axis(title: str, **settings: Any) -> Spec:
    """An axis of fractions, marked in percent."""
    return axis(title, tickformat=".4~%", **settings)


def named_axis(names: Sequence[str], title: str = "", **settings: Any) -> Spec:
    """An axis with a name at 0, 1, … Plotly would take a name such as 2024 for a number."""
    ticks = {"tickvals": list(range(len(names))), "ticktext": [label(name) for name in names]}
    return axis(title, **{"showgrid": False} | ticks | settings)


def figure(traces: Sequence[Spec], height: int = 380, **layout: Any) -> go.Figure:
    """A figure with its legend on top. Streamlit gives it the theme's fonts and background."""
    shared = {
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 36, "b": _BOTTOM},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "top", "yref": "container"},
        "hovermode": "closest",
        "template": {"layout": {}},
    }
    # Validation takes longer than all the statistics of a page, so the tests do it instead.
    return go.Figure({"data": list(traces), "layout": shared | layout}, _validate=False)


class Panels:
    """A grid of plots with the same axes, each under a title."""

    def __init__(self, titles: Sequence[str], across: int, panel_height: int) -> None:
        self._titles = titles
        self._rows = math.ceil(len(titles) / across)
        self._across = math.ceil(len(titles) / self._rows)
        self._height = panel_height

    def of(self, place: int) -> Spec:
        """The settings that put a trace into a panel."""
        return {"xaxis": f"x{_suffix(place)}", "yaxis": f"y{_suffix(place)}"}

    def figure(self, traces: Sequence[Spec], x: Spec, y: Spec, **layout: Any) -> go.Figure:
        inner = self._rows * (self._height + _BETWEEN) - _BETWEEN
        gap = 0.045
        width = (1 + gap) / self._across
        # Names would run into the panel on their left.
        inside = {"title": {"text": ""}, "showticklabels": "ticktext" not in y}
        titles = []
        for place, title in enumerate(self._titles):
            row, column = divmod(place, self._across)
            top = 1 - row * (self._height + _BETWEEN) / inner
            across = [column * width, min(1, (column + 1) * width - gap)]
            suffix = _suffix(place)
            layout[f"xaxis{suffix}"] = x | {"domain": across, "anchor": f"y{suffix}"}
            layout[f"yaxis{suffix}"] = (y | inside if column else y) | {
                "domain": [max(0, top - self._height / inner), top],
                "anchor": f"x{suffix}",
            }
            if place:
                layout[f"xaxis{suffix}"]["matches"] = "x"
                layout[f"yaxis{suffix}"]["matches"] = "y"
            titles.append(
                {"text": f"<b>{label(title)}</b>", "x": sum(across) / 2, "y": top}
                | {"xref": "paper", "yref": "paper", "xanchor": "center", "yanchor": "bottom"}
                | {"showarrow": False, "font": {"size": 13}}
            )
        above = _TOP if layout.get("showlegend") else _TOP // 2
        margin = {"l": 10, "r": 16, "t": above, "b": _BOTTOM}
        return figure(traces, inner + above + _BOTTOM, annotations=titles, margin=margin, **layout)


def _suffix(place: int) -> str:
    return str(place + 1) if place else ""


def ribbon(x: ArrayLike, low: ArrayLike, high: ArrayLike, fill: str) -> Spec:
    """A filled range, to go behind a line."""
    across, up = (
        np.concatenate([there, np.flip(back)], dtype=np.float32)
        for there, back in ((x, x), (high, low))
    )
    outline = {"type": "scatter", "x": across, "y": up, "mode": "lines"}
    look = {"fill": "toself", "fillcolor": fill, "line": {"width": 0}}
    return outline | look | {"hoverinfo": "skip", "showlegend": False}
