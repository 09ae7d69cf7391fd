"""Writing a report's figures as vector files."""

import re
from collections.abc import Mapping
from pathlib import Path

from store.db.files import key
from store.errors import UserError
from store.figures import files
from store.figures.canvas import Chart
from store.spreadsheet import to_csv

FORMATS = ("svg", "pdf")


def file_stem(owner: str, figure: str) -> str:
    """A name of a run's figure that is safe in a path, and that no other run's can have."""
    safe = re.sub(r"[^a-z0-9_]+", "-", owner.lower()).strip("-")[:60]
    return f"{safe}-{figure}" if safe == owner else f"{safe or 'run'}-{key(owner)[:6]}-{figure}"


def write_figures(charts: Mapping[str, Chart], folder: Path) -> list[Path]:
    """Each chart in each of `FORMATS`, and its numbers as CSV. It replaces files so named."""
    wanted = {f"{stem}.{form}": (chart, form) for stem, chart in charts.items() for form in FORMATS}
    contents = dict(zip(wanted, files.drawn(list(wanted.values())), strict=True))
    contents |= {f"{stem}.csv": to_csv(c.header, c.rows()).encode() for stem, c in charts.items()}
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, content in contents.items():
            (folder / name).write_bytes(content)
    except OSError as error:
        raise UserError(f"Cannot write into {folder}: {error.strerror}.") from error
    return [folder / name for name in sorted(contents)]
