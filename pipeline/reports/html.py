"""The report as one HTML file that needs no network."""

import json
import re
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from plotly.offline import get_plotlyjs

from pipeline.reports.figures import Figure, experiment_figures, run_figures
from pipeline.reports.grid import Grid, Number, Section
from pipeline.reports.sections import experiment_section, run_section
from store.analysis.experiments import Experiment
from store.analysis.run_results import RunResults
from store.analysis.summary import Summary
from store.db.reader import Store
from store.errors import visible


def render(
    store: Store,
    summaries: Sequence[Summary],
    experiments: Sequence[Experiment],
    metrics: Sequence[str],
) -> str:
    """A page with the tables and interactive figures of some runs and experiments."""
    parts = [
        (run_section(each, metrics), run_figures(RunResults(store, each.run.run), each, metrics))
        for each in summaries
    ]
    parts += [
        (experiment_section(each, metrics), experiment_figures(each, metrics))
        for each in experiments
    ]
    links = "".join(
        f'<li><a href="#part-{number}">{_text(section.title)}</a></li>'
        for number, (section, _) in enumerate(parts)
    )
    page = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Template(page).substitute(
        contents=f"<nav><ul>{links}</ul></nav>" if len(parts) > 1 else "",
        sections="\n".join(_section(number, *part) for number, part in enumerate(parts)),
        # In ASCII, so that the file is right whatever encoding stdout has.
        plotly=re.sub(r"[^\x00-\x7f]", lambda sign: json.dumps(sign[0])[1:-1], get_plotlyjs()),
    )


def _text(text: str) -> str:
    return escape(visible(text)).encode("ascii", "xmlcharrefreplace").decode()


def _section(number: int, section: Section, figures: Sequence[Figure]) -> str:
    blocks = [f'<section id="part-{number}"><h2>{_text(section.title)}</h2>']
    blocks += [f'<p class="note">{_text(note)}</p>' for note in section.notes]
    return "\n".join([*blocks, *map(_figure, figures), *map(_table, section.grids), "</section>"])


def _figure(figure: Figure) -> str:
    choices = "".join(f"<option>{_text(name)}</option>" for name in figure.views)
    views = json.dumps(list(figure.views.values()), separators=(",", ":"), allow_nan=False)
    # No name may close the script element, or open a comment in it.
    data = views.replace("<", "\\u003c")
    return (
        f'<figure><h3>{_text(figure.title)}</h3><p class="note">{_text(figure.reading)}</p>'
        f'<select aria-label="{_text(figure.title)}">{choices}</select><div class="plot"></div>'
        f'<script type="application/json">{data}</script></figure>'
    )


def _table(grid: Grid) -> str:
    def cell(value: str | Number | None) -> str:
        if not isinstance(value, Number):
            return "<td>&ndash;</td>" if value is None else f'<td class="name">{_text(value)}</td>'
        number = f"<b>{_text(value.value)}</b>" if value.best else _text(value.value)
        spread = "" if value.spread is None else f" <small>&plusmn;{_text(value.spread)}</small>"
        return f"<td>{number}{spread}</td>"

    head = "".join(
        f"<th{' class=name' * all(isinstance(row[i], str) for row in grid.rows)}>{_text(name)}</th>"
        for i, name in enumerate(grid.header)
    )
    body = "\n".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in grid.rows)
    caption = f'<p class="note">{_text(grid.caption)}</p>' if grid.caption else ""
    return (
        f'<h3>{_text(grid.title)}</h3>{caption}<div class="table"><table>'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div>"
    )
