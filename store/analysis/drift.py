"""Drift tests: compare unlabelled sets with the calibration set by scores, classes and features."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults
from store.analysis.thresholds import CalibrationSplit, StoredScores
from store.analysis.updates import new_site_advice
from store.db.outputs import backbone_key, read_rows
from store.display import add_data_command
from store.errors import UserError, plural
from store.records import CALIBRATION, ID
from store.stats.groups import one_per_group
from store.stats.two_sample import LEVEL, Column, holm, mmd_test

TESTS = ("scores", "classes", "features")
_MAX_FEATURE_ROWS = 1000
"""The most images of each set that the feature test uses."""

_FEW_IMAGES = 30


class Observed(NamedTuple):
    """A run's scores, predictions and features for a set of independent images."""

    scores: NDArray[np.float64]
    predictions: NDArray[Any] | None
    features: NDArray[Any] | None
    """For a sample of at most `_MAX_FEATURE_ROWS` images."""


@dataclass(frozen=True)
class Drift:
    """The result of testing one dataset against the reference set."""

    dataset: str
    samples: int
    p_values: dict[str, float]
    """By test, after Holm's correction."""
    moved: dict[str, str]
    """A description of the change, for each test that rejects."""
    grown_class: int | None = None
    """The predicted class whose share rose most, if the classes have moved."""

    @property
    def p_value(self) -> float:
        return min(self.p_values.values())

    @property
    def finding(self) -> str:
        """A sentence on what has moved, if anything has."""
        return f"In {self.dataset}, {'; '.join(self.moved.values())}."


def reference_dataset(run: RunResults) -> str:
    """Return the dataset to test against: the calibration set, or else `id`."""
    if CALIBRATION not in run.datasets and ID not in run.datasets:
        raise UserError(missing_data_message(run, "has no ID images to test against", CALIBRATION))
    name = CALIBRATION if CALIBRATION in run.datasets else ID
    if not run.datasets[name].overlap_checked:
        raise UserError(
            f"{name} shares images with another set of the run, such as the training data, so new "
            "images would differ even without drift. Leave them out first: "
            f"{add_data_command(run.record)}"
        )
    return name


def observe(stored: StoredScores, dataset: str) -> Observed:
    """Read one image of each group. Raises `DamagedFileError` if their features are lost."""
    run, record = stored.run, stored.run.datasets[dataset]
    rows = np.flatnonzero(one_per_group(run.groups(dataset)))
    scores, predictions = stored.scores(dataset), stored.known_predictions(dataset)
    features, member = None, run.record.members[stored.detection.used(run)[0] - 1]
    if member.has_features and record.folder:
        some = run.samples(dataset)[rows[CalibrationSplit(_MAX_FEATURE_ROWS).mask(len(rows))]]
        folder = run.store.files.root / record.folder
        folder /= backbone_key(member, run.record.scoring.precision)
        features = read_rows(folder, "features", record.samples, some)
    return Observed(scores[rows], None if predictions is None else predictions[rows], features)


def few_images_warning(run: RunResults, dataset: str) -> str | None:
    """Return a warning if a dataset is too small for the tests to find much."""
    if (images := run.counts[dataset].groups) >= _FEW_IMAGES:
        return None
    return (
        f"{dataset!r} has {plural(images, 'independent image')}, so only a large drift would show."
    )


def compare_sets(name: str, old: Observed, new: Observed, classes: Sequence[str]) -> Drift:
    """Run the two-sample tests on the scores, and on the classes and features if there are any."""
    columns, grown = {"scores": Column(old.scores, new.scores)}, None
    if old.predictions is not None and new.predictions is not None:
        columns["classes"] = Column(old.predictions, new.predictions, classes)
        before, after = columns["classes"].class_shares()
        grown = int((after - before).argmax())
    raw = {test: column.p_value() for test, column in columns.items()}
    words = {test: column.describe() for test, column in columns.items()}
    if old.features is not None and new.features is not None:
        raw["features"] = mmd_test(old.features, new.features).p_value
        words["features"] = "the distribution of the features changed"
    p_values = dict(zip(raw, holm(np.array([*raw.values()])).tolist(), strict=True))
    moved = {test: words[test] for test, p_value in p_values.items() if p_value < LEVEL}
    return Drift(name, len(new.scores), p_values, moved, grown if "classes" in moved else None)


def drift_advice(run: RunResults) -> list[str]:
    """Say what to do about drift. Each command is an indented line of its own."""
    how, *steps = new_site_advice(run)
    cost = "it also accepts real anomalies"
    if run.record.has_classifier:
        cost = "not the classifier's mistakes on them"
    return [
        f"Don't recalibrate on the new images: that ends the alarms, but {cost}.",
        "If they are OOD, mark them on the dashboard's Review page.",
        f"If they are normal, as from a new site or camera, the run must learn them. {how}",
        *(f"  {each}" for each in steps),
    ]
