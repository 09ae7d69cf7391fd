"""The part of `run.plot` that shows what several members bring."""

from typing import TYPE_CHECKING

from pipeline.api.base import RunBase
from pipeline.api.keywords import Names
from pipeline.api.project_plots import Plots

if TYPE_CHECKING:
    import plotly.graph_objects as go

    from store.figures.ensembles import ErrorKind

_ERRORS: "tuple[ErrorKind, ...]" = ("misses", "false_alarms")


class EnsemblePlots(Plots):
    """The charts that need two or more members."""

    def __init__(self, run: RunBase) -> None:
        super().__init__(run)
        self._run = run

    def ensemble_size(
        self, score: Names = None, *, dataset: str | None = None, metric: str = "auroc"
    ) -> "go.Figure":
        """A metric by the number of members: its mean and range over their subsets.

        Args:
            score: Ensemble scores. Default: the best, and those that Xia & Bouganis compare.
            dataset: One OOD dataset, or a group's mean such as `near mean`. Default: the OOD mean.
            metric: The metric to show.
        """
        from pipeline.api.plot_keywords import sizes
        from store.figures.ensembles import size_curves

        with self._runs([self._run.name]) as [run]:
            found, column = sizes(run, score, dataset, metric)
            return size_curves(run, found, metric, column).figure()

    def ensemble_gain(
        self, score: Names = None, *, dataset: str | None = None, metric: str = "auroc"
    ) -> "go.Figure":
        """What each added member brings. The arguments are those of `ensemble_size`."""
        from pipeline.api.plot_keywords import sizes
        from store.figures.ensembles import gain_bars

        with self._runs([self._run.name]) as [run]:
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
        from pipeline.api.plot_keywords import one_of
        from store.analysis.ensembles import MemberErrors, comparable_member_scores
        from store.analysis.requirements import require_detection, require_ensemble
        from store.figures.ensembles import error_counts, pair_overlap

        kind = one_of("kind of errors", errors, _ERRORS)
        with self._runs([self._run.name]) as [run]:
            require_detection(run)
            require_ensemble(run)
            known = comparable_member_scores(run)
            default = "entropy" if "entropy" in known else next(iter(known))
            score = one_of("score of single members", score or default, known)
            dataset = one_of("OOD dataset", dataset or known[score][0], known[score])
            draw = pair_overlap if pairs else error_counts
            return draw(MemberErrors(run, score, dataset), kind).figure()
