"""`run.plot`: each chart of the dashboard as a Plotly figure. store/figures draws them."""

from dataclasses import replace
from typing import TYPE_CHECKING

from pipeline.api.data_plots import DataPlots
from pipeline.api.keywords import Names, Numbers
from pipeline.api.project_plots import ProjectPlots
from pipeline.api.reliability_plots import check_threshold
from store.display import METRICS
from store.errors import DataWarning, UserError
from store.wording import option

if TYPE_CHECKING:
    import plotly.graph_objects as go


class RunPlots(DataPlots):
    """One run's charts. Each is a Plotly figure with its title, axes and legend.

    A `score` of single members is member 1's unless `member` names another. A `metric` is
    `auroc`, `fpr95_id_pos`, `fpr95_ood_pos`, `aupr_in` or `aupr_out`.

    Example:
        ```python
        run.plot.roc(score=["avg_energy", "avg_knn"], dataset="textures").show()
        run.plot.distributions("avg_energy").write_html("energy.html")
        ```
    """

    def roc(
        self, score: Names = None, *, dataset: Names = None, member: Numbers = None,
        positive: str = "ood", log_x: bool = False, band: bool = True,
    ) -> "go.Figure":  # fmt: skip
        """ROC curves, with a panel for each OOD dataset and dots at both 95% points.

        Args:
            score: Default: the best score, ensemble entropy and mutual information.
            dataset: Only these OOD datasets.
            member: Whose curves to draw, for the scores of single members.
            positive: The positive class, `ood` or `id`.
            log_x: Make the horizontal axis logarithmic.
            band: Shade the range of the single members behind an ensemble's curve.
        """
        return ProjectPlots(self._run).roc(
            self._run, score=score, dataset=dataset, member=member, positive=positive,
            log_x=log_x, band=band,
        )  # fmt: skip

    def precision_recall(
        self, score: Names = None, *, dataset: Names = None, member: Numbers = None,
        positive: str = "ood", log_x: bool = False, band: bool = True,
    ) -> "go.Figure":  # fmt: skip
        """Precision-recall curves. The arguments are those of `roc`."""
        return ProjectPlots(self._run).precision_recall(
            self._run, score=score, dataset=dataset, member=member, positive=positive,
            log_x=log_x, band=band,
        )  # fmt: skip

    def risk_coverage(
        self, score: str | None = None, *, dataset: Names = None, member: int | None = None,
        prevalence: float = 0.1, threshold: float | None = None,
    ) -> "go.Figure":  # fmt: skip
        """The error among the accepted images against the share accepted. It needs ID labels.

        Args:
            score: Default: the best.
            dataset: The OOD datasets to pool for the second curve. Default: all.
            member: Whose score and predictions to use.
            prevalence: The share of OOD inputs in the second curve, from 0 to 1.
            threshold: Mark this threshold.
        """
        from pipeline.api import plot_keywords as keywords
        from store.analysis.reliability import IdPredictions
        from store.analysis.requirements import missing_score_note
        from store.figures.curves import risk_coverage

        if not 0 <= prevalence <= 1:
            raise UserError(f"{option('prevalence', prevalence)} must be a fraction from 0 to 1.")
        check_threshold(threshold)
        with self._runs([self._run.name]) as [run]:
            series = keywords.one_series(run, score, member)
            ood = keywords.some_of("OOD dataset", dataset, run.named("ood"), run.named("ood"))
            keywords.warn(self._progress, missing_score_note(run, series, ood))
            selective = IdPredictions(run, series).selective()
            scored = [name for name in ood if run.has(name, series)]
            return risk_coverage(run, series, selective, scored, prevalence, threshold).figure()

    def distributions(
        self, score: str | None = None, *, dataset: Names = None, member: int | None = None,
        split: str | None = None, classes: Names = None, threshold: float | None = None,
        log_x: bool | None = None, log_y: bool | None = None,
    ) -> "go.Figure":  # fmt: skip
        """Histograms of one score, each scaled to its dataset's size.

        Args:
            score: Default: the best.
            dataset: The datasets beside `id`. Default: every OOD and shift set.
            member: Whose score to use.
            split: Split ID by `correctness`, or into a row for each `class`.
            classes: The classes to give rows to. Default: the 12 with the highest mean score.
            threshold: Shade the side that this threshold flags.
            log_x: A logarithmic score axis. Default: where a linear one would be crowded.
            log_y: A logarithmic share axis. Default: where one bin would flatten the rest.
        """
        from pipeline.api import plot_keywords as keywords
        from store.analysis.reliability import IdPredictions
        from store.figures.distributions import CLASSES_AT_FIRST, Histograms

        if split is not None:
            keywords.one_of("split", split, ("correctness", "class"))
        by_class = split == "class" or classes is not None
        if by_class and (split == "correctness" or threshold is not None or log_y):
            raise UserError("Rows of classes take no other split, threshold or log share axis.")
        check_threshold(threshold)
        with self._runs([self._run.name]) as [run]:
            series = keywords.one_series(run, score, member)
            datasets = keywords.beside_id(run, dataset, self._progress, series)
            found = Histograms(run, series, datasets, log_x)
            if log_x and not found.bins.log:
                raise UserError(f"{series.score} has values that a logarithmic axis cannot show.")
            if not by_class:
                parts = IdPredictions(run, series).right_and_wrong() if split else None
                return found.overlaid(log_y, parts, threshold).figure()
            on_id = IdPredictions(run, series)
            every = on_id.by_class()
            names = [on_id.class_name(index) for index in every]
            wanted = keywords.some_of("class", classes, names, names[:CLASSES_AT_FIRST])
            rows = {i: values for i, values in every.items() if on_id.class_name(i) in wanted}
            return found.by_class(on_id, rows).figure()

    def conditional_histograms(
        self, x: str | None = None, y: str | None = None, *, dataset: Names = None,
        member: int | None = None,
    ) -> "go.Figure":  # fmt: skip
        """The distribution of one score within each bin of another (Xia & Bouganis, Figure 2).

        Args:
            x: The horizontal score. Default: average entropy.
            y: The vertical score. Default: mutual information.
            dataset: The datasets beside `id`. Default: every OOD and shift set.
            member: Whose scores to use, where `x` or `y` is one of single members.
        """
        from pipeline.api.plot_keywords import score_pair
        from store.figures.joint import conditional_histograms

        with self._runs([self._run.name]) as [run]:
            pair = score_pair(run, x, y, dataset, member, self._progress)
            return conditional_histograms(pair).figure()

    def joint_density(
        self, x: str | None = None, y: str | None = None, *, dataset: Names = None,
        member: int | None = None,
    ) -> "go.Figure":  # fmt: skip
        """Contours of two scores' density. The arguments are those of `conditional_histograms`."""
        from pipeline.api.plot_keywords import score_pair
        from store.figures.joint import joint_density

        with self._runs([self._run.name]) as [run]:
            return joint_density(score_pair(run, x, y, dataset, member, self._progress)).figure()

    def scatter(
        self, x: str | None = None, y: str | None = None, *, dataset: Names = None,
        member: int | None = None,
    ) -> "go.Figure":  # fmt: skip
        """Two scores, with near samples as one dot. Arguments as for `conditional_histograms`."""
        from pipeline.api.plot_keywords import score_pair
        from store.figures.joint import scatter

        with self._runs([self._run.name]) as [run]:
            return scatter(score_pair(run, x, y, dataset, member, self._progress)).figure()

    def overview(self, score: Names = None, *, metric: str = "auroc") -> "go.Figure":
        """One metric of every score, or of some, with a dot for each OOD dataset."""
        from pipeline.api.plot_keywords import one_of, some_of
        from store.analysis.requirements import require_metrics
        from store.figures.metrics import metric_dots

        with self._runs([self._run.name]) as [run]:
            require_metrics(run)
            known = list(dict.fromkeys(row.score for row in run.summary.rows))
            scores = some_of("score", score, known, known)
            shown = replace(run.summary, rows=[r for r in run.summary.rows if r.score in scores])
            return metric_dots(run, shown, one_of("metric", metric, METRICS)).figure()

    def bars(self, score: Names = None, *, metric: str = "fpr95_id_pos") -> "go.Figure":
        """One metric as bars for each OOD dataset. The default is Figure 1 of Xia & Bouganis."""
        from pipeline.api.plot_keywords import one_of, some_of
        from store.analysis.requirements import require_metrics
        from store.figures.metrics import default_bar_scores, metric_bars

        with self._runs([self._run.name]) as [run]:
            require_metrics(run)
            known = dict.fromkeys(row.score for row in run.summary.rows)
            scores = some_of("score", score, known, default_bar_scores(run.summary))
            return metric_bars(run, scores, one_of("metric", metric, METRICS)).figure()

    def ranking(
        self, score: Names = None, *, dataset: Names = None, member: Numbers = None,
        all_members: bool = False,
    ) -> "go.Figure":  # fmt: skip
        """The 15 best scores' paired differences from the best. Arguments as for `Run.compare`."""
        from pipeline.api.report_requests import compare_runs

        found = compare_runs(self._run, [self._run.name], score, dataset, member, all_members)
        for note in found.notes:
            self._progress.warn(note, DataWarning)
        return found.plot()

    def training(self, quantity: str = "loss") -> "go.Figure":
        """`loss`, `accuracy`, `validation_accuracy`, `learning_rate` or `undef_bias`, by epoch."""
        from pipeline.api.plot_keywords import one_of
        from store.figures.training import quantities, training_curve

        with self._run._open() as store:
            epochs = store.epochs(self._run.name)
        if not epochs:
            raise UserError(f"The run {self._run.name} was not trained here, so it has no epochs.")
        one_of("quantity", quantity, quantities(epochs))
        return training_curve(self._run.name, epochs, quantity).figure()
