"""What all figures share: the `Chart` class, axes and panels, colours, and export to files."""

import asyncio
import html
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike, NDArray

from store.analysis.filters import SampleFilter
from store.analysis.run_results import dataset_names, score_families
from store.db.reader import Store
from store.display import METRICS
from store.errors import UserError
from store.records import CALIBRATION, ID
from store.wording import install_line

Spec = dict[str, Any]

_GRID_COLOUR = "rgba(136,136,136,0.18)"
THRESHOLD_HOVER = "Threshold %{customdata:.17~g}"
"""With every digit, since a rounded threshold gives other counts where scores tie."""
WIDTH = 1000
"""Of a figure in a file, in pixels."""
_TOP, _BOTTOM, _BETWEEN = 64, 50, 84
_LEGEND_LINE, _LEGEND_ON_TOP = 20, 8


BLUE, GREY = "#2F86CE", "#8A8F98"

# After Okabe and Ito's and Tol's sets for colour-blind readers, without the colours that vanish
# on white or on near-black. Far down the list, hue alone no longer tells all of them apart.
_OTHER_COLOURS = (
    "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#8E6BD8", "#999933", "#6CC3EE", "#B8456B",
    "#44BBAA", "#A9744F", "#EE8866", "#7788AA", "#C9B52E", "#AA4499", "#5E9C3A", "#F19CBB",
    "#3E7F8C", "#B3A2E8", "#C23B3B",
)  # fmt: skip
PALETTE = (BLUE, *_OTHER_COLOURS)
_FIRST_SCORES = ("ens_entropy", "entropy", "energy", "mutual_information")

DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")


_SECONDS_TO_START, _SECONDS_TO_CLOSE = 60, 10


class Click(NamedTuple):
    """The point of a chart that was clicked. In a heat map, `point` is the column."""

    trace: int
    point: int
    row: int = 0


@dataclass(frozen=True)
class Chart:
    """A Plotly figure with its captions and its data. The captions are plain text."""

    title: str
    subject: str
    """The subtitle: which run, score or dataset it shows. The dashboard omits it."""
    reading: str
    """A sentence or two on how to read it."""
    drawing: Spec
    header: Sequence[str]
    rows: Callable[[], Iterable[Sequence[object]]]
    """Returns the data, with the columns `header`. It is called only for a download."""
    shares_legend: bool = False
    """Hide the legend in the dashboard, where the chart beside it has the same one."""
    images: Callable[[Click], SampleFilter | None] | None = None
    """Returns the samples behind a point, which the dashboard opens on a click."""

    def figure(self) -> go.Figure:
        """Return a standalone figure, for a notebook or a file."""
        return go.Figure(self._titled()).update_layout(template="plotly_white")

    def embedded(self) -> go.Figure:
        """Return a figure without title or theme, for a dashboard page that supplies both."""
        layout = self.drawing["layout"]
        if self.shares_legend:
            layout = layout | {"showlegend": False}
        elif self._legend_entries > _LEGEND_ON_TOP:
            layout = layout | self._legend_beside(layout["height"])
        # Skip Plotly's validation, which is slow. Only `figure` validates.
        return go.Figure({"data": self.drawing["data"], "layout": layout}, _validate=False)

    def json(self) -> str:
        """Return the titled figure as JSON, without a theme, for the HTML report."""
        return str(go.Figure(self._titled(), _validate=False).to_json(validate=False))

    def showing_first(self, count: int) -> "Chart":
        """Return a copy in which only the first `count` legend groups start out visible."""
        traces = self.drawing["data"]
        groups = dict.fromkeys(each["legendgroup"] for each in traces if "legendgroup" in each)
        hidden = list(groups)[count:]
        shown = [
            each | {"visible": "legendonly"} if each.get("legendgroup") in hidden else each
            for each in traces
        ]
        return replace(self, drawing=self.drawing | {"data": shown})

    def own_layout(self) -> Spec:
        """Return the extra layout of a standalone figure: the title, and room for the legend."""
        layout = self.drawing["layout"]
        top = 100 if layout.get("annotations") else 80
        title = {
            "text": escape_label(self.title),
            "subtitle": {"text": escape_label(_shorten(self.subject))},
        }
        place = {"x": 0, "xref": "container", "y": 1, "yanchor": "top", "pad": {"l": 12, "t": 26}}
        own = {
            "title": title | place,
            "margin": layout["margin"] | {"t": top},
            "showlegend": layout.get("showlegend", self._legend_entries != 1),
            **self._legend_beside(layout["height"] + top - layout["margin"]["t"]),
        }
        # A figure is narrower than a page, and inner panels' ticks would touch their neighbours.
        for name, each in layout.items():
            if name.startswith("yaxis") and "matches" in each and not each["title"]["text"]:
                own[name] = each | {"showticklabels": False}
        return own

    @property
    def _legend_entries(self) -> int:
        return sum("name" in each and each.get("showlegend", True) for each in self.drawing["data"])

    def _legend_beside(self, height: int) -> Spec:
        """Put the legend at the side, with enough height that Plotly does not scroll it."""
        needed = _LEGEND_LINE * self._legend_entries + 2 * _TOP + _BOTTOM
        return {"legend": {"tracegroupgap": 0}, "height": max(height, needed)}

    def _titled(self) -> Spec:
        return {"data": self.drawing["data"], "layout": self.drawing["layout"] | self.own_layout()}


