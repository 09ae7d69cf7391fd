"""One score on the ID samples, beside their classes and the predictions of the score's owner."""

from functools import cached_property

from store.analysis.gaps import labels_step, next_step
from store.analysis.run_results import RunResults
from store.errors import UserError
from store.records import ID, NO_LABEL, Series
from store.stats.decisions import Classes, Selective
from store.stats.histograms import by_class
from store.stats.metrics import Values


class IdPredictions:
    """What needs labels or predictions that the run lacks raises a `UserError`."""

    def __init__(self, run: RunResults, series: Series) -> None:
        if not run.has(ID, series):
            raise UserError(next_step(run, "has no ID dataset with this score", ID))
        self.run, self.series = run, series
        self.values = run.values(series, [ID])[ID]
        self.classes = run.classes()

    @cached_property
    def predictions(self) -> Classes | None:
        return self.run.predictions(self.series.member)

    def _both(self, purpose: str) -> tuple[Classes, Classes]:
        if self.classes is None or self.predictions is None:
            lack = f"lacks the ID labels or predictions for {purpose}"
            raise UserError(labels_step(self.run, lack))
        return self.classes, self.predictions

    def selective(self) -> Selective:
        """The classifier that answers only where the score accepts."""
        return Selective.of(self.values, *self._both("accuracy and risk"))

    def right_and_wrong(self) -> dict[str, Values]:
        """The scores of the right predictions, the wrong ones and those without a label."""
        classes, predictions = self._both("this split")
        known = classes != NO_LABEL
        masks = {
            "right": classes == predictions,
            "wrong": known & (classes != predictions),
            "no label": ~known,
        }
        return {f"id, {name} ({mask.sum():,})": self.values[mask] for name, mask in masks.items()}

    @property
    def class_or_prediction(self) -> Classes | None:
        """Each sample's class, or its predicted class where none has a label."""
        return self.predictions if self.classes is None else self.classes

    def class_name(self, index: int) -> str:
        return "(no label)" if index == NO_LABEL else self.run.class_name(index)

    def by_class(self) -> dict[int, Values]:
        """The scores of each class, the one with the highest mean first."""
        if self.class_or_prediction is None:
            raise UserError(labels_step(self.run, "has no classes to split by"))
        return by_class(self.values, self.class_or_prediction)
