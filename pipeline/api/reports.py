"""The results of `report` and `compare`, and the functions that build them."""

import io
import json
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.arguments import PathLike, member_numbers, names
from pipeline.api.database import open_store
from pipeline.api.results import Tabular
from pipeline.api.run_requests import CompareRequest, ReportRequest
from pipeline.progress import Progress
from pipeline.reports.output_files import write_figures, write_text
from pipeline.reports.tables import Section, terminal_text, to_latex, to_markdown
from pipeline.runtime.rows import write_csv
from store.display import HEADLINE, METRICS, SELECTIVE_METRICS
from store.errors import ResultWarning, UserError, plural, unknown
from store.spreadsheet import safe_text
from store.wording import option

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from pipeline.reports.html import Menus
    from store.analysis.comparison import Comparison
    from store.analysis.experiments import Experiment
    from store.analysis.run_results import RunResults
    from store.analysis.slices import Slices
    from store.analysis.summary import Summary
    from store.figures.chart import Chart

Table = tuple[Sequence[str], list[dict[str, Any]]]


_ON_SCREEN = (*HEADLINE, *SELECTIVE_METRICS)


class Format(StrEnum):
    """The output formats of a report."""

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
    """A result that can be converted to a DataFrame, to text in each format, and to figures."""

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
        """All tables. `_sections` may return only as many as fit on a screen."""

    def _typeset_sections(self) -> list[Section]:
        """The tables for Markdown and LaTeX. Users' documents include them, so keep them stable."""
        return self._whole_sections()

    @property
    def verdict(self) -> list[str]:
        """The conclusion: the best score, whether its lead is significant, caveats, next step."""
        return [line for section in self._sections() for line in section.verdict]

    def to_frame(self) -> "pd.DataFrame":
        """Return the CSV's columns as a DataFrame. Rates are fractions, at full precision."""
        import pandas as pd

        columns, records = self._table()
        return pd.DataFrame(records, columns=list(columns))

    def render(self, format: str = "table") -> str:  # noqa: A002
        """Return the text that the command line prints.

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
                write_csv(file, columns, rows, safe_text)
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
            path: The file. Its folder is created if necessary.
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

        Without Kaleido it warns, and writes an interactive `report.html` there instead.

        Args:
            folder: Created if necessary. Files of the same names in it are replaced.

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
        self._progress.note(f"Wrote {plural(len(figures), 'figure')} into {place}.")
        return written


@dataclass(frozen=True, repr=False)
class Report(Document):
    """Each score's metrics on each OOD dataset, for some runs and experiments.

    It displays as a verdict and tables, and `first + second` joins two reports. Its CSV and its
    DataFrame hold the runs' rows if there are any runs, and otherwise the experiments' rows.
    """

    _database: Path
    _version: object
    """The version of the store's file before it was read. None if joined reports differ in it."""
    _runs: "tuple[tuple[Summary, Sequence[str]], ...]"
    """Each run's summary, and the metrics that were asked for."""
    _experiments: "tuple[tuple[Experiment, Sequence[str], Sequence[str]], ...]"
    """Each experiment, and the metrics and scores that were asked for."""
    _scores: Sequence[str]
    _whole: bool
    """Whether it shows every table."""
    _progress: Progress

    @property
    def notes(self) -> dict[str, list[str]]:
        """Notes on missing results, by run name."""
        return {summary.run.run: summary.notes for summary, _ in self._runs}

    def __add__(self, other: "Report") -> "Report":
        if not isinstance(other, Report):
            return NotImplemented
        if other._database != self._database:
            raise UserError("These reports are of different stores, so they cannot be joined.")
        runs, experiments = self._runs + other._runs, self._experiments + other._experiments
        whole = self._whole or other._whole
        version = self._version if other._version == self._version else None
        return replace(self, _version=version, _runs=runs, _experiments=experiments, _whole=whole)

    def _sections(self) -> list[Section]:
        from pipeline.reports.summary import (
            brief_experiment_section,
            brief_run_section,
            brief_runs_section,
        )

        if self._whole:
            return self._whole_sections()
        summaries = [summary for summary, _ in self._runs]
        if len(summaries) > 1:
            section = brief_runs_section(summaries, [each.name for each, _, _ in self._experiments])
            return [replace(section, verdict=self._verdict_on(summaries))]
        sections = [*map(brief_run_section, summaries)]
        return self._with_verdicts(
            sections + [brief_experiment_section(e) for e, _, _ in self._experiments]
        )

    def _whole_sections(self) -> list[Section]:
        runs = [(summary.without_repeats(), metrics) for summary, metrics in self._runs]
        return self._with_verdicts(self._tables(runs, _ON_SCREEN))

    def _typeset_sections(self) -> list[Section]:
        return self._tables(self._runs, HEADLINE)

    def _tables(
        self, runs: "Sequence[tuple[Summary, Sequence[str]]]", default: Sequence[str]
    ) -> list[Section]:
        from pipeline.reports.summary import experiment_section, run_section

        return [run_section(summary, metrics or default) for summary, metrics in runs] + [
            experiment_section(experiment, metrics or HEADLINE, scores)
            for experiment, metrics, scores in self._experiments
        ]

    def _with_verdicts(self, sections: list[Section]) -> list[Section]:
        """Add its verdict to the section of each run and each experiment."""
        from pipeline.reports.comparison import experiment_verdict
        from store.analysis.experiments import TOTAL

        found = [self._verdict_on([summary]) for summary, _ in self._runs]
        found += [
            experiment_verdict(e, (scores or [TOTAL])[0]) for e, _, scores in self._experiments
        ]
        return [replace(each, verdict=lines) for each, lines in zip(sections, found, strict=True)]

    def _verdict_on(self, summaries: "list[Summary]") -> list[str]:
        from pipeline.reports.comparison import runs_verdict

        # The report must still display its tables after the store has changed or been deleted.
        with suppress(UserError), self._results([each for each in summaries if each.rows]) as runs:
            return runs_verdict(runs, self._scores) if runs else []
        return ["The store has changed since this report was made, so it has no verdict."]

    @contextmanager
    def _results(self, summaries: "Sequence[Summary]") -> "Iterator[list[RunResults]]":
        """Reopen the runs: charts and tests need per-sample scores, which a report doesn't keep."""
        from store.analysis.run_results import RunResults, clear_score_cache
        from store.db.schema import file_version

        with open_store(self._database) as store:
            runs = [RunResults(store, each.run.run) for each in summaries]
            if file_version(self._database) != self._version:
                for run, summary in zip(runs, summaries, strict=True):
                    _check_unchanged(run, summary)
            try:
                yield runs
            finally:
                clear_score_cache()

    def _json(self) -> dict[str, Any]:
        from pipeline.reports.summary import experiment_records, run_records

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
        from pipeline.reports.summary import EXPERIMENT_COLUMNS, RUN_COLUMNS

        if self._runs:
            return RUN_COLUMNS, self._json()["runs"]
        return EXPERIMENT_COLUMNS, self._json()["experiments"]

    def _menus(self) -> "list[Menus]":
        from pipeline.reports.charts import experiment_charts, run_charts

        with self._results([summary for summary, _ in self._runs]) as runs:
            menus = [
                run_charts(run, summary.without_repeats(), metrics or _ON_SCREEN)
                for run, (summary, metrics) in zip(runs, self._runs, strict=True)
            ]
        return menus + [
            experiment_charts(experiment, metrics or HEADLINE, scores)
            for experiment, metrics, scores in self._experiments
        ]

    def _figures(self) -> "dict[str, Chart]":
        from pipeline.reports.charts import experiment_figures, run_figures

        figures: dict[str, Chart] = {}
        with self._results([summary for summary, _ in self._runs]) as runs:
            for run, (summary, metrics) in zip(runs, self._runs, strict=True):
                figures |= run_figures(run, summary.without_repeats(), metrics)
        for each in self._experiments:
            figures |= experiment_figures(*each)
        return figures


