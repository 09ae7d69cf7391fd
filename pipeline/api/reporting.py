"""Reports, comparisons and figures."""

from pipeline.api.base import Handle, ProjectBase, RunBase
from pipeline.api.keywords import Names, Numbers, Runs, member_numbers, names, run_names
from pipeline.api.plots import RunPlots
from pipeline.api.project_plots import ProjectPlots
from pipeline.api.reports import ComparisonReport, Report
from store.display import METRICS, SELECTIVE_METRICS
from store.errors import UserError, unknown
from store.wording import command, option


class ProjectReporting(ProjectBase):
    """Reports, comparisons and figures of several runs."""

    @property
    def plot(self) -> ProjectPlots:
        """Plotly figures of several runs or of an experiment: `project.plot.methods("demo")`."""
        return ProjectPlots(self)

    def report(
        self, *runs: Runs, experiment: str | None = None, metric: Names = None, score: Names = None
    ) -> Report:
        """Each score's metrics on each OOD dataset, and the error on ID.

        Args:
            *runs: Runs or their names. Default: every run and every experiment.
            experiment: Instead of runs, compare this experiment's methods over its repeats.
            metric: Only these of `auroc`, `fpr95_id_pos`, `fpr95_ood_pos`, `aupr_in` and
                `aupr_out`, or of `aurc` and `error_auroc`. Default: data holds the first five, and
                tables the first three, with the last two in a terminal and in HTML.
            score: Only these scores.

        Returns:
            Tables that also come as a DataFrame, and as CSV, JSON, Markdown, LaTeX or HTML.

        Example:
            ```python
            project.report("pets", metric="auroc").save("table.tex")
            project.report(experiment="demo").to_frame()
            ```
        """
        return _report(self, run_names(self, runs), experiment, names(metric), names(score))

    def compare(
        self,
        *runs: Runs,
        score: Names = None,
        dataset: Names = None,
        member: Numbers = None,
        all_members: bool = False,
    ) -> ComparisonReport:
        """Rank scores by AUROC, and show which are statistically tied with the best.

        Args:
            *runs: Runs or their names. Those that saw the same samples are ranked together.
            score: Only these scores.
            dataset: Only these OOD datasets.
            member: The members that also compete alone. Default: 1.
            all_members: Let every member compete alone.

        Returns:
            The ranking as tables, which also come as a DataFrame, as a figure and as text.

        Example:
            ```python
            project.compare("resnets", "tuned", score=["avg_energy", "avg_knn"])
            ```
        """
        return compare_runs(self, run_names(self, runs), score, dataset, member, all_members)


class RunReporting(RunBase):
    """The report, the comparison and the figures of one run."""

    @property
    def plot(self) -> RunPlots:
        """The dashboard's charts as Plotly figures: `run.plot.roc()`."""
        return RunPlots(self)

    def report(self, *, metric: Names = None, score: Names = None) -> Report:
        """Each score's metrics on each OOD dataset, and the error on ID.

        Args:
            metric: Only these metrics, as for `Project.report`.
            score: Only these scores.

        Returns:
            Tables that also come as a DataFrame, and as CSV, JSON, Markdown, LaTeX or HTML.

        Example:
            ```python
            run.report().save("report.html")
            ```
        """
        return _report(self, [self.name], None, names(metric), names(score))

    def compare(
        self,
        *,
        score: Names = None,
        dataset: Names = None,
        member: Numbers = None,
        all_members: bool = False,
    ) -> ComparisonReport:
        """Rank the run's scores by AUROC, and show which are statistically tied with the best.

        Args:
            score: Only these scores.
            dataset: Only these OOD datasets.
            member: The members that also compete alone. Default: 1.
            all_members: Let every member compete alone.

        Returns:
            The ranking as tables, which also come as a DataFrame, as a figure and as text.

        Example:
            ```python
            tied = run.compare().to_frame().query("tied")
            ```
        """
        return compare_runs(self, [self.name], score, dataset, member, all_members)


def _report(
    handle: Handle, runs: list[str], experiment: str | None, metrics: list[str], scores: list[str]
) -> Report:
    from store.analysis.experiments import experiment_names, summarise_experiment
    from store.analysis.summary import summarise

    for name in metrics:
        if name not in METRICS | SELECTIVE_METRICS:
            raise unknown("metric", name, METRICS | SELECTIVE_METRICS)
        if experiment and name in SELECTIVE_METRICS:
            raise UserError(f"An experiment's tables have no {name}. Report its runs instead.")
    of_ood = [name for name in metrics if name in METRICS]
    if experiment and runs:
        raise UserError(f"Give runs or {option('experiment', experiment)}, not both.")
    with handle._open() as store:
        if not store.run_names():
            raise UserError(
                f"{store.files.database} has no runs. Make one with `{command('train')}`, "
                f"`{command('register')}` or `{command('demo')}`."
            )
        wanted = [experiment] if experiment else []
        if not runs and not experiment:
            runs, wanted = (
                store.run_names(),
                experiment_names(store) if of_ood or not metrics else [],
            )
        summaries = [summarise(store, name) for name in runs]
        experiments = [summarise_experiment(store, name) for name in wanted]
    if scores:
        known = [row.score for summary in summaries for row in summary.rows]
        known += [row.score for summary in summaries for row in summary.selective]
        known += [at[0] for each in experiments for arm in each.arms for at in arm.metrics]
        for name in scores:
            if name not in known:
                raise unknown("score", name, dict.fromkeys(known))
        summaries = [summary.of_scores(scores) for summary in summaries]
    return Report(
        handle._files.database,
        tuple((summary, metrics) for summary in summaries),
        tuple((each, of_ood, scores) for each in experiments),
    )


def compare_runs(
    handle: Handle, runs: list[str], score: Names, dataset: Names, member: Numbers, everyone: bool
) -> ComparisonReport:
    """The comparison of some runs, from the keywords of `compare`."""
    from store.analysis.comparison import compare
    from store.analysis.run_results import RunResults

    members = member_numbers(member)
    if members and everyone:
        raise UserError(
            f"{option('member', members)} and {option('all_members', True)} contradict each "
            "other. Give one."
        )
    if not runs:
        raise UserError("Name one run to compare its scores, or several.")
    with handle._open() as store:
        results = [RunResults(store, name) for name in runs]
        found = compare(results, names(dataset), names(score), None if everyone else members or [1])
    return ComparisonReport(found)
