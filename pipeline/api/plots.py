"""`run.plot`: each chart of the dashboard as a Plotly figure. `store.figures` draws them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from pipeline.api.arguments import Names, Numbers, plain_arguments
from pipeline.api.database import open_store
from pipeline.api.reports import compare_runs
from pipeline.api.run_requests import CompareRequest
from pipeline.progress import Progress
from store.display import METRICS
from store.errors import DataWarning, UserError
from store.records import CLASS
from store.wording import option

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from store.analysis.run_results import RunResults
    from store.figures.ensembles import ErrorKind

_ERRORS: "tuple[ErrorKind, ...]" = ("misses", "false_alarms")


@plain_arguments
class RunPlots:
    """One run's charts. Each is a Plotly figure with its title, axes and legend.

    A `score` of single members is member 1's unless `member` names another. A `metric` is
    `auroc`, `fpr95_id_pos`, `fpr95_ood_pos`, `aupr_in` or `aupr_out`.

    Example:
        ```python
        run.plot.roc(score=["avg_energy", "avg_knn"], dataset="textures").show()
        run.plot.distributions("avg_energy").write_html("energy.html")
        ```
    """

    def __init__(self, database: Path, progress: Progress, name: str) -> None:
        self._database, self._progress, self._name = database, progress, name

    def __repr__(self) -> str:
        return list_of_charts(self)

    def roc(
        self, score: Names = None, *, dataset: Names = None, member: Numbers = None,
        positive: str = "ood", log_x: bool = False, band: bool = True,
    ) -> "go.Figure":  # fmt: skip
        """ROC curves, with a panel for each OOD dataset and dots at both 95% points.

        Args:
            score: Default: the calibrated score, the best, ensemble entropy and mutual information.
            dataset: Only these OOD datasets.
            member: The members to draw, for the scores of single members.
            positive: The positive class, `ood` or `id`.
            log_x: Make the horizontal axis logarithmic.
            band: Shade the range of the single members behind an ensemble's curve.
        """
        from pipeline.api.plot_selection import curve_chart

        with self._results() as run:
            chosen = score, dataset, member, positive, log_x, band
            return curve_chart([run], "roc", *chosen, self._progress).figure()

    def precision_recall(
        self, score: Names = None, *, dataset: Names = None, member: Numbers = None,
        positive: str = "ood", log_x: bool = False, band: bool = True,
    ) -> "go.Figure":  # fmt: skip
        """Precision-recall curves. The arguments are those of `roc`."""
        from pipeline.api.plot_selection import curve_chart

        with self._results() as run:
            chosen = score, dataset, member, positive, log_x, band
            return curve_chart([run], "pr", *chosen, self._progress).figure()

    def risk_coverage(
        self, score: str | None = None, *, dataset: Names = None, member: int | None = None,
        prevalence: float = 0.1, threshold: float | None = None,
    ) -> "go.Figure":  # fmt: skip
        """Risk-coverage curve: error on accepted images against coverage. It needs ID labels.

        Args:
            score: Default: the best.
            dataset: The OOD datasets to pool for the second curve. Default: all.
            member: Use this member's score and predictions.
            prevalence: The share of OOD inputs in the second curve, from 0 to 1.
            threshold: Mark this threshold.
        """
        from pipeline.api import plot_selection as select
        from store.analysis.reliability import IdPredictions
        from store.analysis.requirements import missing_score_note
        from store.figures.curves import risk_coverage

        if not 0 <= prevalence <= 1:
            raise UserError(f"{option('prevalence', prevalence)} must be a fraction from 0 to 1.")
        _check_threshold(threshold)
        with self._results() as run:
            series = select.one_series(run, score, member)
            ood = select.some_of("OOD dataset", dataset, run.named("ood"), run.named("ood"))
            select.warn(self._progress, missing_score_note(run, series, ood))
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
            member: Use this member's score.
            split: Split ID by `correctness`, or into a row for each `class`.
            classes: The classes to give rows to. Default: the 12 with the highest mean score.
            threshold: Shade the side that this threshold flags.
            log_x: A logarithmic score axis. Default: where a linear one would be crowded.
            log_y: A logarithmic frequency axis. Default: where one bin would flatten the rest.
        """
        from pipeline.api import plot_selection as select
        from store.analysis.reliability import IdPredictions
        from store.figures.distributions import DEFAULT_CLASS_COUNT, Histograms

        if split is not None:
            select.one_of("split", split, ("correctness", "class"))
        by_class = split == "class" or classes is not None
        if by_class and (split == "correctness" or threshold is not None or log_y):
            raise UserError("Rows of classes take no other split, threshold or log share axis.")
        _check_threshold(threshold)
        with self._results() as run:
            series = select.one_series(run, score, member)
            datasets = select.beside_id(run, dataset, self._progress, series)
            found = Histograms(run, series, datasets, log_x)
            if log_x and not found.bins.log:
                raise UserError(f"{series.score} has values that a logarithmic axis cannot show.")
            if not by_class:
                parts = IdPredictions(run, series).right_and_wrong() if split else None
                return found.overlaid(log_y, parts, threshold).figure()
            on_id = IdPredictions(run, series)
            every = on_id.by_class()
            names = [on_id.class_name(index) for index in every]
            wanted = select.some_of("class", classes, names, names[:DEFAULT_CLASS_COUNT])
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
            member: The member to use, where `x` or `y` is one of single members.
        """
        from pipeline.api.plot_selection import score_pair
        from store.figures.joint import conditional_histograms

        with self._results() as run:
            pair = score_pair(run, x, y, dataset, member, self._progress)
            return conditional_histograms(pair).figure()

    def conditional_auroc(
        self, x: str | None = None, y: str | None = None, *, dataset: Names = None,
        member: int | None = None,
    ) -> "go.Figure":  # fmt: skip
        """What `y` adds to `x`: its AUROC within equal-count bins of `x`, for each OOD dataset.

        The arguments are those of `conditional_histograms`.
        """
        from pipeline.api.plot_selection import score_pair
        from store.figures.joint import conditional_auroc

        with self._results() as run:
            pair = score_pair(run, x, y, dataset, member, self._progress)
            return conditional_auroc(pair).figure()

    def joint_density(
        self, x: str | None = None, y: str | None = None, *, dataset: Names = None,
        member: int | None = None,
    ) -> "go.Figure":  # fmt: skip
        """Contours of two scores' density. The arguments are those of `conditional_histograms`."""
        from pipeline.api.plot_selection import score_pair
        from store.figures.joint import joint_density

        with self._results() as run:
            return joint_density(score_pair(run, x, y, dataset, member, self._progress)).figure()

    def scatter(
        self, x: str | None = None, y: str | None = None, *, dataset: Names = None,
        member: int | None = None,
    ) -> "go.Figure":  # fmt: skip
        """Scatter plot of two scores, merging close points. See `conditional_histograms`."""
        from pipeline.api.plot_selection import score_pair
        from store.figures.joint import scatter

        with self._results() as run:
            return scatter(score_pair(run, x, y, dataset, member, self._progress)).figure()

    def overview(self, score: Names = None, *, metric: str = "auroc") -> "go.Figure":
        """One metric of every score, or of some, with a dot for each OOD dataset."""
        from pipeline.api.plot_selection import one_of, some_of
        from store.analysis.requirements import require_metrics
        from store.figures.metrics import metric_dots

        with self._results() as run:
            require_metrics(run)
            known = list(dict.fromkeys(row.score for row in run.summary.rows))
            scores = some_of("score", score, known, known)
            shown = replace(run.summary, rows=[r for r in run.summary.rows if r.score in scores])
            return metric_dots(run, shown, one_of("metric", metric, METRICS)).figure()

    def bars(self, score: Names = None, *, metric: str = "fpr95_id_pos") -> "go.Figure":
        """One metric as bars for each OOD dataset. The default is Figure 1 of Xia & Bouganis."""
        from pipeline.api.plot_selection import one_of, some_of
        from store.analysis.requirements import require_metrics
        from store.figures.metrics import default_bar_scores, metric_bars

        with self._results() as run:
            require_metrics(run)
            known = dict.fromkeys(row.score for row in run.summary.rows)
            scores = some_of("score", score, known, default_bar_scores(run.summary))
            return metric_bars(run, scores, one_of("metric", metric, METRICS)).figure()

    def ranking(
        self, score: Names = None, *, dataset: Names = None, member: Numbers = None,
        all_members: bool = False,
    ) -> "go.Figure":  # fmt: skip
        """The 15 best scores' paired differences from the best. Arguments as for `Run.compare`."""
        request = CompareRequest(
            score=score, dataset=dataset, member=member, all_members=all_members
        )
        found = compare_runs(self._database, self._progress, request, [self._name])
        for note in found.notes:
            self._progress.warn(note, DataWarning)
        return found.plot()

    def training(self, quantity: str = "loss") -> "go.Figure":
        """`loss`, `accuracy`, `validation_accuracy`, `learning_rate` or `undef_bias`, by epoch."""
        from pipeline.api.plot_selection import one_of
        from store.figures.training import quantities, training_curve

        with open_store(self._database) as store:
            epochs = store.epochs(self._name)
        if not epochs:
            raise UserError(f"The run {self._name} was not trained here, so it has no epochs.")
        one_of("quantity", quantity, quantities(epochs))
        return training_curve(self._name, epochs, quantity).figure()

    def ensemble_size(
        self, score: Names = None, *, dataset: str | None = None, metric: str = "auroc"
    ) -> "go.Figure":
        """A metric by the number of members: its mean and range over their subsets.

        Args:
            score: Ensemble scores. Default: the best, and those that Xia & Bouganis compare.
            dataset: One OOD dataset, or a group's mean such as `near mean`. Default: the OOD mean.
            metric: The metric to show.
        """
        from pipeline.api.plot_selection import sizes
        from store.figures.ensembles import size_curves

        with self._results() as run:
            found, column = sizes(run, score, dataset, metric)
            return size_curves(run, found, metric, column).figure()

    def ensemble_gain(
        self, score: Names = None, *, dataset: str | None = None, metric: str = "auroc"
    ) -> "go.Figure":
        """The gain from each added member. The arguments are those of `ensemble_size`."""
        from pipeline.api.plot_selection import sizes
        from store.figures.ensembles import gain_bars

        with self._results() as run:
            found, column = sizes(run, score, dataset, metric)
            return gain_bars(run, found, metric, column).figure()

    def error_overlap(
        self,
        score: str | None = None,
        *,
        dataset: str | None = None,
        errors: str = "misses",
        pairs: bool = False,
    ) -> "go.Figure":
        """How many members get the same image wrong, when each accepts 95% of ID.

        Args:
            score: A score of single members. Default: entropy.
            dataset: The OOD dataset. Default: the first.
            errors: `misses` on that dataset, or `false_alarms` on ID.
            pairs: Show the share of errors that each pair of members has in common instead.
        """
        from pipeline.api.plot_selection import one_of
        from store.analysis.ensembles import MemberErrors, comparable_member_scores
        from store.analysis.requirements import require_detection, require_ensemble
        from store.figures.ensembles import error_counts, pair_overlap

        kind = one_of("kind of errors", errors, _ERRORS)
        with self._results() as run:
            require_detection(run)
            require_ensemble(run)
            known = comparable_member_scores(run)
            default = "entropy" if "entropy" in known else next(iter(known))
            score = one_of("score of single members", score or default, known)
            dataset = one_of("OOD dataset", dataset or known[score][0], known[score])
            draw = pair_overlap if pairs else error_counts
            return draw(MemberErrors(run, score, dataset), kind).figure()

    def selective(
        self, score: Names = None, *, dataset: str | None = None, member: int | None = None
    ) -> "go.Figure":
        """Several scores' risk-coverage curves, with their AURC. It needs labels.

        Args:
            score: Default: the best at finding mistakes, the best at finding OOD, ensemble MSP
                and mutual information.
            dataset: A labelled dataset. Default: `id`.
            member: The member to use, for the scores of single members.
        """
        from pipeline.api import plot_selection as select
        from store.analysis.reliability import (
            default_selective_scores,
            selective_curves,
            selective_datasets,
            selective_ranking,
        )
        from store.figures.curves import risk_coverage_by_score

        with self._results() as run:
            labelled = selective_datasets(run)
            name = select.one_of("labelled dataset", dataset or labelled[0], labelled)
            known = [row.score for row in selective_ranking(run, name)]
            default = default_selective_scores(run, name)
            if member is not None:
                default = [each for each in known if run.members(each)][:3] or default
            scores = select.some_of("score", score, known, default)
            singles = [each for each in scores if run.members(each)] or scores
            chosen = [
                select.one_series(run, each, member if each in singles else None) for each in scores
            ]
            curves = selective_curves(run, chosen, name)
            return risk_coverage_by_score(run, curves, name).figure()

    def corruptions(
        self, score: str | None = None, *, member: int | None = None, threshold: float | None = None
    ) -> "go.Figure":
        """Accuracy and false alarms against severity, after `score(corrupt=...)`.

        Args:
            score: Default: the one calibrated last, else the best.
            member: Use this member's score and predictions.
            threshold: Default: the score's saved one, else the lowest that accepts 95% of `id`.
        """
        from pipeline.api.plot_selection import stored_scores
        from store.analysis.operating_point import OperatingPoint
        from store.analysis.reliability import by_severity, require_corruptions
        from store.analysis.thresholds import thresholds_of
        from store.figures.alarms import severity_curves

        _check_threshold(threshold)
        with self._results() as run:
            require_corruptions(run)
            if not (score or member or thresholds_of(run)):
                score = run.ranked_scores[0]
            point = OperatingPoint.of(stored_scores(run, score, member), threshold)
            return severity_curves(point, by_severity(point)).figure()

    def batches(self, score: str | None = None, *, member: int | None = None) -> "go.Figure":
        """The fraction flagged in each unlabelled dataset, in the order of scoring.

        Args:
            score: Default: the one calibrated last, else `avg_fused`, else `avg_energy`.
            member: The member to use, for a score of single members.
        """
        from pipeline.api.plot_selection import stored_scores
        from store.analysis import unlabelled
        from store.figures.alarms import batch_chart

        with self._results() as run:
            unlabelled.unlabelled_sets(run)
            stored = stored_scores(run, score, member)
            threshold, is_saved = unlabelled.threshold_in_use(stored)
            if not is_saved:
                self._progress.note(
                    f"No threshold is saved. This one gives {threshold.alarm_bound}."
                )
            return batch_chart(run, threshold, unlabelled.batch_alarms(stored, threshold)).figure()

    def slices(
        self, by: str = CLASS, *, score: str | None = None, member: int | None = None
    ) -> "go.Figure":
        """The fraction flagged in the worst slices, with confidence intervals.

        Args:
            by: `class`, or a key of the metadata.
            score: Default: the one calibrated last, else `avg_fused`, else `avg_energy`.
            member: The member to use, for a score of single members.
        """
        from pipeline.api.plot_selection import stored_scores
        from store.analysis.slices import split_by
        from store.figures.alarms import slice_chart

        with self._results() as run:
            return slice_chart(run, split_by(stored_scores(run, score, member), by)).figure()

    def map(
        self,
        by: str | None = None,
        *,
        score: str | None = None,
        member: int | None = None,
        dataset: Names = None,
    ) -> "go.Figure":
        """The map that `Run.map` stored, coloured by dataset unless told otherwise.

        Args:
            by: Colour by `class`, or by a key of the metadata.
            score: Colour by this score.
            member: The member to use, for a score of single members.
            dataset: Only these datasets.
        """
        from pipeline.api import plot_selection as select
        from store.analysis.samples import missing_from_map, stored_map
        from store.figures.feature_map import feature_map

        if by and score:
            raise UserError(f"A map has one colouring. Give {option('by')} or {option('score')}.")
        with self._results() as run:
            mapped = list(stored_map(run))
            select.warn(self._progress, missing_from_map(run))
            datasets = select.some_of("mapped dataset", dataset, mapped, mapped)
            colour = select.one_series(run, score, member) if score else by
            return feature_map(run, datasets, colour).figure()

    @contextmanager
    def _results(self) -> "Iterator[RunResults]":
        from pipeline.api.plot_selection import open_runs

        with open_runs(self._database, self._progress, [self._name]) as [run]:
            yield run


def list_of_charts(plots: object) -> str:
    """Name an object's chart methods, for its `repr`."""
    charts = sorted(name for name in dir(plots) if not name.startswith("_"))
    return f"Plotly figures: {', '.join(f'{name}()' for name in charts)}"


def _check_threshold(threshold: float | None) -> None:
    if threshold is not None and not math.isfinite(threshold):
        raise UserError(f"{option('threshold', threshold)} must be a finite number.")
