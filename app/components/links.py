"""Links between pages. A table's row, or a chart's point, bin or cell, opens its images by one.

A link is the user's selection with some changes, as a URL. `links.js` follows it without a reload.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from html import escape
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode

import streamlit as st
from pydantic import TypeAdapter, ValidationError

from app.components import selection
from store.analysis.filters import SampleFilter
from store.errors import UserError
from store.figures.chart import Chart, Click

PAGES = "links.pages"
"""The key of the session's `st.Page` objects, by path."""
FILTER, CLICKED = "only", "clicked"

_FILTERS = TypeAdapter(SampleFilter)
_THRESHOLD = ("by", "accept", "recall", "threshold", "threshold_of")
DETECTOR = ("score", "member", *_THRESHOLD)
"""The names under which the selection departs from the saved detector."""


class Link(NamedTuple):
    """A value that is shown as a link, as in a table's cell."""

    value: Any
    url: str

    def html(self, text: str | None = None) -> str:
        shown = escape(self.value if text is None else text)
        return f'<a class="ood-link" href="{escape(self.url)}">{shown}</a>'


def to_page(text: str, page: str, without: Sequence[str] = ()) -> Link:
    """Link to a page, with the selection less some names. The page "" is the current one."""
    kept = {name: values for name, values in selection.everything().items() if name not in without}
    return Link(text, f"{page}?{urlencode(kept, doseq=True)}")


def to_images() -> Callable[[Any, SampleFilter], Link]:
    """Return a function that links a value to some images. Call it after the page's pickers."""
    start = f"samples?{urlencode(_samples_address(), doseq=True)}&{FILTER}="
    return lambda value, wanted: Link(value, start + _quoted(wanted))


def chosen_filter() -> SampleFilter:
    """Return the filter that a link has put in the selection."""
    with suppress(IndexError, ValidationError):
        if (found := _FILTERS.validate_json(selection.get(FILTER)[0])).datasets:
            return found
    raise UserError("This link names no images. Click a row, a point or a bin on another page.")


def clickable(chart: Chart, name: str) -> Chart:
    """Mark a chart for `links.js`, which reports a click in the URL. If it has, open the images."""
    if chart.images is None:
        return chart
    if selection.get(CLICKED)[:1] == [name]:
        wanted = None
        with suppress(LookupError, TypeError, ValueError):
            wanted = chart.images(Click(*map(int, selection.get(CLICKED)[1:])))
        if wanted:
            address = _samples_address() | {FILTER: [_encoded(wanted)]}
            st.switch_page(st.session_state[PAGES]["samples"], query_params=address)
    layout = chart.drawing["layout"] | {"meta": {"clickable": name}}
    reading = f"{chart.reading} Click the chart to see the images there."
    return replace(chart, reading=reading, drawing=chart.drawing | {"layout": layout})


def _samples_address() -> dict[str, list[str]]:
    """Return the address of a list of images under the score and threshold that this page shows."""
    shown, address = selection.shown(), selection.everything()
    is_saved = shown.get("by") == ["saved"]
    for name in (FILTER, CLICKED, "verdict", "page", "sample", *(_THRESHOLD if is_saved else ())):
        address.pop(name, None)
    names = ("score", "member", *(() if is_saved else _THRESHOLD))
    return address | {name: shown[name] for name in names if name in shown} | {"samples": [FILTER]}


@lru_cache(maxsize=2048)
def _quoted(wanted: SampleFilter) -> str:
    """Cached, since a table has hundreds of links, and they outlast a change of the threshold."""
    return quote(_encoded(wanted), safe=",:")


def _encoded(wanted: SampleFilter) -> str:
    return _FILTERS.dump_json(wanted, exclude_defaults=True).decode()
