"""What calibration reads of each sample: its score and its predicted class."""

from store.analysis.detection_score import DetectionScore, stored_values
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.stats.decisions import Classes
from store.stats.metrics import Values
from store.wording import command, option


class StoredScores:
    """One detection score of a run, as far as the store alone can give it."""

    def __init__(self, run: RunResults, detection: DetectionScore) -> None:
        self.run, self.detection = run, detection
        self._scores: dict[str, Values] = {}

    def scores(self, dataset: str) -> Values:
        """The score of each sample that counts."""
        return self.run.counted(dataset, self.all_scores(dataset))

    def all_scores(self, dataset: str) -> Values:
        """The score of every sample, also of those that are left out."""
        if dataset not in self._scores:
            found = stored_values(self.run, self.detection, dataset)
            self._scores[dataset] = self.subset_scores(dataset) if found is None else found
        return self._scores[dataset]

    def predictions(self, dataset: str) -> Classes:
        """The predicted class of each sample that counts."""
        found = self.known_predictions(dataset)
        if found is None or not 0 <= found.min() <= found.max() < len(self.run.record.class_names):
            raise UserError(
                f"Thresholds per class need each sample's predicted class, and {dataset!r} lacks "
                f"that of {self.detection.owner}. Import it, or drop {option('per_class', True)}."
            )
        return found

    def known_predictions(self, dataset: str) -> Classes | None:
        """The same, or None where the score's owner has none."""
        if self.detection.members is None:
            return self.run.predictions(self.detection.member, dataset)
        every = self.subset_predictions(dataset)
        return None if every is None else self.run.counted(dataset, every)

    def subset_scores(self, dataset: str) -> Values:
        """The scores of a subset of the members that the store does not keep."""
        line = command("calibrate", self.run.name, **vars(self.detection))
        raise UserError(f"This threshold needs the members' logits, which only `{line}` reads.")

    def subset_predictions(self, dataset: str) -> Classes | None:
        """The predictions of a subset of the members."""
        return None
