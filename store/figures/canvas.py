"""What all figures share: the `Chart`, escaping, axes, panels and the layout."""

import html
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike, NDArray

from store.display import METRICS

Spec = dict[str, Any]

GRID = "rgba(136,136,136,0.18)"
_TOP, _BOTTOM, _BETWEEN = 64, 50, 84


@dataclass(frozen=True)
class Chart:
    """A drawing with its words and its numbers. All of its words are plain text."""

    title: str
    subject: str
    """The run, score or dataset that it is of. A page's pickers say this; a figure must."""
    reading: str
    """A sentence or two on how to read it."""
    drawing: Spec
    header: Sequence[str]
    rows: Callable[[], Iterable[Sequence[object]]]
    """Its numbers under `header`, worked out only when asked for."""

    def figure(self) -> go.Figure:
        """A figure that stands on its own, for a notebook or a file."""
        return go.Figure(self._titled()).update_layout(template="plotly_white")

    def embedded(self) -> go.Figure:
        """A figure for a page that writes the title above it, and gives it a theme."""
        # Validation takes longer than all the statistics of a page, so `figure` alone does it.
        return go.Figure(self.drawing, _validate=False)

    def json(self) -> str:
        """The figure with its title and no theme, for a script in an HTML file."""
        return str(go.Figure(self._titled(), _validate=False).to_json(validate=False))

    def showing_first(self, count: int) -> "Chart":
        """The chart with its later legend groups hidden until the reader clicks them."""
        traces = self.drawing["data"]
        groups = dict.fromkeys(each["legendgroup"] for each in traces if "legendgroup" in each)
        hidden = list(groups)[count:]
        shown = [
            each | {"visible": "legendonly"} if each.get("legendgroup") in hidden else each
            for each in traces
        ]
        return replace(self, drawing=self.drawing | {"data": shown})

    def without_legend(self) -> "Chart":
        """The chart for a place beside another that has the same legend."""
        layout = self.drawing["layout"] | {"showlegend": False}
        return replace(self, drawing=self.drawing | {"layout": layout})

    def _titled(self) -> Spec:
        layout = self.drawing["layout"]
        top = 100 if layout.get("annotations") else 80
        title = {"text": label(self.title), "subtitle": {"text": label(self.subject)}}
        place = {"x": 0, "xref": "container", "y": 1, "yanchor": "top", "pad": {"l": 12, "t": 26}}
        own = {
            "title": title | place,
            "height": layout["height"] + top - layout["margin"]["t"],
            "margin": layout["margin"] | {"t": top},
            "legend": {"tracegroupgap": 0},
        }
        # A notebook is narrower than a page, and inner panels' ticks would touch their neighbours.
        for name, each in layout.items():
            if name.startswith("yaxis") and "matches" in each and not each["title"]["text"]:
                own[name] = each | {"showticklabels": False}
        return {"data": self.drawing["data"], "layout": layout | own}


def metric_title(metric: str) -> str:
    """A metric in words, with its direction."""
    about = METRICS[metric]
    return f"{about.label}: {'higher' if about.higher_is_better else 'lower'} is better"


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


def drawing(traces: Sequence[Spec], height: int = 380, **layout: Any) -> Spec:
    """Plotly's description of a figure, with its legend on top and no theme."""
    shared = {
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 36, "b": _BOTTOM},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "top", "yref": "container"},
        "hovermode": "closest",
        "template": {"layout": {}},
    }
    return {"data": list(traces), "layout": shared | layout}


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

    def drawing(self, traces: Sequence[Spec], x: Spec, y: Spec, **layout: Any) -> Spec:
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
        return drawing(traces, inner + above + _BOTTOM, annotations=titles, margin=margin, **layout)


def _suffix(place: int) -> str:
    return str(place + 1) if place else ""


def threshold_trace(points: Sequence[NDArray[np.float64]], mode: str) -> Spec:
    """Points given as x, y and the threshold that gives each, which is kept for hovering."""
    x, y, threshold = points
    place = {"x": x.astype(np.float32), "y": y.astype(np.float32)}
    return {"type": "scatter", "mode": mode, "customdata": threshold} | place


def ribbon(x: ArrayLike, low: ArrayLike, high: ArrayLike, fill: str) -> Spec:
    """A filled range, to go behind a line."""
    across, up = (
        np.concatenate([there, np.flip(back)], dtype=np.float32)
        for there, back in ((x, x), (high, low))
    )
    outline = {"type": "scatter", "x": across, "y": up, "mode": "lines"}
    look = {"fill": "toself", "fillcolor": fill, "line": {"width": 0}}
    return outline | look | {"hoverinfo": "skip", "showlegend": False}
