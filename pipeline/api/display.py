"""Small pieces of HTML for notebooks."""

import html
from collections.abc import Iterable, Sequence


def html_summary(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A title above a table, in which all names stay text."""

    def line(tag: str, cells: Sequence[object]) -> str:
        return "".join(f"<{tag}>{html.escape(str(cell))}</{tag}>" for cell in cells)

    body = "".join(f"<tr>{line('td', row)}</tr>" for row in rows)
    table = f"<table><thead><tr>{line('th', header)}</tr></thead><tbody>{body}</tbody></table>"
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(title)}</b>'
        f"{table if body else ''}</div>"
    )