def metric_title(metric: str) -> str:
    """Return a metric's label with its direction, such as "AUROC: higher is better"."""
    about = METRICS[metric]
    return f"{about.label}: {'higher' if about.higher_is_better else 'lower'} is better"


def escape_label(text: str) -> str:
    """Escape a user's text, so that Plotly reads no HTML, LaTeX or hover placeholder in it."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%", "&#37;")


def axis(title: str = "", **settings: Any) -> Spec:
    """An axis with a plain-text title."""
    look = {"showgrid": True, "gridcolor": _GRID_COLOUR, "zeroline": False, "exponentformat": "e"}
    return (
        {"title": {"text": escape_label(title), "standoff": 14}, "automargin": True}
        | look
        | settings
    )


def percent_axis(title: str, **settings: Any) -> Spec:
    """An axis of fractions, marked in percent."""
    return axis(title, tickformat=".4~%", **settings)


def named_axis(names: Sequence[str], title: str = "", **settings: Any) -> Spec:
    """A categorical axis with names at 0, 1, … Plotly's own would read "2024" as a number."""
    ticks = {
        "tickvals": list(range(len(names))),
        "ticktext": [escape_label(name) for name in names],
    }
    return axis(title, **{"showgrid": False} | ticks | settings)


def drawing(traces: Sequence[Spec], height: int = 380, **layout: Any) -> Spec:
    """Build a Plotly figure dictionary, with the legend on top and no theme."""
    shared = {
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 36, "b": _BOTTOM},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "top", "yref": "container"},
        "hovermode": "closest",
        "template": {"layout": {}},
    }
    return {"data": list(traces), "layout": shared | layout}


class Panels:
    """A grid of titled subplots that share their axes."""

    def __init__(self, titles: Sequence[str], across: int, panel_height: int) -> None:
        self._titles = titles
        self._rows = math.ceil(len(titles) / across)
        self._across = math.ceil(len(titles) / self._rows)
        self._height = panel_height

    def of(self, place: int) -> Spec:
        """Return the `xaxis` and `yaxis` keys that assign a trace to the subplot at `place`."""
        return {"xaxis": f"x{_suffix(place)}", "yaxis": f"y{_suffix(place)}"}

    def drawing(self, traces: Sequence[Spec], x: Spec, y: Spec, **layout: Any) -> Spec:
        inner = self._rows * (self._height + _BETWEEN) - _BETWEEN
        gap = 0.045
        width = (1 + gap) / self._across
        # Hide category labels on inner panels, where they would overlap the panel to the left.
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
                {"text": f"<b>{escape_label(title)}</b>", "x": sum(across) / 2, "y": top}
                | {"xref": "paper", "yref": "paper", "xanchor": "center", "yanchor": "bottom"}
                | {"showarrow": False, "font": {"size": 13}}
            )
        above = _TOP if layout.get("showlegend") else _TOP // 2
        margin = {"l": 10, "r": 16, "t": above, "b": _BOTTOM}
        return drawing(traces, inner + above + _BOTTOM, annotations=titles, margin=margin, **layout)


