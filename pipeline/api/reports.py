"""What `report` and `compare` return."""

import io
import json
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.base import PathLike
from pipeline.api.tabular import Tabular
from pipeline.reports import markup, row_formats, terminal
from pipeline.reports.grid import Section
from store.display import METRICS, SELECTIVE_METRICS
from store.errors import UserError, unknown
from store.wording import option

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from pipeline.reports.html import Menus
    from store.analysis.comparison import Comparison
    from store.analysis.experiments import Experiment
    from store.analysis.summary import Summary

Table = tuple[Sequence[str], list[dict[str, Any]]]

HEADLINE = ("auroc", "fpr95_id_pos", "fpr95_ood_pos")
"""The metrics that tables for people show unless others are named."""
_ON_SCREEN = (*HEADLINE, *SELECTIVE_METRICS)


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

    @abstractmethod
    def _table(self) -> Table:
        """The columns and the records of the CSV."""

    @abstractmethod
    def _json(self) -> Mapping[str, Any]: ...

    @abstractmethod
    def _menus(self) -> "list[Menus]":
        """The charts of each section."""

    def _typeset_sections(self) -> list[Section]:
        """The tables of Markdown and LaTeX, which go into users' documents and so stay the same."""
        return self._sections()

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
                return terminal.render(self._sections())
            case Format.csv:
                file, (columns, records) = io.StringIO(), self._table()
                rows = (list(each.values()) for each in records)
                row_formats.write_csv(file, columns, rows, spreadsheet=True)
                return file.getvalue()
            case Format.json:
                return json.dumps(self._json(), indent=1) + "\n"
            case Format.markdown:
                return markup.markdown(self._typeset_sections())
            case Format.latex:
                return markup.latex(self._typeset_sections())
            case Format.html:
                from pipeline.reports import html

                return html.page(list(zip(self._sections(), self._menus(), strict=True)))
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
        text = self.render(form)
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(text, encoding="utf-8", newline="")
        except OSError as error:
            raise UserError(f"Cannot write {file}: {error.strerror}.") from error
        return file


@dataclass(frozen=True, repr=False)
class Report(Document):
    """Each score's metrics on each OOD dataset, for some runs and experiments.

    It shows as tables, and `first + second` joins two. A CSV or a DataFrame holds one kind of
    record: that of the runs if there are any, else that of the experiments.
    """

    _database: Path
    _runs: "tuple[tuple[Summary, Sequence[str]], ...]"
    """Each run's summary, and the metrics that were asked for."""
    _experiments: "tuple[tuple[Experiment, Sequence[str], Sequence[str]], ...]"
    """Each experiment, and the metrics and scores that were asked for."""

    @property
    def notes(self) -> dict[str, list[str]]:
        """What each run's results lack, by the run's name."""
        return {summary.run.run: summary.notes for summary, _ in self._runs}

    def __add__(self, other: "Report") -> "Report":
        if not isinstance(other, Report):
            return NotImplemented
        if other._database != self._database:
            raise UserError("These reports are of different stores, so they cannot be joined.")
        runs, experiments = self._runs + other._runs, self._experiments + other._experiments
        return Report(self._database, runs, experiments)

    def _sections(self) -> list[Section]:
        return self._sections_of(_ON_SCREEN)

    def _typeset_sections(self) -> list[Section]:
        return self._sections_of(HEADLINE)

    def _sections_of(self, default: Sequence[str]) -> list[Section]:
        from pipeline.reports.sections import experiment_section, run_section

        return [run_section(summary, metrics or default) for summary, metrics in self._runs] + [
            experiment_section(experiment, metrics or HEADLINE, scores)
            for experiment, metrics, scores in self._experiments
        ]

    def _json(self) -> dict[str, Any]:
        from pipeline.reports.records import experiment_records, run_records

        of_runs = [
            record
            for summary, metrics in self._runs
            for record in run_records(summary, metrics or list(METRICS))
        ]
        of_experiments = [
            record
            for experiment, metrics, scores in self._experiments
            for record in experiment_records(experiment, metrics or list(METRICS), scores)
        ]
        return {"runs": of_runs, "experiments": of_experiments, "notes": self.notes}

    def _table(self) -> Table:
        from pipeline.reports.records import EXPERIMENT_COLUMNS, RUN_COLUMNS

        if self._runs:
            return RUN_COLUMNS, self._json()["runs"]
        return EXPERIMENT_COLUMNS, self._json()["experiments"]

    def _menus(self) -> "list[Menus]":
        from pipeline.reports.charts import experiment_charts, run_charts
        from store.analysis.run_results import RunResults
        from store.db.reader import Store

        menus = []
        with Store.open(self._database) as store:
            for summary, metrics in self._runs:
                run = RunResults(store, summary.run.run)
                # The charts read every sample's score, which the report doesn't hold.
                if run.summary.datasets != summary.datasets or any(
                    row not in run.summary.rows for row in summary.rows
                ):
                    raise UserError(
                        f"The run {run.name!r} has changed since this report was made, so the "
                        "charts would not match the tables. Make the report again."
                    )
                menus.append(run_charts(run, summary, metrics or _ON_SCREEN))
        return menus + [
            experiment_charts(experiment, metrics or HEADLINE, scores)
            for experiment, metrics, scores in self._experiments
        ]


@dataclass(frozen=True, repr=False)
class ComparisonReport(Document):
    """Scores ranked by mean AUROC, with paired tests against the best. It shows as tables.

    Runs that did not see the same samples are ranked apart: the DataFrame's `ranking` column
    counts those groups from 1.
    """

    _found: "Comparison"

    @property
    def notes(self) -> list[str]:
        """What was left out or ranked apart, and what to distrust."""
        return self._found.notes

    def held_out(self) -> "pd.DataFrame":
        """For each OOD dataset, how the score that is best on the others does on it."""
        import pandas as pd

        return pd.json_normalize(
            [
                {"ranking": number} | each
                for number, ranking in enumerate(self._json()["rankings"], 1)
                for each in ranking["held_out"]
            ],
            sep="_",
        )

    def plot(self, ranking: int = 1) -> "go.Figure":
        """Each score's paired difference from the best, in one of the rankings."""
        from store.figures.ranking import differences

        rankings = self._found.rankings
        if not 1 <= ranking <= len(rankings):
            raise UserError(f"There is no ranking {ranking}. They count from 1 to {len(rankings)}.")
        return differences(rankings[ranking - 1]).figure()

    def _sections(self) -> list[Section]:
        from pipeline.reports import comparison

        return comparison.sections(self._found)

    def _json(self) -> dict[str, Any]:
        from pipeline.reports import comparison

        return comparison.record(self._found)

    def _table(self) -> Table:
        records = [
            {"ranking": number} | each
            for number, ranking in enumerate(self._json()["rankings"], 1)
            for each in ranking["scores"]
        ]
        return list(records[0]), records

    def _menus(self) -> "list[Menus]":
        from store.figures.ranking import differences

        return [{"Ranking": {"AUROC": differences(each)}} for each in self._found.rankings]
