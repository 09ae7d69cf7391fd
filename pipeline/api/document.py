"""The base of results that come as tables, as text in each format, and as figures."""

import io
import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike
from pipeline.api.tabular import Tabular
from pipeline.progress import Progress
from pipeline.reports.output_files import write_figures, write_text
from pipeline.reports.tables import Section, terminal_text, to_latex, to_markdown, write_csv
from store.errors import ResultWarning, UserError, counted, unknown
from store.wording import option

if TYPE_CHECKING:
    import pandas as pd

    from pipeline.reports.html import Menus
    from store.figures.chart import Chart

Table = tuple[Sequence[str], list[dict[str, Any]]]


class Format(StrEnum):
    """A report's formats."""

    table = "table"
    csv = "csv"
    json = "json"
    markdown = "markdown"
    latex = "latex"
    html = "html"


_SUFFIXES = {
    ".txt": Format.table,
    ".csv": Format.csv,
    ".json": Format.json,
    ".md": Format.markdown,
    ".tex": Format.latex,
    ".html": Format.html,
}


class Document(Tabular):
    """Results that come as a DataFrame, and as text in each format."""

    _progress: Progress

    @abstractmethod
    def _table(self) -> Table:
        """The columns and the records of the CSV."""

    @abstractmethod
    def _json(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def _menus(self) -> "list[Menus]":
        """The charts of each section."""

    @abstractmethod
    def _figures(self) -> "dict[str, Chart]":
        """The charts for a paper, by file name."""

    @abstractmethod
    def _whole_sections(self) -> list[Section]:
        """Every table, where `_sections` may be only what fits a screen."""

    def _typeset_sections(self) -> list[Section]:
        """The tables of Markdown and LaTeX, which go into users' documents and so stay the same."""
        return self._whole_sections()

    @property
    def verdict(self) -> list[str]:
        """What is best, whether its lead is real, what to distrust, and the next command."""
        return [line for section in self._sections() for line in section.verdict]

    def to_frame(self) -> "pd.DataFrame":
        """The numbers, with the columns of the CSV. Rates are fractions, at full precision."""
        import pandas as pd

        columns, records = self._table()
        return pd.DataFrame(records, columns=list(columns))

    def render(self, format: str = "table") -> str:  # noqa: A002
        """The text that the command line prints.

        Args:
            format: `table`, `csv`, `json`, `markdown`, `latex` or `html`. The last is a whole
                page with interactive charts, which needs no network.

        Example:
            ```python
            print(run.report(metric="auroc").render("latex"))
            ```
        """
        match format:
            case Format.table:
                return terminal_text(self._sections())
            case Format.csv:
                file, (columns, records) = io.StringIO(), self._table()
                rows = (list(each.values()) for each in records)
                write_csv(file, columns, rows, spreadsheet=True)
                return file.getvalue()
            case Format.json:
                return json.dumps(self._json(), indent=1) + "\n"
            case Format.markdown:
                return to_markdown(self._typeset_sections())
            case Format.latex:
                return to_latex(self._typeset_sections())
            case Format.html:
                from pipeline.reports import html

                parts = list(zip(self._whole_sections(), self._menus(), strict=True))
                return html.page(parts, self._progress)
        raise unknown("format", format, [each.value for each in Format])

    def save(self, path: PathLike, format: str | None = None) -> Path:  # noqa: A002
        """Write a UTF-8 file, replacing any of that name.

        Args:
            path: The file. Its folder is made if need be.
            format: As for `render`. Default: by the suffix, one of `.txt`, `.csv`, `.json`,
                `.md`, `.tex` and `.html`.

        Returns:
            The file's path.

        Example:
            ```python
            run.report().save("results/report.html")
            ```
        """
        file = Path(path).expanduser()
        form = format or _SUFFIXES.get(file.suffix.lower())
        if form is None:
            raise UserError(
                f"The name {file.name!r} gives no format. End it with one of "
                f"{', '.join(_SUFFIXES)}, or give {option('format', 'csv')}, for example."
            )
        return write_text(file, self.render(form))

    def save_figures(self, folder: PathLike) -> list[Path]:
        """Write the figures as SVG and PDF, with their numbers as CSV. It needs Kaleido.

        Without that it warns, and writes the interactive `report.html` there instead.

        Args:
            folder: Made if need be. Files of the same names in it are replaced.

        Returns:
            The files' paths.
        """
        from store.figures.chart import CannotDrawError

        place = Path(folder).expanduser()
        if not (figures := self._figures()):
            raise UserError("There is nothing to draw yet: figures need ID and OOD scores.")
        try:
            written = write_figures(figures, place)
        except CannotDrawError as error:
            page = self.save(place / "report.html")
            self._progress.warn(f"{error} Only the interactive {page} was written.", ResultWarning)
            return [page]
        self._progress.note(f"Wrote {counted(len(figures), 'figure')} into {place}.")
        return written
