"""How scores relate to the classifier's mistakes: on ID data, and as images are corrupted."""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from store.analysis.calibration import Mask
from store.analysis.filters import Outcome
from store.analysis.operating_point import OperatingPoint
from store.analysis.requirements import missing_data_message, missing_labels_message, require_scores
from store.analysis.run_results import RunResults
from store.analysis.summary import SelectiveRow
from store.analysis.thresholds import thresholds_of
from store.corruptions import CORRUPTIONS
from store.errors import UserError
from store.records import ID, NO_LABEL, Series
from store.stats.decisions import (
    Classes,
    Proportion,
    RiskCoverage,
    Selective,
    accuracy_among,
)
from store.stats.histograms import by_class
from store.stats.metrics import Values
from store.wording import SOURCE, command


class IdPredictions:
    """One score on the ID samples, with their labels and the matching predictions.

    Methods raise `UserError` if the run lacks the labels or predictions that they need.
    """

    def __init__(self, run: RunResults, series: Series) -> None:
        if not run.has(ID, series):
            raise UserError(missing_data_message(run, "has no ID dataset with this score", ID))
        self.run, self.series = run, series
        self.values = run.values(series, [ID])[ID]
        self.classes = run.classes()

    @cached_property
    def predictions(self) -> Classes | None:
        return self.run.predictions(self.series.member)

    def _labels_and_predictions(self, purpose: str) -> tuple[Classes, Classes]:
        if self.classes is None or self.predictions is None:
            lack = f"lacks the ID labels or predictions for {purpose}"
            raise UserError(missing_labels_message(self.run, lack))
        return self.classes, self.predictions

    def selective(self) -> Selective:
        """Return the selective classifier that rejects samples by this score."""
        return Selective.of(self.values, *self._labels_and_predictions("accuracy and risk"))

    def right_and_wrong(self) -> dict[Outcome, Values]:
        """Split the scores into right predictions, wrong ones, and unlabelled samples."""
        classes, predictions = self._labels_and_predictions("this split")
        known = classes != NO_LABEL
        masks: dict[Outcome, Mask] = {
            "right": classes == predictions,
            "wrong": known & (classes != predictions),
            "no label": ~known,
        }
        return {name: self.values[mask] for name, mask in masks.items()}

    @property
    def class_or_prediction(self) -> Classes | None:
        """The labels, or the predictions if the dataset has no labels."""
        return self.predictions if self.classes is None else self.classes

    def class_name(self, index: int) -> str:
        return "(no label)" if index == NO_LABEL else self.run.class_name(index)

    def by_class(self) -> dict[int, Values]:
        """The scores of each class, the one with the highest mean first."""
        if self.class_or_prediction is None:
            raise UserError(missing_labels_message(self.run, "has no classes to split by"))
        return by_class(self.values, self.class_or_prediction)


class SelectiveCurve(NamedTuple):
    """One series' risk-coverage curve and its stored AURC."""

    series: Series
    points: RiskCoverage
    aurc: float


@lru_cache(maxsize=1)
def has_selective(run: RunResults) -> bool:
    """Whether some dataset has labels and predictions. It is quicker than `selective_datasets`."""
    query = f"SELECT 1 FROM _store.selective_data WHERE {run.among(run.datasets)} LIMIT 1"
    return bool(run.store.rows(query))


def selective_datasets(run: RunResults) -> list[str]:
    """List the datasets with labels and predictions, corrupted ones last. Raises if none."""
    require_scores(run)
    names = list(dict.fromkeys(row.dataset for row in run.summary.selective))
    if not names:
        lack = "lacks the labels or predictions needed to find its mistakes"
        raise UserError(missing_labels_message(run, lack))
    return sorted(names, key=lambda name: name in run.corrupted)


def selective_ranking(run: RunResults, dataset: str) -> list[SelectiveRow]:
    """Return a dataset's rows: the ensemble's scores, then the members', each by AURC."""
    rows = [row for row in run.summary.without_repeats().selective if row.dataset == dataset]
    return sorted(rows, key=lambda row: (row.single, row.cells["aurc"].value))


def default_selective_scores(run: RunResults, dataset: str) -> list[str]:
    """Return the saved score, the best at finding mistakes and OOD, and the usual baselines."""
    known = [row.score for row in selective_ranking(run, dataset)]
    usual = [run.shown_as("ens_msp"), "mutual_information"]
    saved = [run.shown_as(each.detection.score) for each in thresholds_of(run)[-1:]]
    wanted = dict.fromkeys([*saved, known[0], run.ranked_scores[0], *usual])
    return [score for score in wanted if score in known]


def selective_curves(
    run: RunResults, chosen: Sequence[Series], dataset: str
) -> list[SelectiveCurve]:
    """Compute the risk-coverage curve of each series that has predictions on the dataset."""
    areas = {
        Series(score, member): aurc
        for score, member, aurc in run.store.rows(
            f"SELECT score, member, aurc FROM _store.selective_data WHERE {run.among([dataset])}"
        )
    }
    chosen = [each for each in chosen if each in areas]
    curves = []
    for series in chosen:
        labels, predictions = run.classes(dataset), run.predictions(series.member, dataset)
        assert labels is not None
        assert predictions is not None
        points = Selective.of(run.values(series, [dataset])[dataset], labels, predictions).curve()
        curves.append(SelectiveCurve(series, points, areas[series]))
    return curves


class Step(NamedTuple):
    """Results at one severity of a corruption. Severity 0 is the clean `id` dataset."""

    severity: int
    dataset: str
    flagged: Proportion
    right: Proportion | None
    """Accuracy on the labelled images. None without labels."""
    right_if_accepted: Proportion | None


def require_corruptions(run: RunResults) -> None:
    """Raise `UserError` unless the run has `id` and corrupted copies of it."""
    if run.corrupted and ID in run.datasets:
        return
    if run.record.method.startswith("imported"):
        raise UserError(f"The run {run.name} was imported, so it has no images to corrupt.")
    has_images = ID in run.datasets and not run.datasets[ID].source.startswith("memory:")
    step = command("score", run.name, id=None if has_images else SOURCE, corrupt="all")
    lack = "ID dataset" if run.corrupted else "corrupted datasets"
    raise UserError(f"The run {run.name} has no {lack}. Next: `{step}`.")


def by_severity(point: OperatingPoint) -> dict[str, list[Step]]:
    """Return accuracy and false alarms at each severity, for each corruption."""
    run, labels = point.run, point.run.classes()
    judged = point.verdicts([ID, *run.corrupted])

    def step(severity: int, dataset: str) -> Step:
        alarms, predictions = point.flagged(dataset), point.stored.known_predictions(dataset)
        if labels is None or predictions is None:
            return Step(severity, dataset, alarms, None, None)
        tested, groups = point.held_out(dataset), run.groups(dataset)
        right = accuracy_among(labels, predictions, tested, groups)
        if_accepted = accuracy_among(labels, predictions, tested & ~judged[dataset].flagged, groups)
        return Step(severity, dataset, alarms, right, if_accepted)

    clean = step(0, ID)
    found = {name: [clean] for name in CORRUPTIONS}
    for dataset, (name, severity) in sorted(run.corrupted.items(), key=lambda item: item[1]):
        found[name].append(step(severity, dataset))
    return {name: steps for name, steps in found.items() if len(steps) > 1}
