"""Calibrating a run's score and saving the threshold."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from pipeline.progress import Progress
from pipeline.runs import owning
from store.analysis.calibration import Calibration, Read, Split, measure, set_threshold
from store.analysis.detection_score import DetectionScore, choose, stored_values
from store.analysis.run_results import RunResults, Values
from store.analysis.thresholds import save_threshold
from store.db.files import Files
from store.db.publish import publish
from store.db.reader import Store
from store.errors import UserError
from store.records import ID
from store.stats.guarantee import Promise


@dataclass(frozen=True)
class CalibrationJob:
    """A request to set a threshold."""

    run: str
    score: str
    promise: Promise
    member: int | None = None
    members: Sequence[int] = ()
    split: str | None = None
    """A count or a percentage of `id` to calibrate on."""
    seed: int = 0


def reader_of(run: RunResults, choice: DetectionScore) -> Read:
    """Reads a choice's scores. Only a subset that the store doesn't keep needs torch."""

    def read(dataset: str) -> Values:
        if (values := stored_values(run, choice, dataset)) is not None:
            return values
        from pipeline.scoring.detection import DetectionScorer

        return DetectionScorer(run, choice).of_dataset(dataset)

    return read


def calibrate_run(job: CalibrationJob, files: Files, progress: Progress) -> Calibration:
    """Set, measure and save a threshold."""
    with Store.open(files.database) as store:
        store.run_id(job.run)
    with owning(files, job.run, progress):
        with Store.open(files.database) as store:
            run = RunResults(store, job.run)
            choice = choose(run, job.score, job.member, job.members)
            read = reader_of(run, choice)
            threshold = set_threshold(run, choice, job.promise, read, _split(job, run))
            calibration = measure(run, threshold, read)
        with publish(files.database) as writer:
            old = save_threshold(writer, job.run, threshold)
    if old and old.value != threshold.value:
        progress.note(f"This replaces the threshold {old.value:.6g}, for {old.promise}.")
    return calibration


def _split(job: CalibrationJob, run: RunResults) -> Split | None:
    if job.split is None:
        return None
    if re.fullmatch(r"[0-9]{1,12}", job.split):
        return Split(int(job.split), job.seed)
    if not re.fullmatch(r"[0-9]{1,3}(\.[0-9]{1,9})?%", job.split):
        raise UserError(f"--split is a count or a share, such as 2000 or 50%; not {job.split!r}.")
    total = run.datasets[ID].samples if ID in run.datasets else 0
    return Split(int(Fraction(job.split[:-1]) * total / 100), job.seed)
