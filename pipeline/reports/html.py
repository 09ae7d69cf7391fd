"""Tables as HTML for a notebook, and a whole report as one file that needs no network."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from pipeline.reports.grid import Section
from store.errors import visible

if TYPE_CHECKING:
    from store.figures.canvas import Chart

Menus = Mapping[str, Mapping[str, "Chart"]]
"""Charts by heading, then by their name in the menu under that heading."""

_TEMPLATES = Environment(
    loader=PackageLoader("pipeline.reports"),
    autoescape=True,
    trim_blocks=True,
    keep_trailing_newline=True,
    finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
)


def tables(sections: Sequence[Section]) -> str:
    """Sections as a fragment of HTML, without scripts."""
    return _TEMPLATES.get_template("tables.html").render(sections=sections)


def page(parts: Sequence[tuple[Section, Menus]]) -> str:
    """A page of tables and interactive charts. It is ASCII, and so right in any encoding."""
    from plotly.offline import get_plotlyjs

    script = re.sub(r"[^\x00-\x7f]", lambda sign: json.dumps(sign[0])[1:-1], get_plotlyjs())
    text = _TEMPLATES.get_template("page.html").render(parts=parts, plotly=Markup(script))
    return text.encode("ascii", "xmlcharrefreplace").decode()