def _check_unchanged(run: "RunResults", earlier: "Summary") -> None:
    now = run.summary
    if now.datasets != earlier.datasets or any(row not in now.rows for row in earlier.rows):
        raise UserError(
            f"The run {run.name!r} has changed since this report was made, so the "
            "charts would not match the tables. Make the report again."
        )


@dataclass(frozen=True, repr=False)
class ComparisonReport(Document):
    """Scores ranked by mean AUROC, with paired tests against the best. It displays as tables.

    Runs that did not score the same samples are ranked separately: the DataFrame's `ranking` column
    counts those groups from 1.
    """

    _found: "Comparison"
    _verdicts: Sequence[Sequence[str]]
    _whole: bool
    _progress: Progress

    @property
    def notes(self) -> list[str]:
        """Notes on what was left out or ranked separately, and other caveats."""
        return self._found.notes

    def held_out(self) -> "pd.DataFrame":
        """Leave-one-out check: on each OOD dataset, evaluate the score that is best on the rest."""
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
        """Plot each score's paired difference from the best, in one of the rankings."""
        from store.figures.metrics import difference_chart

        rankings = self._found.rankings
        if not 1 <= ranking <= len(rankings):
            raise UserError(f"There is no ranking {ranking}. They count from 1 to {len(rankings)}.")
        return difference_chart(rankings[ranking - 1]).figure()

    def _sections(self) -> list[Section]:
        from pipeline.reports import comparison

        return comparison.sections(self._found, self._verdicts, self._whole)

    def _whole_sections(self) -> list[Section]:
        return replace(self, _whole=True)._sections()

    def _figures(self) -> "dict[str, Chart]":
        menus = enumerate(self._menus(), 1)
        return {f"ranking-{number}": each["Ranking"]["AUROC"] for number, each in menus}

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
        from store.figures.metrics import difference_chart

        return [{"Ranking": {"AUROC": difference_chart(each)}} for each in self._found.rankings]


