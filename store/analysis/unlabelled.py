"""Unlabelled sets: their alarms against the guarantee, and their nearest training images."""

from collections.abc import Sequence
from typing import NamedTuple

from store.analysis.calibration import alarm_p_value, find_threshold, verdicts
from store.analysis.requirements import missing_data_message
from store.analysis.run_results import RunResults
from store.analysis.thresholds import (
    StoredScores,
    Threshold,
    default_split,
    saved_threshold,
)
from store.db import thumbnails
from store.db.array_files import neighbours_path, read_neighbours
from store.db.files import DamagedFileError
from store.errors import UserError
from store.records import NO_LABEL
from store.stats.decisions import Proportion
from store.stats.excess import EXCESS_LEVEL
from store.stats.guarantee import FalseAlarmBound
from store.wording import SOURCE, command


def unlabelled_sets(run: RunResults) -> list[str]:
    """List a run's unlabelled datasets, oldest first. Raises `UserError` if it has none."""
    if names := run.named("unlabelled"):
        return names
    if run.record.method.startswith("imported"):
        raise UserError(f"The run {run.name} was imported, so it cannot score unlabelled images.")
    raise UserError(missing_data_message(run, "has no unlabelled images", "unlabelled"))


def threshold_in_use(stored: StoredScores) -> tuple[Threshold, bool]:
    """Return (threshold, is_saved). If none is saved, calibrate one with default settings."""
    if saved := saved_threshold(stored):
        return saved, True
    return find_threshold(stored, FalseAlarmBound(), default_split(stored.run)), False


class BatchAlarms(NamedTuple):
    """The alarms on one unlabelled dataset, and how many were expected."""

    dataset: str
    flagged: Proportion
    expected: float
    """The most false alarms to expect, if all of it were ID."""
    p_value: float
    """The probability of at least this many alarms if all were ID, as `detect` gives it."""

    @property
    def excess(self) -> bool:
        return self.p_value < EXCESS_LEVEL


def batch_alarms(stored: StoredScores, threshold: Threshold) -> list[BatchAlarms]:
    """Count the alarms on each unlabelled dataset, oldest first."""
    alpha, found = threshold.alarm_bound.false_alarm, []
    for name in unlabelled_sets(stored.run):
        judged, groups = verdicts(stored, threshold, name), stored.run.groups(name)
        alarms = Proportion.of(judged.flagged, groups)
        p_value = alarm_p_value(stored, threshold, name)
        found.append(BatchAlarms(name, alarms, alpha * alarms.whole, p_value))
    return found


class Neighbour(NamedTuple):
    """A training image."""

    source: str
    label: str | None
    jpeg: bytes | None


def nearest_training_images(
    run: RunResults, dataset: str, samples: Sequence[int]
) -> list[list[Neighbour]]:
    """Return the nearest training images of some unlabelled samples, nearest first."""
    record, root = run.datasets[dataset], run.store.files.root
    path = neighbours_path(root / (record.folder or ""), run.record)
    if path is None:
        raise UserError(
            "The nearest training images need a network with features, and the fit data: "
            f"`{command('score', run.name, fit=SOURCE)}`."
        )
    try:
        found = read_neighbours(path, record.samples)
    except DamagedFileError as error:
        raise UserError(
            f"The nearest training images are missing. `{command('score', run.name)}` finds them."
        ) from error
    fit, rows = run.record.fitting.fit, found.rows[list(samples)]
    assert fit is not None
    jpegs = thumbnails.read(root / fit.folder, rows.flat, fit.samples)
    pictures = dict(zip(rows.ravel().tolist(), jpegs, strict=True))

    def neighbour(row: int) -> Neighbour:
        source, label = found.described[row]
        return Neighbour(
            source, None if label == NO_LABEL else run.class_name(label), pictures[row]
        )

    return [list(map(neighbour, each)) for each in rows.tolist()]