def threshold_trace(points: Sequence[NDArray[np.float64]], mode: str) -> Spec:
    """Build a scatter trace from (x, y, threshold) arrays. The threshold shows on hover."""
    x, y, threshold = points
    place = {"x": x.astype(np.float32), "y": y.astype(np.float32)}
    return {"type": "scatter", "mode": mode, "customdata": threshold} | place


def ribbon(x: ArrayLike, low: ArrayLike, high: ArrayLike, fill: str) -> Spec:
    """Build a shaded band between `low` and `high`, to draw behind a line."""
    across, up = (
        np.concatenate([there, np.flip(back)], dtype=np.float32)
        for there, back in ((x, x), (high, low))
    )
    outline = {"type": "scatter", "x": across, "y": up, "mode": "lines"}
    look = {"fill": "toself", "fillcolor": fill, "line": {"width": 0}}
    return outline | look | {"hoverinfo": "skip", "showlegend": False}


class Colours:
    """One colour for each dataset and score, the same on every page and in both themes.

    A member score shares its colour with its average, and is drawn dashed or hatched.
    """

    def __init__(self, datasets: Sequence[str], families: Mapping[str, str]) -> None:
        """`families` maps each average to its member score, and any other score to itself."""
        self._datasets = {name: nth_colour(place + 1) for place, name in enumerate(datasets)}
        self._datasets |= {ID: BLUE, CALIBRATION: GREY}
        places = {
            name: n for n, name in enumerate(dict.fromkeys([*_FIRST_SCORES, *families.values()]))
        }
        self._scores = {score: nth_colour(places[family]) for score, family in families.items()}

    def dataset(self, name: str) -> str:
        return self._datasets.get(name, GREY)

    def score(self, name: str) -> str:
        return self._scores.get(name, GREY)


@lru_cache(maxsize=1)
def colours_of(store: Store) -> Colours:
    """Return a store's colours. Adding runs or datasets does not change existing colours."""
    return Colours(dataset_names(store), score_families(store))


def nth_colour(place: int) -> str:
    """Return the palette's colour at an index, wrapping around."""
    return PALETTE[place % len(PALETTE)]


def faded(colour: str, opacity: float) -> str:
    """A #RRGGBB colour made translucent."""
    red, green, blue = bytes.fromhex(colour[1:])
    return f"rgba({red},{green},{blue},{opacity:.2f})"


class CannotDrawError(UserError):
    """Kaleido or its browser is missing, or does not work."""


def render_files(wanted: Sequence[tuple[Chart, str]]) -> list[bytes]:
    """Render each (chart, format) to SVG, PDF or PNG bytes, with Kaleido and headless Chrome."""
    if not wanted:
        return []
    if find_spec("kaleido") is None:
        raise CannotDrawError(f"Figures as files need Kaleido: run `{install_line('figures')}`.")
    from kaleido.errors import ChromeNotFoundError

    # Use a new thread, since `asyncio.run` fails inside a notebook's running event loop.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, _draw(wanted)).result()
        except ChromeNotFoundError as error:
            raise CannotDrawError(
                "Figures as files need Chrome or Chromium. Install one, or run kaleido_get_chrome."
            ) from error
        except Exception as error:  # the errors of Kaleido and its browser have no common base
            cause = str(next(iter(error.args), "")).partition("\n")[0].rstrip(". ")
            raise CannotDrawError(
                "Figures as files need a Chrome that starts, and this one failed "
                f"({cause or type(error).__name__}). Name another in $BROWSER_PATH."
            ) from error


async def _draw(wanted: Sequence[tuple[Chart, str]]) -> list[bytes]:
    from kaleido import Kaleido

    files = []
    # MathJax would be fetched from the network.
    kaleido = Kaleido(mathjax=False)
    try:
        await asyncio.wait_for(kaleido.open(), _SECONDS_TO_START)
        for chart, form in wanted:
            figure = chart.figure()
            size = {"width": WIDTH, "height": figure.layout.height}
            files.append(await kaleido.calc_fig(figure.to_dict(), opts={"format": form, **size}))
    finally:
        # Once cancelled, it kills a browser that does not answer.
        await asyncio.wait_for(kaleido.close(), _SECONDS_TO_CLOSE)
    return files


def _shorten(text: str) -> str:
    return text if len(text) <= 130 else f"{text[:80]} … {text[-45:]}"


def _suffix(place: int) -> str:
    return str(place + 1) if place else ""