@dataclass(frozen=True, repr=False)
class SliceReport(Document):
    """Alarms, AUROC and error for each value of a key, with 95% intervals, the worst first."""

    _found: "tuple[tuple[Slices, Chart], ...]"
    _whole: bool
    _progress: Progress

    def _sections(self) -> list[Section]:
        from pipeline.reports.slices import section

        return [section(each, self._whole) for each, _ in self._found]

    def _whole_sections(self) -> list[Section]:
        from pipeline.reports.slices import section

        return [section(each, whole=True) for each, _ in self._found]

    def _table(self) -> Table:
        from store.analysis.slices import HEADER, slice_row

        columns = ("run", "score", "member", "key", *HEADER)
        rows = [
            (found.run, *found.series, found.key, *slice_row(each))
            for found, _ in self._found
            for each in found.slices
        ]
        return columns, [dict(zip(columns, row, strict=True)) for row in rows]

    def _json(self) -> dict[str, Any]:
        return {"slices": self._table()[1]}

    def _menus(self) -> "list[Menus]":
        return [{"Slices": {"Alarms": chart}} for _, chart in self._found]

    def _figures(self) -> "dict[str, Chart]":
        from pipeline.reports.output_files import file_stem

        return {
            file_stem(each.run, file_stem(each.series.score, file_stem(each.key, "slices"))): chart
            for each, chart in self._found
        }


