"""Charts and tables, each with its data to download."""

import html
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import streamlit as st

from app.components import links
from app.components.links import Link
from app.components.text import MISSING, plain
from store.figures.chart import WIDTH, Chart
from store.spreadsheet import to_csv

Row = Sequence[Any]
Formatter = Callable[[Any], str]

_LONG_TEXT = 16
_PLOTLY = {"displaylogo": False, "modeBarButtonsToRemove": ["lasso2d", "autoScale2d", "toImage"]}


def section(
    title: str,
    reading: str,
    name: str,
    header: Sequence[str],
    rows: Callable[[], Iterable[Row]],
    buttons: str = "",
) -> None:
    """A heading, a sentence on how to read what follows, and a button for its data as NAME.csv.

    `title` and `reading` are Markdown, and `buttons` HTML. `rows` is called only for a download.
    """
    with st.container(horizontal=True, vertical_alignment="center", wrap=False):
        st.markdown(f"**{title}**  \n:gray[{reading}]", width="stretch")
        if buttons:
            st.html(buttons, width="content")
        st.download_button(
            "CSV",
            lambda: to_csv(header, rows()),
            f"{name}.csv",
            "text/csv",
            key=f"download-{name}",
            on_click="ignore",
            icon=":material/download:",
            type="tertiary",
        )


def chart(found: Chart, name: str, *, version: str = "", **options: Any) -> None:
    """Draw a chart with its heading and download buttons. A new `version` resets its state."""
    # Before it is made clickable, since a saved file cannot be clicked.
    layout = html.escape(json.dumps(found.own_layout() | {"width": WIDTH}))
    found = links.clickable(found, name)
    forms = "".join(f'<button value="{each}">{each.upper()}</button>' for each in ("svg", "png"))
    buttons = f'<div class="ood-save" data-chart="{name}" data-layout="{layout}">{forms}</div>'
    section(plain(found.title), plain(found.reading), name, found.header, found.rows, buttons)
    drawn = found.embedded()
    with st.container(key=f"figure-{name}"):
        key, height = f"chart-{name}{version}", drawn.layout.height
        options.setdefault("config", _PLOTLY)
        st.plotly_chart(drawn, key=key, height=height, **options)


def table(
    name: str,
    columns: Mapping[str, Formatter | None],
    rows: Iterable[Row],
    height: int | None = None,
) -> None:
    """Draw a table. `columns` maps each heading to a formatter, or to None for a text column.

    A value may be a `Link`.
    """
    styles = ["" if form else " class=words" for form in columns.values()]

    def cells(values: Row, style: str, form: Formatter) -> list[str]:
        # Beside many columns of numbers, a long text would get one word a line.
        if style and any(isinstance(each, str) and len(each) > _LONG_TEXT for each in values):
            style += " data-long"
        return [
            f"<td{style}>{each.html(form(each.value))}</td>"
            if isinstance(each, Link)
            else f"<td{style}>{MISSING if each is None else html.escape(form(each), False)}</td>"
            for each in values
        ]

    formats = [form or str for form in columns.values()]
    by_column = map(cells, zip(*rows, strict=True), styles, formats)
    head = "".join(map("<th{}>{}</th>".format, styles, map(html.escape, columns)))
    body = "".join(f"<tr>{''.join(row)}</tr>" for row in zip(*by_column, strict=True))
    html_table(name, f"<tr>{head}</tr>{body}", height)


def html_table(name: str, rows: str, height: int | None = None) -> None:
    """A table from rows that are already escaped, which scrolls if it outgrows `height`."""
    limit = f' style="max-height:{height}px"' if height else ""
    st.html(f'<div class="ood-table" data-table="{name}"{limit}><table>{rows}</table></div>')


def titled_table(
    title: str,
    reading: str,
    name: str,
    columns: Mapping[str, Formatter | None],
    rows: Sequence[Row],
    height: int | None = None,
) -> None:
    """A table under its heading. The download has the unrounded values, with rates as fractions."""

    def values() -> Iterable[Row]:
        return ([each.value if isinstance(each, Link) else each for each in row] for row in rows)

    section(title, reading, name, list(columns), values)
    table(name, columns, rows, height)


def tiles(*figures: tuple[str, str, str]) -> None:
    """A row of headline figures, each a label, a value and a note, all plain text."""
    cells = "".join(
        f'<div data-tile="{html.escape(label)}"><span>{html.escape(label)}</span>'
        f"<b>{html.escape(value)}</b><small>{html.escape(note)}</small></div>"
        for label, value, note in figures
    )
    st.html(f'<div class="ood-tiles">{cells}</div>')
