"""What `report` and `compare` return."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pipeline.api.document import Document, Table
from pipeline.progress import Progress
from pipeline.reports.tables import Section
from store.display import HEADLINE, METRICS, SELECTIVE_METRICS
from store.errors import UserError

if TYPE_CHECKING:
    import pandas as pd
    import plotly.graph_objects as go

    from pipeline.reports.html import Menus
    from store.analysis.comparison import Comparison
    from store.analysis.experiments import Experiment
    from store.analysis.run_results import RunResults
    from store.analysis.summary import Summary
    from store.figures.chart import Chart

_ON_SCREEN = (*HEADLINE, *SELECTIVE_METRICS)


@dataclass(frozen=True, repr=False)
class Report(Document):
    """Each score's metrics on each OOD dataset, for some runs and experiments.

    It shows as a verdict and tables, and `first + second` joins two. A CSV or a DataFrame holds
    one kind of record: that of the runs if there are any, else that of the experiments.
    """

    _database: Path
    _version: object
    """That of the store's file before it was read. None if the parts are of several."""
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
        """What each run's results lack, by the run's name."""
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
        return self._judged(
            sections + [brief_experiment_section(e) for e, _, _ in self._experiments]
        )

    def _whole_sections(self) -> list[Section]:
        runs = [(summary.without_repeats(), metrics) for summary, metrics in self._runs]
        return self._judged(self._tables(runs, _ON_SCREEN))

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

    def _judged(self, sections: list[Section]) -> list[Section]:
        """A section of each run and of each experiment, with its verdict."""
        from pipeline.reports.comparison import experiment_verdict
        from store.analysis.experiments import TOTAL

        found = [self._verdict_on([summary]) for summary, _ in self._runs]
        found += [
            experiment_verdict(e, (scores or [TOTAL])[0]) for e, _, scores in self._experiments
        ]
        return [replace(each, verdict=lines) for each, lines in zip(sections, found, strict=True)]

    def _verdict_on(self, summaries: "list[Summary]") -> list[str]:
        from pipeline.reports.comparison import runs_verdict

        # The tables of a report stay true of their time, even where its store has changed or gone.
        with suppress(UserError), self._results([each for each in summaries if each.rows]) as runs:
            return runs_verdict(runs, self._scores) if runs else []
        return ["The store has changed since this report was made, so it has no verdict."]

    @contextmanager
    def _results(self, summaries: "Sequence[Summary]") -> "Iterator[list[RunResults]]":
        """Every sample's scores, which charts and tests read and the report doesn't hold."""
        from store.analysis.run_results import RunResults, clear_score_cache
        from store.db.reader import Store
        from store.db.schema import file_version

        with Store.open(self._database) as store:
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
    """Scores ranked by mean AUROC, with paired tests against the best. It shows as tables.

    Runs that did not see the same samples are ranked apart: the DataFrame's `ranking` column
    counts those groups from 1.
    """

    _found: "Comparison"
    _verdicts: Sequence[Sequence[str]]
    _whole: bool
    _progress: Progress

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
