"""Tables as HTML for a notebook, and a whole report as one file that needs no network."""

import json
import re
from base64 import b64encode
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from jinja2 import Environment, PackageLoader
from markupsafe import Markup

from pipeline.progress import Progress
from pipeline.reports.tables import Section, split_to_width
from store.errors import visible

if TYPE_CHECKING:
    from store.figures.chart import Chart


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


def page(parts: Sequence[tuple[Section, Menus]], progress: Progress) -> str:
    """A page of tables and interactive charts. It is ASCII, and so right in any encoding.

    The first chart of each menu is also there as a picture, for where scripts do not run.
    """
    from plotly.offline import get_plotlyjs

    from store.figures.chart import CannotDrawError, render_files

    firsts = [next(iter(charts.values())) for _, menus in parts for charts in menus.values()]
    pictures, lack = [], ""
    try:
        pictures = [b64encode(svg).decode() for svg in render_files([(e, "svg") for e in firsts])]
    except CannotDrawError as error:
        lack = f"The figures of this report are interactive, and need scripts. {error}"
        progress.note(lack)
    script = re.sub(r"[^\x00-\x7f]", lambda sign: json.dumps(sign[0])[1:-1], get_plotlyjs())
    return _ascii(
        "page.html",
        parts=parts,
        pictures=pictures,
        lack=lack,
        blocks=split_to_width,
        plotly=Markup(script),
    )


def gallery(**values: object) -> str:
    """A page of images with their verdicts, without scripts."""
    return _ascii("gallery.html", base64=lambda data: b64encode(data).decode(), **values)


def _ascii(template: str, **values: object) -> str:
    text = _TEMPLATES.get_template(template).render(**values)
    return text.encode("ascii", "xmlcharrefreplace").decode()
