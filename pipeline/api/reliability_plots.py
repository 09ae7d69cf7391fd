"""The part of `run.plot` that shows the classifier's mistakes, and corrupted images."""

import math
from typing import TYPE_CHECKING

from pipeline.api.ensemble_plots import EnsemblePlots
from pipeline.api.keywords import Names
from store.errors import UserError
from store.records import ID
from store.wording import option

if TYPE_CHECKING:
    import plotly.graph_objects as go


class ReliabilityPlots(EnsemblePlots):
    """The charts of a classifier that answers only where a score accepts."""

    def selective(
        self, score: Names = None, *, dataset: str | None = None, member: int | None = None
    ) -> "go.Figure":
        """Several scores' risk-coverage curves, with their AURC. It needs labels.

        Args:
            score: Default: the best at finding mistakes, the best at finding OOD, ensemble MSP
                and mutual information.
            dataset: A labelled dataset. Default: `id`.
            member: Whose scores and predictions to use, for the scores of single members.
        """
        from pipeline.api import plot_keywords as keywords
        from store.analysis.reliability import (
            default_selective_scores,
            selective_curves,
            selective_datasets,
            selective_ranking,
        )
        from store.figures.curves import risk_coverage_by_score

        with self._runs([self._run.name]) as [run]:
            labelled = selective_datasets(run)
            name = keywords.one_of("labelled dataset", dataset or labelled[0], labelled)
            known = [row.score for row in selective_ranking(run, name)]
            default = default_selective_scores(run, name)
            if member is not None:
                default = [each for each in known if run.members(each)][:3] or default
            scores = keywords.some_of("score", score, known, default)
            singles = [each for each in scores if run.members(each)] or scores
            chosen = [
                keywords.one_series(run, each, member if each in singles else None)
                for each in scores
            ]
            curves = selective_curves(run, chosen, name)
            return risk_coverage_by_score(run, curves, name).figure()

    def corruptions(
        self, score: str | None = None, *, member: int | None = None, threshold: float | None = None
    ) -> "go.Figure":
        """Accuracy and false alarms against severity, after `score(corrupt=...)`.

        Args:
            score: Default: the best.
            member: Whose score and predictions to use.
            threshold: Default: the lowest that accepts 95% of `id`.
        """
        from pipeline.api.plot_keywords import one_series
        from store.analysis.reliability import by_severity, require_corruptions
        from store.figures.alarms import severity_curves
        from store.stats.decisions import threshold_accepting

        check_threshold(threshold)
        with self._runs([self._run.name]) as [run]:
            require_corruptions(run)
            series = one_series(run, score, member)
            if threshold is None:
                threshold = threshold_accepting(run.values(series, [ID])[ID], 95)
            found = by_severity(run, series, threshold)
            return severity_curves(run, series, found, threshold).figure()


def check_threshold(threshold: float | None) -> None:
    """Refuse a threshold that no chart can show."""
    if threshold is not None and not math.isfinite(threshold):
        raise UserError(f"{option('threshold', threshold)} must be a finite number.")