def make_report(
    database: Path,
    progress: Progress,
    request: ReportRequest,
    runs: list[str],
    experiment: str | None = None,
) -> Report | SliceReport:
    """Build the report that a request asks for, and save its figures if it names a folder."""
    found: Report | SliceReport
    if request.by is None:
        found = metrics_report(database, progress, request, runs, experiment)
    elif experiment or names(request.metric):
        raise UserError(
            f"{option('by')} splits a run's alarms, AUROC and error. Leave out "
            f"{option('experiment')} and {option('metric')}."
        )
    else:
        found = _slice_report(database, progress, request, runs, request.by)
    if request.figures is not None:
        found.save_figures(request.figures)
    return found


def _slice_report(
    database: Path, progress: Progress, request: ReportRequest, runs: list[str], key: str
) -> SliceReport:
    from pipeline.api.plot_selection import stored_scores
    from store.analysis.run_results import RunResults
    from store.analysis.slices import split_by
    from store.figures.alarms import slice_chart

    found = []
    with open_store(database) as store:
        for name in runs or store.run_names():
            run = RunResults(store, name)
            for score in names(request.score) or [""]:
                slices = split_by(stored_scores(run, score or None), key)
                found.append((slices, slice_chart(run, slices)))
    return SliceReport(tuple(found), request.all, progress)


def metrics_report(
    database: Path,
    progress: Progress,
    request: ReportRequest,
    runs: list[str],
    experiment: str | None = None,
) -> Report:
    """Build the report of some runs, of an experiment, or by default of the whole store."""
    from store.analysis.experiments import experiment_names, summarise_experiment
    from store.analysis.summary import summarise
    from store.db.schema import file_version

    metrics, scores = names(request.metric), names(request.score)
    for name in metrics:
        if name not in METRICS | SELECTIVE_METRICS:
            raise unknown("metric", name, METRICS | SELECTIVE_METRICS)
        if experiment and name in SELECTIVE_METRICS:
            raise UserError(f"An experiment's tables have no {name}. Report its runs instead.")
    of_ood = [name for name in metrics if name in METRICS]
    if experiment and runs:
        raise UserError(f"Give runs or {option('experiment', experiment)}, not both.")
    version = file_version(database)
    with open_store(database) as store:
        if not store.run_names():
            raise UserError(
                f"{store.files.database} has no runs. Make one with `auto`, `train`, `register` "
                "or `demo`."
            )
        named = [experiment] if experiment else []
        if not runs and not experiment:
            runs = store.run_names()
            named = experiment_names(store) if of_ood or not metrics else []
        summaries = [summarise(store, name) for name in runs]
        experiments = [summarise_experiment(store, name) for name in named]
    if scores:
        known = [row.score for summary in summaries for row in summary.rows]
        known += [row.score for summary in summaries for row in summary.selective]
        known += [at[0] for each in experiments for arm in each.arms for at in arm.metrics]
        for name in scores:
            if name not in known:
                raise unknown("score", name, dict.fromkeys(known))
        summaries = [summary.of_scores(scores) for summary in summaries]
    return Report(
        database,
        version,
        tuple((summary, metrics) for summary in summaries),
        tuple((each, of_ood, scores) for each in experiments),
        scores,
        request.all or bool(metrics or scores),
        progress,
    )


def compare_runs(
    database: Path, progress: Progress, request: CompareRequest, runs: list[str]
) -> ComparisonReport:
    """Rank the scores of some runs."""
    from pipeline.reports.comparison import ranking_verdict
    from store.analysis.comparison import compare
    from store.analysis.run_results import RunResults

    members = member_numbers(request.member)
    if members and request.all_members:
        raise UserError(
            f"{option('member', members)} and {option('all_members', True)} contradict each "
            "other. Give one."
        )
    if not runs:
        raise UserError("Name one run to compare its scores, or several.")
    with open_store(database) as store:
        results = [RunResults(store, name) for name in runs]
        ranked_alone = None if request.all_members else members or [1]
        found = compare(results, names(request.dataset), names(request.score), ranked_alone)
        verdicts = [ranking_verdict(ranking, results) for ranking in found.rankings]
    return ComparisonReport(found, verdicts, request.all, progress)
