"""What all figures share: the `Chart` class, labels, axes and panels, and export to files."""

import asyncio
import base64
import html
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike, NDArray

from store.analysis.filters import SampleFilter
from store.display import METRICS
from store.errors import UserError
from store.wording import install_line

Spec = dict[str, Any]

_GRID_COLOUR = "rgba(136,136,136,0.18)"
THRESHOLD_HOVER = "Threshold %{customdata:.17~g}"
"""With every digit, since a rounded threshold gives other counts where scores tie."""
WIDTH = 1000
"""Of a figure in a file, in pixels."""
_TOP, _BOTTOM, _BETWEEN = 64, 50, 84
_LINE, _LETTER = 16, 6.5
"""The height of a line of text and the mean width of a letter, in pixels."""
_LEGEND_ROW, _LEGEND_KEY = 20, 70
_LEGEND = {"tracegroupgap": 0, "itemwidth": 50}
_NARROW_PAGE = 680
"""The width in pixels down to which a page has room for a chart's whole legend."""
_LABEL_LETTERS, _CAPTION_LETTERS, _MOST_LINES = 36, 100, 8
_FONT = "Arial, Helvetica, sans-serif"
_SECONDS_TO_START, _SECONDS_TO_CLOSE = 60, 10


class Click(NamedTuple):
    """The point of a chart that was clicked."""

    trace: int
    point: int


