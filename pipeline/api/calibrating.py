"""Setting a run's thresholds."""

from typing import TYPE_CHECKING

from pipeline.api.base import RunBase
from pipeline.api.keywords import Members, member_subset
from store.errors import UserError
from store.wording import option

if TYPE_CHECKING:
    from pipeline.api.calibration_result import CalibrationResult


class Calibrating(RunBase):
    """Setting a run's thresholds."""

    def calibrate(
        self,
        score: str,
        *,
        false_alarm: float = 0.05,
        confidence: float = 0.95,
        member: int | None = None,
        members: Members = None,
        split: int | float | str | None = None,
        seed: int | None = None,
        per_class: bool = False,
    ) -> "CalibrationResult":
        """Save a threshold with a guaranteed bound on false alarms, and measure what it flags.

        Args:
            score: The score, such as `avg_energy`.
            false_alarm: The most of ID that may be flagged, as a fraction.
            confidence: The chance that this bound holds.
            member: The member whose own score it is, counted from 1.
            members: Use only these members of the ensemble.
            split: Calibrate on this much of `id`, and test on the rest: a count, a fraction or
                a text such as `"50%"`. Default: use the `calibration` dataset.
            seed: The seed of `split`. Default 0.
            per_class: Also set a threshold for each predicted class that has enough images.

        Returns:
            The `threshold`, its `guarantee`, and the DataFrames `rates` and `by_class`.

        Example:
            ```python
            run.calibrate("avg_knn", false_alarm=0.05).rates
            ```
        """
        from pipeline.api.calibration_result import CalibrationResult
        from pipeline.calibration import CalibrationJob, calibrate_run, split_size
        from store.stats.promise import Promise

        if seed and (split is None or not 0 <= seed < 1 << 63):
            raise UserError(
                f"{option('seed')} is a whole number from 0, and goes with {option('split')}."
            )
        job = CalibrationJob(
            self.name,
            score,
            Promise(false_alarm, confidence),
            member,
            member_subset(members),
            None if split is None else split_size(split),
            seed or 0,
            per_class,
        )
        return CalibrationResult(self.name, calibrate_run(job, self._files, self._progress))
