"""Pages run without a browser, and what they drew."""

import base64
import json
import os
import re
from html import unescape
from html.parser import HTMLParser
from unittest import mock
from urllib.parse import parse_qs

import numpy as np
from streamlit.components.v2.component_manager import BidiComponentManager
from streamlit.testing.v1 import AppTest

from app.menu import TABS

VIEWS = {
    "overview": ("overview", {}),
    "figure 1": ("overview", {"overview": "bars"}),
    "runs": ("overview", {"overview": "runs"}),
    "roc": ("curves", {}),
    "precision-recall": ("curves", {"curve": "pr", "positive": "ood", "log_rate": "1"}),
    "histograms": ("distributions", {}),
    "right and wrong": ("distributions", {"split": "right", "log_score": "1", "log_share": "1"}),
    "classes": ("distributions", {"split": "class"}),
    "figure 2": ("distributions", {"distributions": "two"}),
    "sizes": ("ensemble", {}),
    "why": ("ensemble", {"ensemble": "why"}),
    "threshold": ("threshold", {}),
    "by recall": ("threshold", {"by": "recall", "log_score": "1"}),
    "by value": ("threshold", {"by": "value"}),
    "mistakes": ("reliability", {}),
    "alarms": ("samples", {"samples": "alarms", "sample": ["id", "0"]}),
    "misses": ("samples", {"samples": "misses"}),
    "nearest": ("samples", {"samples": "nearest"}),
    "box": ("samples", {"samples": "box", "box": ["-99", "99", "-99", "99"]}),
    "slices": ("slices", {}),
    "sql": ("sql", {}),
}
"""Every page in each of its states: its module, and the address that leads there."""


def _script(module):
    import time

    import streamlit as st

    from app.components import selection
    from app.components.navigation import show_page
    from app.menu import PAGES

    start = time.perf_counter()
    selection.read_address()
    show_page(next(page for page in PAGES if page.module == module))
    st.session_state["seconds"] = time.perf_counter() - start


def draw(database, module, **address):
    """A page as a new visitor gets it. An exception on it is raised here."""
    if module in TABS:
        module, address = TABS[module], address | {TABS[module]: module}
    page = AppTest.from_function(_script, default_timeout=120, args=(module,))
    page.query_params.update(address)
    return redraw(page, database)


def redraw(page, database):
    with (
        mock.patch.dict(os.environ, OOD_DB=str(database)),
        mock.patch("sys.argv", ["main.py"]),
        # It would search every installed package for components, at each new visit.
        mock.patch.object(BidiComponentManager, "discover_and_register_components"),
    ):
        page.run()
    assert not page.exception, [(each.message, each.stack_trace) for each in page.exception]
    return page


class _Tables(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.found, self._rows, self._cell = {}, None, False
        for element in page.get("html"):
            self.feed(element.proto.body)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        if name := attributes.get("data-table") or attributes.get("data-tile"):
            self._rows = self.found[name] = [[]] if "data-tile" in attributes else []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th") or (tag == "b" and self._rows == [[]]):
            self._rows[-1].append("")
            self._cell = tag

    def handle_endtag(self, tag):
        if tag == self._cell:
            self._cell = False

    def handle_data(self, data):
        if self._cell:
            self._rows[-1][-1] += data


def table(page, name):
    """The text of a table's cells, its headings first."""
    return _Tables(page).found[name]


def tile(page, label):
    return table(page, label)[0][0]


def decode(value):
    """A JSON object of Plotly's, as an array if it encodes one."""
    if "bdata" not in value:
        return value
    array = np.frombuffer(base64.b64decode(value["bdata"]), value["dtype"])
    return array.reshape([int(n) for n in value.get("shape", "-1").split(",")])


def figures(page):
    """Each chart's specification, with its arrays decoded."""
    return [json.loads(each.proto.spec, object_hook=decode) for each in page.get("plotly_chart")]


def _unescaped(markdown):
    return markdown.replace("\\", "").replace("\u2060", "")


def advice(page):
    """All that the page advises or warns of, without Markdown's escapes."""
    return _unescaped(" ".join(each.value for each in (*page.info, *page.warning)))


def captions(page):
    """The page's captions and other Markdown, without its escapes."""
    return _unescaped(" ".join(each.value for each in (*page.caption, *page.markdown)))


def html_with(page, marker):
    """The page's pieces of HTML that start with a tag that has this text, joined."""
    bodies = (each.proto.body for each in page.get("html"))
    return "".join(each for each in bodies if marker in each.partition(">")[0])


def links(page, name):
    """The page and address of each link in a table, with the link's text."""
    found = re.findall(r'href="(\w*)\?(.*?)">(.*?)</a>', html_with(page, f'"{name}"'))
    return [(unescape(text), path, parse_qs(unescape(query))) for path, query, text in found]
