"""Looking at new data: drift, and the map of the features."""

from typing import TYPE_CHECKING

from pipeline.api.base import RunBase
from pipeline.api.keywords import Names, names
from store.errors import UserError

if TYPE_CHECKING:
    from pipeline.api.drift_result import DriftResult
    from pipeline.api.run import Run


class Monitoring(RunBase):
    """Looking at new data: drift, and the map of the features."""

    def drift(
        self,
        *,
        dataset: Names = None,
        score: str | None = None,
        member: int | None = None,
        fail_on_drift: bool = False,
    ) -> "DriftResult":
        """Test each unlabelled set against the calibration set: scores, classes and features.

        Args:
            dataset: Only these unlabelled sets.
            score: Default: the one calibrated last, else `avg_fused`, else `avg_energy`.
            member: The member whose own score it is, counted from 1.
            fail_on_drift: Raise `UserError` if any set has drifted.

        Returns:
            For each set, whether it has drifted at the 1% level, and what moved.

        Example:
            ```python
            run.score(unlabelled={"monday": "inbox/monday"})
            run.drift().to_frame()
            ```
        """
        from pipeline.api.drift_result import DriftResult
        from pipeline.monitoring.drift import find_drift
        from store.analysis.run_results import RunResults

        with self._open() as store:
            run = RunResults(store, self.name)
            result = DriftResult(find_drift(run, names(dataset), score, member, self._progress))
        if fail_on_drift and result.drifted:
            raise UserError(" ".join(result.verdict))
        return result

    def map(self, *, member: int = 1, samples: int = 5000, seed: int = 0) -> "Run":
        """Lay the features out in two dimensions with t-SNE, and store that map.

        Args:
            member: Whose features, counted from 1.
            samples: The most images to map, shared equally between the datasets. Up to 20,000.
            seed: Of that sample, and of the layout.

        Returns:
            This run.

        Example:
            ```python
            run.map().plot.map(by="class")
            ```
        """
        from pipeline.monitoring.feature_map import MapJob, map_run

        map_run(MapJob(self.name, member, samples, seed), self._files, self._progress)
        return self._project[self.name]
