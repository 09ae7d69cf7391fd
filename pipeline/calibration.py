"""The `calibrate` job: choose a score's threshold and save it. See `store.stats.decisions`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cached_property, partial
from numbers import Integral, Real
from typing import TYPE_CHECKING

import numpy as np

from pipeline.progress import Progress
from pipeline.runs import lock_run
from store.analysis.calibration import (
    Calibration,
    classes_above_bound,
    find_threshold,
    measure_threshold,
    replacement_note,
)
from store.analysis.run_results import RunResults
from store.analysis.thresholds import CalibrationSplit, StoredScores, resolve_score, save_threshold
from store.analysis.updates import new_site_advice
from store.db.files import DamagedFileError, Files
from store.db.publish import publish
from store.db.reader import Store
from store.errors import DetectorWarning, UserError
from store.records import ID
from store.stats.decisions import Classes
from store.stats.guarantee import FalseAlarmBound
from store.stats.metrics import Values
from store.wording import option

if TYPE_CHECKING:
    from pipeline.scoring.detection import DetectionScorer


@dataclass(frozen=True)
class CalibrationJob:
    """A request to set a threshold."""

    run: str
    score: str
    alarm_bound: FalseAlarmBound
    member: int | None = None
    members: Sequence[int] = ()
    split: int | Fraction | None = None
    """The number or fraction of `id` samples to calibrate on."""
    seed: int = 0
    per_class: bool = False
    limits: Sequence[str] = ()
    """Known limitations of the detector, stored with the threshold and in its bundles."""


def split_size(given: int | float | str) -> int | Fraction:
    """Parse a count or a fraction, such as 2000, "2000", 0.5 or "50%"."""
    if isinstance(given, str):
        if re.fullmatch(r"[0-9]{1,12}", given):
            return int(given)
        if re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?%", given):
            return Fraction(given[:-1]) / 100
    elif isinstance(given, Integral) and not isinstance(given, bool):
        return int(given)
    elif isinstance(given, Real) and 0 < float(given) < 1:
        # Via the decimal string, since 0.29 * 100 < 29 in floating point.
        return Fraction(str(given))
    raise UserError(f"{option('split')} is a count or a share, such as 2000 or 50%; not {given!r}.")


class ComputedScores(StoredScores):
    """`StoredScores` that can also compute the scores of a subset of members.

    It imports torch only when it computes them.
    """

    def subset_scores(self, dataset: str) -> Values:
        from pipeline.scores.registry import SCORES

        score = SCORES.get(self.detection.score)
        if score and len(self.detection.used(self.run)) < score.least_members:
            least = {2: "two"}.get(score.least_members, score.least_members)
            raise UserError(
                f"{score.label} needs at least {least} members. Name more with {option('members')}."
            )
        return self._scorer.dataset_scores(dataset)

    def subset_predictions(self, dataset: str) -> Classes | None:
        if self.run.record.method == "imported-scores":
            return None
        return self._scorer.dataset_predictions(dataset).astype(np.int32)

    @cached_property
    def _scorer(self) -> "DetectionScorer":
        from pipeline.scoring.detection import DetectionScorer

        return DetectionScorer(self.run, self.detection)


def calibrate_run(job: CalibrationJob, files: Files, progress: Progress) -> Calibration:
    """Find a threshold, measure its rates on the run's datasets, and save it."""
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with lock_run(files, job.run, progress):
        try:
            calibration = _calibrate(job, files)
        except DamagedFileError:
            from pipeline.scoring.repair import with_repair  # imports torch, so only on demand

            calibration = with_repair(files, job.run, progress, partial(_calibrate, job, files))
        threshold = calibration.threshold
        with publish(files.database) as writer:
            old = save_threshold(writer, job.run, threshold)
    for warning in calibration.warnings:
        progress.warn(warning, DetectorWarning)
    if calibration.mismatch:
        with Store.open(files.database) as store:
            advice, *steps = new_site_advice(RunResults(store, job.run))
        progress.note("\n  ".join([f"Are they normal images of a new kind? {advice}", *steps]))
    if old and (note := replacement_note(old, threshold)):
        progress.note(note)
    if not job.per_class and classes_above_bound(threshold.alarm_bound, calibration.by_class):
        progress.note(f"{option('per_class', True)} sets a threshold for each predicted class.")
    return calibration


def _calibrate(job: CalibrationJob, files: Files) -> Calibration:
    with Store.open(files.database) as store:
        run = RunResults(store, job.run)
        stored = ComputedScores(run, resolve_score(run, job.score, job.member, job.members))
        threshold = find_threshold(stored, job.alarm_bound, _split(job, run), job.per_class)
        return measure_threshold(
            stored, replace(threshold, limits=tuple(job.limits)), with_corrupted=True
        )


def _split(job: CalibrationJob, run: RunResults) -> CalibrationSplit | None:
    if job.split is None:
        return None
    if isinstance(job.split, int):
        return CalibrationSplit(job.split, job.seed)
    total = run.counts[ID].counted if ID in run.datasets else 0
    return CalibrationSplit(int(job.split * total), job.seed)
