"""Reports, comparisons and figures."""

from pipeline.api.base import PathLike, ProjectBase, RunBase
from pipeline.api.keywords import Names, Numbers, Runs, names, run_names
from pipeline.api.plots import RunPlots
from pipeline.api.project_plots import ProjectPlots
from pipeline.api.report_requests import Wanted, compare_runs, make_report
from pipeline.api.reports import ComparisonReport, Report
from pipeline.api.slice_report import SliceReport


class ProjectReporting(ProjectBase):
    """Reports, comparisons and figures of several runs."""

    @property
    def plot(self) -> ProjectPlots:
        """Plotly figures of several runs or of an experiment: `project.plot.methods("demo")`."""
        return ProjectPlots(self)

    def report(
        self,
        *runs: Runs,
        experiment: str | None = None,
        metric: Names = None,
        score: Names = None,
        by: str | None = None,
        all: bool = False,  # noqa: A002
        figures: PathLike | None = None,
    ) -> Report | SliceReport:
        """Which score is best and how sure that is, with each score's metrics.

        Args:
            *runs: Runs or their names. Default: every run and every experiment.
            experiment: Instead of runs, compare this experiment's methods over its repeats.
            metric: Only these of `auroc`, `fpr95_id_pos`, `fpr95_ood_pos`, `aupr_in` and
                `aupr_out`, or of `aurc` and `error_auroc`. Default: data holds the first five, and
                tables the first three, with the last two in HTML and under `all`.
            score: Only these scores.
            by: Split alarms and metrics by `class`, or by a key of the metadata.
            all: Show every table, as naming a `metric` or a `score` does too.
            figures: Also write the papers' figures into this folder, as SVG and PDF.

        Returns:
            Tables that also come as a DataFrame, and as CSV, JSON, Markdown, LaTeX or HTML.

        Example:
            ```python
            project.report("pets", metric="auroc").save("table.tex")
            project.report(experiment="demo").to_frame()
            ```
        """
        wanted = Wanted(run_names(self, runs), experiment, names(metric), names(score), all)
        return make_report(self, wanted, by, figures)

    def compare(
        self,
        *runs: Runs,
        score: Names = None,
        dataset: Names = None,
        member: Numbers = None,
        all_members: bool = False,
        all: bool = False,  # noqa: A002
    ) -> ComparisonReport:
        """Rank scores by AUROC, and show which are statistically tied with the best.

        Args:
            *runs: Runs or their names. Those that saw the same samples are ranked together.
            score: Only these scores.
            dataset: Only these OOD datasets.
            member: The members that also compete alone. Default: 1.
            all_members: Let every member compete alone.
            all: Show every score and table.

        Returns:
            The ranking as tables, which also come as a DataFrame, as a figure and as text.

        Example:
            ```python
            project.compare("resnets", "tuned", score=["avg_energy", "avg_knn"])
            ```
        """
        return compare_runs(self, run_names(self, runs), score, dataset, member, all_members, all)


class RunReporting(RunBase):
    """The report, the comparison and the figures of one run."""

    @property
    def plot(self) -> RunPlots:
        """The dashboard's charts as Plotly figures: `run.plot.roc()`."""
        return RunPlots(self)

    def report(
        self,
        *,
        metric: Names = None,
        score: Names = None,
        by: str | None = None,
        all: bool = False,  # noqa: A002
        figures: PathLike | None = None,
    ) -> Report | SliceReport:
        """Which score is best and how sure that is, with each score's metrics.

        Args:
            metric: Only these metrics, as for `Project.report`.
            score: Only these scores.
            by: Split alarms and metrics by `class`, or by a key of the metadata.
            all: Show every table, as naming a `metric` or a `score` does too.
            figures: Also write the papers' figures into this folder, as SVG and PDF.

        Returns:
            Tables that also come as a DataFrame, and as CSV, JSON, Markdown, LaTeX or HTML.

        Example:
            ```python
            run.report().save("report.html")
            ```
        """
        wanted = Wanted([self.name], None, names(metric), names(score), all)
        return make_report(self, wanted, by, figures)

    def compare(
        self,
        *,
        score: Names = None,
        dataset: Names = None,
        member: Numbers = None,
        all_members: bool = False,
        all: bool = False,  # noqa: A002
    ) -> ComparisonReport:
        """Rank the run's scores by AUROC, and show which are statistically tied with the best.

        Args:
            score: Only these scores.
            dataset: Only these OOD datasets.
            member: The members that also compete alone. Default: 1.
            all_members: Let every member compete alone.
            all: Show every score and table.

        Returns:
            The ranking as tables, which also come as a DataFrame, as a figure and as text.

        Example:
            ```python
            tied = run.compare().to_frame().query("tied")
            ```
        """
        return compare_runs(self, [self.name], score, dataset, member, all_members, all)