@dataclass(frozen=True)
class Chart:
    """A Plotly figure with its captions and its data. The captions are plain text."""

    title: str
    subject: str
    """The subtitle: which run, score or dataset it shows. The dashboard omits it."""
    reading: str
    """A sentence or two on how to read it. It is the key to bands, whiskers and outlines."""
    drawing: Spec
    header: Sequence[str]
    rows: Callable[[], Iterable[Sequence[object]]]
    """Returns the data, with the columns `header`. It is called only for a download."""
    images: Callable[[Click], SampleFilter | None] | None = None
    """Returns the samples behind a point, which the dashboard opens on a click."""

    def figure(self) -> go.Figure:
        """Return a standalone figure, for a notebook or a file."""
        return go.Figure(self._titled()).update_layout(template="plotly_white", font_family=_FONT)

    def embedded(self) -> go.Figure:
        """Return a figure without title or theme, for a dashboard page that supplies both."""
        return _Prebuilt(self.drawing["data"], self.drawing["layout"] | self._legend_on_top())

    def json(self) -> str:
        """Return the titled figure as JSON, for the HTML report, which adds theme and reading."""
        figure = _Prebuilt(**replace(self, reading="")._titled())
        return str(figure.to_json(validate=False))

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
        """Return the extra layout of a standalone figure: its captions, and a side legend."""
        layout = self.drawing["layout"]
        captions = (wrap_label(each, _CAPTION_LETTERS) for each in (self.subject, self.reading))
        caption = "<br>".join(filter(None, captions))
        notes = _most_lines(each["text"] for each in layout.get("annotations", ()))
        top = 64 + _LINE * (_most_lines([caption]) + notes)
        title = {
            "text": escape_label(_shorten(self.title, 100)),
            "subtitle": {"text": caption, "font": {"size": 12}},
        }
        place = {"x": 0, "xref": "container", "y": 1, "yanchor": "top", "pad": {"l": 12, "t": 26}}
        # Plotly would scroll a legend that is taller than the plot, and a file cannot be scrolled.
        legend = sum(_legend_height([name]) for name in self._legend) + _LEGEND_ROW + _TOP
        return {
            "title": title | place,
            "margin": layout["margin"] | {"t": top, "b": _TOP},
            "showlegend": layout.get("showlegend", True),
            "legend": _LEGEND,
            "height": top + max(layout["height"] - layout["margin"]["t"], legend),
        }

    @property
    def _legend(self) -> list[str]:
        """The legend's entries."""
        if self.drawing["layout"].get("showlegend") is False:
            return []
        traces = self.drawing["data"]
        return [each["name"] for each in traces if "name" in each and each.get("showlegend", True)]

    def _legend_on_top(self) -> Spec:
        """Make room above the plot for the rows that the legend takes on a narrow page."""
        layout, names = self.drawing["layout"], self._legend
        if not names:
            return {}
        widths = [_LEGEND_KEY + _LETTER * max(map(len, name.split("<br>"))) for name in names]
        fitting = max(1, int(_NARROW_PAGE // max(widths)))
        across = len(names) if sum(widths) <= _NARROW_PAGE else fitting
        rows = (names[start : start + across] for start in range(0, len(names), across))
        more = sum(map(_legend_height, rows)) - _LEGEND_ROW
        return {
            "height": layout["height"] + more,
            "margin": layout["margin"] | {"t": layout["margin"]["t"] + more},
            "legend": layout["legend"] | {"maxheight": layout["height"] + more},
        }

    def _titled(self) -> Spec:
        return {"data": self.drawing["data"], "layout": self.drawing["layout"] | self.own_layout()}


class _Prebuilt(go.Figure):  # type: ignore[misc]
    """A figure that is only serialised, so it skips building and validating Plotly's objects.

    They would take longer than all the rest of a page.
    """

    def __init__(self, data: Sequence[Spec], layout: Spec) -> None:
        size = {"height": layout["height"], "template": layout["template"]}
        super().__init__(layout=size, _validate=False)
        self._spec = {"data": [_packed(trace) for trace in data], "layout": layout}

    def to_dict(self) -> Spec:
        return self._spec


def _packed(value: Any) -> Any:
    """Encode a trace's numeric arrays as the typed arrays of plotly.js, which has no int64."""
    if isinstance(value, dict):
        return {name: _packed(each) for name, each in value.items()}
    if not isinstance(value, np.ndarray):
        return value
    if value.dtype.kind not in "if" or not value.size:
        return value.tolist()
    array = value.astype(np.int32) if value.dtype.kind == "i" else value
    packed = {"dtype": array.dtype.str[1:], "bdata": base64.b64encode(array.tobytes()).decode()}
    return packed | ({"shape": ", ".join(map(str, array.shape))} if array.ndim > 1 else {})


def metric_title(metric: str) -> str:
    """Return a metric's label with its direction, such as "AUROC: higher is better"."""
    about = METRICS[metric]
    return f"{about.label}: {'higher' if about.higher_is_better else 'lower'} is better"


def escape_label(text: str) -> str:
    """Escape a user's text, so that Plotly reads no HTML, LaTeX or hover placeholder in it."""
    return html.escape(text, quote=False).replace("$", "&#36;").replace("%", "&#37;")


def wrap_label(text: str, letters: int = _LABEL_LETTERS) -> str:
    """Escape a user's text and break it into lines, so that a long name doesn't crush the plot."""
    if len(text) <= letters:
        return escape_label(text)
    lines = textwrap.wrap(_shorten(text, _MOST_LINES * letters), letters, drop_whitespace=False)
    return "<br>".join(map(escape_label, lines))


def row_height(names: Iterable[str], least: int) -> int:
    """Return the height in pixels that each row of a vertical `named_axis` needs."""
    return max(least, 4 + _LINE * _most_lines(map(wrap_label, names)))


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
        "ticktext": [wrap_label(name) for name in names],
    }
    return axis(title, **{"showgrid": False} | ticks | settings)


def drawing(traces: Sequence[Spec], height: int = 380, **layout: Any) -> Spec:
    """Build a Plotly figure dictionary, with the legend on top and no theme."""
    shared = {
        "height": height,
        "margin": {"l": 10, "r": 16, "t": 36, "b": _BOTTOM},
        "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "top", "yref": "container"}
        | _LEGEND,
        "hovermode": "closest",
        "template": {"layout": {}},
    }
    wrapped = [
        each | {"name": wrap_label(html.unescape(each["name"]))} if "name" in each else each
        for each in traces
    ]
    return {"data": wrapped, "layout": shared | layout}


class Panels:
    """A grid of titled subplots that share their axes."""

    def __init__(self, titles: Sequence[str], across: int, panel_height: int) -> None:
        self._rows = math.ceil(len(titles) / across)
        self._across = math.ceil(len(titles) / self._rows)
        self._titles = [wrap_label(title, 84 // self._across) for title in titles]
        self._height = panel_height

    def of(self, place: int) -> Spec:
        """Return the `xaxis` and `yaxis` keys that assign a trace to the subplot at `place`."""
        return {"xaxis": f"x{_suffix(place)}", "yaxis": f"y{_suffix(place)}"}

    def drawing(self, traces: Sequence[Spec], x: Spec, y: Spec, **layout: Any) -> Spec:
        more_lines = _LINE * (_most_lines(self._titles) - 1)
        between = _BETWEEN + more_lines
        inner = self._rows * (self._height + between) - between
        gap = 0.045
        width = (1 + gap) / self._across
        # Hide the labels of inner panels, where they would touch the panel to the left.
        inside = {"title": {"text": ""}, "showticklabels": False}
        titles = []
        for place, title in enumerate(self._titles):
            row, column = divmod(place, self._across)
            top = 1 - row * (self._height + between) / inner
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
                {"text": f"<b>{title}</b>", "x": sum(across) / 2, "y": top}
                | {"xref": "paper", "yref": "paper", "xanchor": "center", "yanchor": "bottom"}
                | {"showarrow": False, "font": {"size": 13}}
            )
        above = more_lines + (_TOP if layout.get("showlegend") else _TOP // 2)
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


def cells(x: ArrayLike, y: ArrayLike, width: float, height: float, values: ArrayLike) -> Spec:
    """Build the cells of a heat map from their centres, coloured by the layout's `coloraxis`.

    They are bars, since Plotly saves a heat map as a bitmap. The layout needs `barmode="overlay"`.
    """
    base = np.asarray(y) - height / 2
    place = {"x": np.asarray(x), "width": width, "base": base, "y": np.full(len(base), height)}
    marker = {"color": np.asarray(values), "coloraxis": "coloraxis", "line": {"width": 0}}
    return {"type": "bar", "marker": marker, "showlegend": False} | place


def legend_key(name: str, mode: str, **look: Any) -> Spec:
    """Build a trace that draws nothing but a legend entry. `name` is plain text."""
    empty = {"type": "scatter", "x": [None], "y": [None], "mode": mode}
    return empty | {"name": escape_label(name)} | look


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


def _shorten(text: str, letters: int) -> str:
    half = letters // 2
    return text if len(text) <= letters else f"{text[:half]}…{text[1 - half :]}"


def _most_lines(labels: Iterable[str]) -> int:
    return max((1 + label.count("<br>") for label in labels), default=0)


def _legend_height(row: Sequence[str]) -> int:
    return _LEGEND_ROW + _LINE * (_most_lines(row) - 1)


def _suffix(place: int) -> str:
    return str(place + 1) if place else ""
