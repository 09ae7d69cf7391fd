"""`OperatingPoint`: a score and a threshold, which give the verdicts that pages and reports show.

Unless the user sets another, that is the saved detector: the threshold that was saved last.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from store.analysis.calibration import Mask, Verdicts, calibration_mask, is_split, sample_thresholds
from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults
from store.analysis.thresholds import StoredScores, Threshold, saved_threshold
from store.errors import UserError
from store.records import ID
from store.stats.decisions import Proportion, threshold_accepting
from store.stats.metrics import Values


@dataclass(frozen=True)
class OperatingPoint:
    """A score with a calibrated threshold, which may be per class, or with a plain number."""

    stored: StoredScores
    threshold: Threshold | float

    @classmethod
    def of(
        cls, stored: StoredScores, threshold: Threshold | float | None = None
    ) -> "OperatingPoint":
        """Use `threshold`, or the score's saved one, or the lowest that accepts 95% of `id`."""
        if threshold is None:
            threshold = saved_threshold(stored)
        if threshold is not None:
            return cls(stored, threshold)
        if not stored.run.has(ID, stored.detection.series):
            lack = "has no ID dataset with this score"
            raise UserError(missing_data_message(stored.run, lack, ID))
        return cls(stored, threshold_accepting(stored.values([ID])[ID], 95))

    @property
    def run(self) -> RunResults:
        return self.stored.run

    @property
    def value(self) -> float | None:
        """The threshold as a number, or None if each class has its own."""
        if not isinstance(self.threshold, Threshold):
            return self.threshold
        return None if self.threshold.per_class else self.threshold.value

    @property
    def title(self) -> str:
        """The threshold in words, with every digit."""
        return "each class's threshold" if self.value is None else f"the threshold {self.value!r}"

    def describe(self) -> str:
        """Return a sentence on where the threshold comes from."""
        threshold = self.threshold
        if not isinstance(threshold, Threshold):
            accepted = 1 - self.flagged(ID).rate
            return f"The threshold, {threshold!r}, accepts {100 * accepted:.4g}% of id."
        which = f"The saved threshold, {threshold.value!r}, was"
        if threshold.per_class:
            which = "The saved thresholds per class were"
        left_out = "" if threshold.split_seed is None else " These results leave those out."
        return f"{which} set on {threshold.origin}, for {threshold.alarm_bound}.{left_out}"

    def verdicts(self, datasets: Iterable[str]) -> dict[str, Verdicts]:
        """Judge the counted samples of each of these datasets that has the score."""
        return {
            name: Verdicts(self.run.samples(name), scores, self._thresholds(name, len(scores)))
            for name, scores in self.stored.values(datasets).items()
        }

    def held_out(self, dataset: str) -> Mask:
        """Return a mask of the samples that test the threshold: all but a split that set it."""
        if isinstance(self.threshold, Threshold) and is_split(self.run, self.threshold, dataset):
            return self._test_part
        return np.ones(self.run.counts[dataset].counted, np.bool_)

    def flagged(self, dataset: str) -> Proportion:
        """Return the share of a dataset's held-out samples that is flagged."""
        alarms, among = self.verdicts([dataset])[dataset].flagged, self.held_out(dataset)
        return Proportion.of(alarms[among], self.run.groups(dataset)[among])

    @cached_property
    def _test_part(self) -> Mask:
        assert isinstance(self.threshold, Threshold)
        return ~calibration_mask(self.stored, self.threshold)

    def _thresholds(self, dataset: str, samples: int) -> Values:
        if isinstance(self.threshold, Threshold):
            return sample_thresholds(self.stored, self.threshold, dataset)
        return np.full(samples, self.threshold)
