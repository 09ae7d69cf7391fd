"""The part of `run.plot` that shows unlabelled batches, slices and the map."""

from typing import TYPE_CHECKING

from pipeline.api.keywords import Names
from pipeline.api.reliability_plots import ReliabilityPlots
from store.errors import UserError
from store.records import CLASS
from store.wording import option

if TYPE_CHECKING:
    import plotly.graph_objects as go


class DataPlots(ReliabilityPlots):
    """The charts of where in the data a detector raises its alarms."""

    def batches(self, score: str | None = None, *, member: int | None = None) -> "go.Figure":
        """The share flagged of each unlabelled set, in order.

        Args:
            score: Default: the one calibrated last, else `avg_fused`, else `avg_energy`.
            member: The member whose own score it is.
        """
        from pipeline.api.plot_keywords import stored_scores
        from store.analysis import unlabelled
        from store.figures.alarms import batch_chart

        with self._runs([self._run.name]) as [run]:
            unlabelled.unlabelled_sets(run)
            stored = stored_scores(run, score, member)
            threshold, is_saved = unlabelled.threshold_in_use(stored)
            if not is_saved:
                self._progress.note(f"No threshold is saved. This one gives {threshold.promise}.")
            return batch_chart(run, threshold, unlabelled.batch_alarms(stored, threshold)).figure()

    def slices(
        self, by: str = CLASS, *, score: str | None = None, member: int | None = None
    ) -> "go.Figure":
        """The share flagged of the worst slices, with intervals.

        Args:
            by: `class`, or a key of the metadata.
            score: Default: the one calibrated last, else `avg_fused`, else `avg_energy`.
            member: The member whose own score it is.
        """
        from pipeline.api.plot_keywords import stored_scores
        from store.analysis.slices import split_by
        from store.figures.alarms import slice_chart

        with self._runs([self._run.name]) as [run]:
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
            member: The member whose own score it is.
            dataset: Only these datasets.
        """
        from pipeline.api import plot_keywords as keywords
        from store.analysis.samples import missing_from_map, stored_map
        from store.figures.joint import feature_map

        if by and score:
            raise UserError(f"A map has one colouring. Give {option('by')} or {option('score')}.")
        with self._runs([self._run.name]) as [run]:
            mapped = list(stored_map(run))
            keywords.warn(self._progress, missing_from_map(run))
            datasets = keywords.some_of("mapped dataset", dataset, mapped, mapped)
            colour = keywords.one_series(run, score, member) if score else by
            return feature_map(run, datasets, colour).figure()
